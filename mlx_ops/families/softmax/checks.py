"""Calls of the softmax family whose results are known."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_ops
from mlx_ops.families import oracle, stock
from mlx_ops.families.check import (
    LAYOUTS,
    ODD_ROWS,
    SCORING,
    Call,
    Check,
    Example,
    listed,
    normal,
    offset,
)
from mlx_ops.families.stock import with_backward
from mlx_ops.families.tiers import split_shape, tier_shapes
from mlx_ops.measure.accuracy import Floats
from mlx_ops.ops.rows.launch_configs import table_for
from mlx_ops.runtime.launch import Shape


def _row_op(
    op: str,
    builtin: Callable[..., mx.array],
    shape: Shape,
    dtype: mx.Dtype,
    axis: int = -1,
    note: str = "",
    **scoring: Any,
) -> Check:
    def true(g: Floats, x: Floats) -> list[Floats]:
        z, derivative = oracle.scores(x, **oracle.numpy_options(scoring))
        return [getattr(oracle, op)(z, axis), oracle.row_gradient(op, z, g, axis) * derivative]

    inputs = [normal(shape[:-1] if op == "logsumexp" else shape, dtype), normal(shape, dtype)]
    ours = with_backward(lambda x: getattr(mlx_ops, op)(x, axis, **scoring))
    return Check(f"{op} {note}".strip(), inputs, ours, with_backward(builtin), true)


def _softmaxes(backend: str) -> Iterator[Check]:
    for dtype in (mx.float32, mx.bfloat16):
        table = table_for(backend, dtype.size)
        shapes = {*tier_shapes(table, table.forward), *tier_shapes(table, table.backward)}
        for shape in sorted({*shapes, split_shape(table), (1, 3)}, key=lambda shape: shape[1]):
            yield _row_op("softmax", stock.softmax, shape, dtype)
    for shape, dtype in (((4099, 3), mx.float32), ((4099, 100), mx.float16)):
        yield _row_op("softmax", stock.softmax, shape, dtype, note="narrow")
    yield _row_op(
        "softmax", partial(mx.softmax, axis=0, precise=True), (512, 256), mx.float16, 0, "axis 0"
    )
    yield _row_op("log_softmax", nn.log_softmax, (16, 49152), mx.float32)
    yield _row_op("logsumexp", partial(mx.logsumexp, axis=-1), (64, 4099), mx.float32)
    keep = mx.random.bernoulli(0.7, (256, 256))
    for note, mask in (("capped, causal", "causal"), ("capped, masked", keep)):
        builtin = partial(stock.softmax, scale=0.5, cap=5.0, mask=mask)
        yield _row_op(
            "softmax",
            builtin,
            (4, 256, 256),
            mx.bfloat16,
            -1,
            note,
            scale=0.5,
            softcap=5.0,
            mask=mask,
        )


def _capped(backend: str) -> Iterator[Check]:
    """A gradient through a cap has tiers of its own."""
    builtin = partial(stock.softmax, cap=5.0)
    for dtype in (mx.float32, mx.bfloat16):
        table = table_for(backend, dtype.size)
        for shape in tier_shapes(table, table.masked_backward):
            yield _row_op("softmax", builtin, shape, dtype, -1, "capped", softcap=5.0)


def _online() -> Iterator[Check]:
    def ours(x: mx.array) -> list[mx.array]:
        first = mlx_ops.softmax_step(x[:, :500])[2]
        second = mlx_ops.softmax_step(x[:, 500:700], first)[2]
        return [mlx_ops.merge_states(second, mlx_ops.softmax_step(x[:, 700:])[2]).logsumexp]

    builtin = listed(partial(mx.logsumexp, axis=-1))
    yield Check(
        "softmax_step, merge_states",
        [normal((64, 1000), mx.float32)],
        ours,
        builtin,
        listed(oracle.logsumexp),
    )


def checks(backend: str) -> Iterator[Check]:
    yield from (*_softmaxes(backend), *_capped(backend), *_online())


def _scored(x: Floats, mask: Floats | None = None) -> Floats:
    return oracle.scores(x, mask=mask, **SCORING)[0]


def _folded(x: mx.array, y: mx.array) -> mx.array:
    p, correction, state = mlx_ops.softmax_step(y, mlx_ops.softmax_step(x, **SCORING)[2], **SCORING)
    return p + (correction + mlx_ops.merge_states(state, state).logsumexp)[:, None]


def _true_folded(x: Floats, y: Floats) -> Any:
    both = _scored(np.concatenate([x, y], -1))
    top = both.max(-1, keepdims=True)
    correction = np.exp(_scored(x).max(-1, keepdims=True) - top)
    return np.exp(_scored(y) - top) + correction + oracle.logsumexp(both)[:, None] + np.log(2)


_KEEP: Floats = np.arange(32).reshape(8, 4) % 3 > 0

EXAMPLES = {
    "softmax": Example(
        lambda x, y: mlx_ops.softmax(x, -1, **SCORING, mask=y, sinks=y[:, 0]),
        lambda x, y: oracle.softmax(_scored(x, y), sinks=y[:, 0]),
    ),
    "softmax over axis 0": Example(
        lambda x, y: mlx_ops.softmax(x * y, 0), lambda x, y: oracle.softmax(x * y, 0)
    ),
    "log_softmax": Example(
        lambda x, y: mlx_ops.log_softmax(x * y), lambda x, y: oracle.log_softmax(x * y)
    ),
    "logsumexp": Example(
        lambda x, y: mlx_ops.logsumexp(x * y, -1, **SCORING, mask=mx.array(_KEEP)),
        lambda x, y: oracle.logsumexp(_scored(x * y, _KEEP)),
    ),
    "softmax_step": Example(_folded, _true_folded),
}


def _step(x: mx.array) -> mx.array:
    p, correction, state = mlx_ops.softmax_step(x, softcap=5.0, mask="causal")
    factor = correction + mlx_ops.merge_states(state, state).logsumexp
    return p * factor[..., None].astype(p.dtype)


def _masked(x: mx.array, mask: mx.array, sinks: mx.array | None = None) -> mx.array:
    return mlx_ops.softmax(x, -1, mask=mask, sinks=sinks)


def awkward_calls() -> Iterator[Call]:
    """What the checks lack: odd offsets, strides, long masks, a step's gradient, and axis 0."""
    for shape in ODD_ROWS:
        x, g = (offset(shape, mx.float16, by) for by in (1, 3))
        yield with_backward(partial(mlx_ops.softmax, axis=-1)), (g, x)
        yield with_backward(_masked, 3), (g, x, g, normal(shape[:1]))
        yield with_backward(_masked), (g, x, offset(shape, mx.bool_, 1))
        yield with_backward(_step), (g, x)
    for length in (9, 50, 700, 2000, 4000, 5000):
        x = normal((length, 72), mx.bfloat16)
        yield with_backward(partial(mlx_ops.softmax, axis=0)), (x, x)
    for view in LAYOUTS.values():
        yield _masked, (view(normal), view(lambda shape: normal(shape) > 0))
