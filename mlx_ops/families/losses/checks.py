"""Calls of the losses whose results are known."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.families import oracle, stock
from mlx_ops.families.check import ODD_ROWS, SCORING, Call, Check, Example, normal, offset
from mlx_ops.families.stock import with_backward
from mlx_ops.families.tiers import tier_shapes
from mlx_ops.measure.accuracy import Floats, exact
from mlx_ops.ops.rows.launch_configs import table_for
from mlx_ops.runtime.launch import Shape

OPTIONS: Any = {"softcap": 2.0, "label_smoothing": 0.1, "z_loss": 0.01, "ignore_index": 2}
TARGETS = np.array([0, 3, 2, 1, 1, 0, 3, 2], np.int32)


def _loss(shape: Shape) -> Check:
    targets = mx.random.randint(0, shape[1], shape[:1])

    def true(g: Floats, x: Floats) -> list[Floats]:
        loss, derivative = oracle.cross_entropy(x, exact(targets), softcap=5.0)
        return [loss, derivative * g[:, None]]

    return Check(
        "cross_entropy capped",
        [normal(shape[:1], mx.float32), normal(shape, mx.bfloat16)],
        with_backward(lambda x: mlx_ops.cross_entropy(x, targets, softcap=5.0)),
        with_backward(lambda x: stock.cross_entropy(x, targets, 5.0)),
        true,
    )


def _distributions() -> Iterator[Check]:
    inputs = [normal((8,), mx.float32), *(normal((8, 5001), mx.bfloat16) for _ in "st")]

    def true(function: Callable[..., Sequence[Floats]], g: Floats, *x: Floats) -> list[Floats]:
        value, derivative, *_ = function(*x)
        return [value, derivative * g[:, None]]

    sides = with_backward(mlx_ops.entropy), with_backward(stock.entropy)
    yield Check("entropy", inputs[:2], *sides, partial(true, oracle.entropy))
    for kind in ("forward_kl", "js"):
        ours, builtin = (with_backward(partial(m.divergence, kind=kind)) for m in (mlx_ops, stock))
        exactly = partial(true, partial(oracle.divergence, kind=kind))
        yield Check(f"divergence {kind}", inputs, ours, builtin, exactly)


def checks(backend: str) -> Iterator[Check]:
    table = table_for(backend, 2)
    for shape in sorted({*tier_shapes(table, table.reduce), *tier_shapes(table, table.map)}):
        yield _loss(shape)
    yield from _distributions()


EXAMPLES = {
    "cross_entropy": Example(
        lambda x, y: mlx_ops.cross_entropy(x * y, mx.array(TARGETS), **OPTIONS),
        lambda x, y: oracle.cross_entropy(x * y, TARGETS, **OPTIONS)[0],
    ),
    "entropy": Example(
        lambda x, y: mlx_ops.entropy(x * y, **SCORING),
        lambda x, y: oracle.entropy(x * y, **SCORING)[0],
    ),
    "divergence": Example(mlx_ops.divergence, lambda x, y: oracle.divergence(x, y)[0]),
}


def awkward_calls() -> Iterator[Call]:
    """Odd offsets, with probabilities as targets and with targets that are no class."""
    for shape in ODD_ROWS:
        g, x = normal(shape[:1]), offset(shape, mx.float16, 1)
        yield with_backward(mlx_ops.cross_entropy), (g, x, offset(shape, mx.float16, 3))
        yield with_backward(mlx_ops.cross_entropy), (g, x, mx.full(shape[:1], -100))
