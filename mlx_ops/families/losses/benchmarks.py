"""The benchmark cases of the losses, each with its backward pass."""

from collections.abc import Iterator
from functools import partial

import mlx.core as mx

import mlx_ops
from mlx_ops.families import stock
from mlx_ops.families.benchmark import Case, Function, fit, normals
from mlx_ops.families.stock import with_backward

CAP = 30.0


def _cross_entropy(name: str, cap: float | None) -> Case:
    shape = fit(2048, 262144)
    return Case(
        "rows",
        name,
        shape,
        mx.bfloat16,
        lambda: [
            *normals(mx.float32, shape[:1]),
            *normals(mx.bfloat16, shape),
            mx.random.randint(0, shape[1], shape[:1]),
        ],
        mx.compile(with_backward(partial(mlx_ops.cross_entropy, softcap=cap))),
        mx.compile(with_backward(partial(stock.cross_entropy, cap=cap))),
        passes=3,
        batch=10,
    )


def of_logits(name: str, ours: Function, builtin: Function, sides: int) -> Case:
    """A loss of one array of logits or two, of which the first is differentiated."""
    shape = fit(2048, 151936)
    return Case(
        "distributions",
        name,
        shape,
        mx.bfloat16,
        lambda: normals(mx.float32, shape[:1]) + normals(mx.bfloat16, *[shape] * sides),
        mx.compile(with_backward(ours)),
        mx.compile(with_backward(builtin)),
        batch=3,
        memory=True,
        exclusive=True,
    )


def cases() -> Iterator[Case]:
    yield _cross_entropy("cross_entropy + backward", None)
    yield _cross_entropy("capped cross_entropy + backward", CAP)
    yield of_logits("entropy", mlx_ops.entropy, stock.entropy, 1)
