"""Calls of the maps whose results are known."""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.families import oracle, stock
from mlx_ops.families.check import (
    LAYOUTS,
    ODD_ROWS,
    Call,
    Check,
    Example,
    listed,
    normal,
    offset,
)
from mlx_ops.families.stock import with_backward


def _map(name: str, dtype: mx.Dtype) -> Check:
    ranges = {
        **dict.fromkeys(oracle.WITHIN_ONE, (-0.9, 0.9)),
        **dict.fromkeys(oracle.ABOVE_ONE, (1.1, 9.0)),
        "tan": (-1.5, 1.5),
    }
    low, high = ranges.get(name, (-5.0, 5.0))
    inputs = [normal((65537,), dtype), mx.random.uniform(low, high, (65537,)).astype(dtype)]
    value, derivative = oracle.MAPS[name]
    ours, builtin = with_backward(getattr(mlx_ops, name)), with_backward(stock.unary(name))
    return Check(name, inputs, ours, builtin, lambda g, x: [value(x), g * derivative(x)])


def _gated(op: str, activation: str) -> Check:
    value, derivative = oracle.MAPS[activation]
    return Check(
        op,
        [normal((64, 1024), mx.bfloat16) for _ in range(3)],
        with_backward(getattr(mlx_ops, op), 2),
        with_backward(getattr(stock, op), 2),
        lambda g, gate, x: [value(gate) * x, g * x * derivative(gate), g * value(gate)],
    )


def checks(backend: str) -> Iterator[Check]:
    for i, name in enumerate(oracle.MAPS):
        yield _map(name, (mx.float32, mx.bfloat16, mx.float16)[i % 3])
    yield Check(
        "softcap",
        [normal((65537,), mx.float32, 30.0) for _ in range(2)],
        with_backward(lambda x: mlx_ops.softcap(x, 30.0)),
        with_backward(lambda x: stock.softcap(x, 30.0)),
        lambda g, x: [30 * np.tanh(x / 30), g / np.cosh(x / 30) ** 2],
    )
    yield _gated("swiglu", "silu")
    yield _gated("geglu", "gelu_approx")
    for name, true, dtype in (("bitwise_invert", np.invert, mx.uint8), ("abs", np.abs, mx.int64)):
        integers = [mx.random.randint(-999, 999, (65537,)).astype(dtype)]
        yield Check(
            name,
            integers,
            listed(getattr(mlx_ops, name)),
            listed(getattr(mx, name)),
            listed(true),
        )


_softplus = mlx_ops.define_map(
    "softplus",
    msl="max(x, 0) + log1p(exp(-abs(x)))",
    derivative="sigmoid(x)",
    reference=lambda x: mx.logaddexp(x, 0),
)

EXAMPLES = {
    "softcap": Example(lambda x, y: mlx_ops.softcap(x * y, 2), lambda x, y: 2 * np.tanh(x * y / 2)),
    "gelu": Example(
        lambda x, y: mlx_ops.gelu(3 * x * y), lambda x, y: oracle.MAPS["gelu"][0](3 * x * y)
    ),
    "a user's map": Example(lambda x, y: _softplus(x * y), lambda x, y: np.logaddexp(x * y, 0)),
    "swiglu": Example(mlx_ops.swiglu, lambda x, y: oracle.MAPS["silu"][0](x) * y),
}


def awkward_calls() -> Iterator[Call]:
    """Odd offsets and every layout. All maps share one loop, so two of them are enough."""
    for shape in ODD_ROWS:
        x, g = (offset(shape, mx.float16, by) for by in (1, 3))
        yield with_backward(mlx_ops.swiglu, 2), (g, x, g)
    yield mlx_ops.tanh, (offset((1 << 19,), mx.float32, 3),)  # It is long enough to prefetch.
    for view in LAYOUTS.values():
        yield with_backward(mlx_ops.tanh), (view(normal), view(normal))
