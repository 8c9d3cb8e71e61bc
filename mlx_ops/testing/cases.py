"""The checks of `python -m mlx_ops`: every op, and every tier of the backend's table."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_ops
from mlx_ops.ops.lora import low_rank
from mlx_ops.ops.losses import tiled
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import Shape
from mlx_ops.runtime.tuning import tuning_for
from mlx_ops.testing import attention_oracle, oracle, stock
from mlx_ops.testing.oracle import Floats, exact
from mlx_ops.testing.stock import with_backward
from mlx_ops.testing.tiers import split_shape, tier_shapes

# Of the largest value. A half type is allowed one rounding.
_TOLERANCE = {mx.float32: 2e-5, mx.bfloat16: 2**-8 + 2e-5, mx.float16: 2**-11 + 2e-5}


class Check(NamedTuple):
    """`ours`, `stock` and `true` each give a list of results; `true` from float64 inputs."""

    name: str
    inputs: Sequence[mx.array]
    ours: Callable[..., Sequence[mx.array]]
    stock: Callable[..., Sequence[mx.array]]
    true: Callable[..., Sequence[Floats]]
    tolerance: float | None = None

    @property
    def limit(self) -> float:
        return self.tolerance or _TOLERANCE.get(self.inputs[-1].dtype, 0)


def _normal(shape: Shape, dtype: mx.Dtype, std: float = 3.0) -> mx.array:
    return (mx.random.normal(shape) * std).astype(dtype)


def _listed(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    return lambda *inputs: [function(*inputs)]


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

    inputs = [_normal(shape[:-1] if op == "logsumexp" else shape, dtype), _normal(shape, dtype)]
    ours = with_backward(lambda x: getattr(mlx_ops, op)(x, axis, **scoring))
    return Check(f"{op} {note}".strip(), inputs, ours, with_backward(builtin), true)


def _softmaxes(backend: str) -> Iterator[Check]:
    for dtype in (mx.float32, mx.bfloat16):
        table = tuning_for(backend, dtype.size)
        shapes = {*tier_shapes(table, table.forward), *tier_shapes(table, table.backward)}
        for shape in sorted({*shapes, split_shape(table), (1, 3)}, key=lambda shape: shape[1]):
            yield _row_op("softmax", stock.softmax, shape, dtype)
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
        table = tuning_for(backend, dtype.size)
        for shape in tier_shapes(table, table.masked_backward):
            yield _row_op("softmax", builtin, shape, dtype, -1, "capped", softcap=5.0)


def _online() -> Iterator[Check]:
    def ours(x: mx.array) -> list[mx.array]:
        first = mlx_ops.softmax_step(x[:, :500])[2]
        second = mlx_ops.softmax_step(x[:, 500:700], first)[2]
        return [mlx_ops.merge_states(second, mlx_ops.softmax_step(x[:, 700:])[2]).logsumexp]

    builtin = _listed(partial(mx.logsumexp, axis=-1))
    yield Check(
        "softmax_step, merge_states",
        [_normal((64, 1000), mx.float32)],
        ours,
        builtin,
        _listed(oracle.logsumexp),
    )


def _attention() -> Check:
    options: Any = {"scale": 0.125, "softcap": 5.0, "mask": "causal"}

    def true(g: Floats, *arrays: Floats) -> list[Floats]:
        found = attention_oracle.Attention(*arrays, **options)
        return [each.value for each in (found.output, *found.gradients(g).values())]

    return Check(
        "attention capped, causal",
        [_normal((1, heads, 300, 64), mx.float16, 1.0) for heads in (2, 2, 1, 1)],
        with_backward(partial(mlx_ops.attention, **options), 3),
        with_backward(partial(stock.attention, scale=0.125, cap=5.0, mask="causal"), 3),
        true,
        2**-9,  # The weights and the gradients of the scores are rounded too.
    )


def _decoding() -> Check:
    """Few queries, in the last of two documents."""
    segments = mx.arange(600) >= 150
    return Check(
        "attention decoding, packed",
        [_normal((1, *shape, 256), mx.bfloat16, 1.0) for shape in ((2, 3), (1, 600), (1, 600))],
        _listed(partial(mlx_ops.attention, scale=0.1, segments=segments.astype(mx.int32))),
        _listed(partial(stock.attention, scale=0.1, cap=None, mask=segments)),
        _listed(partial(oracle.attention, scale=0.1, mask=exact(segments))),
        2**-7,
    )


def _quantized_attention() -> Check:
    triples = [mx.quantize(_normal((1, 1, 600, 64), mx.float32, 1.0), 32, 4) for _ in "kv"]
    k, v = (mx.dequantize(*triple, 32, 4) for triple in triples)
    return Check(
        "quantized_attention",
        [_normal((1, 4, 1, 64), mx.float32, 1.0)],
        lambda q: [mlx_ops.quantized_attention(q, *triples, scale=0.2, group_size=32, bits=4)],
        lambda q: [mx.fast.scaled_dot_product_attention(q, k, v, scale=0.2)],
        lambda q: [oracle.attention(q, exact(k), exact(v), scale=0.2)],
    )


def _loss(shape: Shape) -> Check:
    targets = mx.random.randint(0, shape[1], shape[:1])

    def true(g: Floats, x: Floats) -> list[Floats]:
        loss, derivative = oracle.cross_entropy(x, exact(targets), softcap=5.0)
        return [loss, derivative * g[:, None]]

    return Check(
        "cross_entropy capped",
        [_normal(shape[:1], mx.float32), _normal(shape, mx.bfloat16)],
        with_backward(lambda x: mlx_ops.cross_entropy(x, targets, softcap=5.0)),
        with_backward(lambda x: stock.cross_entropy(x, targets, 5.0)),
        true,
    )


def _distributions() -> Iterator[Check]:
    inputs = [_normal((8,), mx.float32), *(_normal((8, 5001), mx.bfloat16) for _ in "st")]

    def true(function: Callable[..., Sequence[Floats]], g: Floats, *x: Floats) -> list[Floats]:
        value, derivative, *_ = function(*x)
        return [value, derivative * g[:, None]]

    sides = with_backward(mlx_ops.entropy), with_backward(stock.entropy)
    yield Check("entropy", inputs[:2], *sides, partial(true, oracle.entropy))
    for kind in ("forward_kl", "js"):
        ours, builtin = (with_backward(partial(m.divergence, kind=kind)) for m in (mlx_ops, stock))
        exactly = partial(true, partial(oracle.divergence, kind=kind))
        yield Check(f"divergence {kind}", inputs, ours, builtin, exactly)


def _losses(backend: str) -> Iterator[Check]:
    table = tuning_for(backend, 2)
    for shape in sorted({*tier_shapes(table, table.reduce), *tier_shapes(table, table.map)}):
        yield _loss(shape)
    yield from _distributions()
    rows, classes = (
        256,
        5000 if backend == "reference" else min(tiled.TILE_ELEMENTS >> 7, 70000),
    )  # two tiles
    targets = mx.random.randint(0, classes, (rows,))

    def true(g: Floats, hidden: Floats, head: Floats) -> list[Floats]:
        loss, derivative = oracle.cross_entropy(hidden @ head.T, exact(targets))
        return [loss, (derivative @ head) * g[:, None]]

    yield Check(
        "linear_cross_entropy",
        [_normal(shape, mx.float32, 1.0) for shape in ((rows,), (rows, 8), (classes, 8))],
        with_backward(lambda h, w: mlx_ops.linear_cross_entropy(h, w, targets, training=True)),
        with_backward(lambda h, w: stock.cross_entropy(h @ w.T, targets)),
        true,
        5e-3,  # a CUDA matmul keeps 10 bits by default
    )


def _map(name: str, dtype: mx.Dtype) -> Check:
    ranges = {
        **dict.fromkeys(oracle.WITHIN_ONE, (-0.9, 0.9)),
        **dict.fromkeys(oracle.ABOVE_ONE, (1.1, 9.0)),
        "tan": (-1.5, 1.5),
    }
    low, high = ranges.get(name, (-5.0, 5.0))
    inputs = [_normal((65537,), dtype), mx.random.uniform(low, high, (65537,)).astype(dtype)]
    value, derivative = oracle.MAPS[name]
    ours, builtin = with_backward(getattr(mlx_ops, name)), with_backward(stock.unary(name))
    return Check(name, inputs, ours, builtin, lambda g, x: [value(x), g * derivative(x)])


def _gated(op: str, activation: str) -> Check:
    value, derivative = oracle.MAPS[activation]
    return Check(
        op,
        [_normal((64, 1024), mx.bfloat16) for _ in range(3)],
        with_backward(getattr(mlx_ops, op), 2),
        with_backward(getattr(stock, op), 2),
        lambda g, gate, x: [value(gate) * x, g * x * derivative(gate), g * value(gate)],
    )


def _maps() -> Iterator[Check]:
    for i, name in enumerate(oracle.MAPS):
        yield _map(name, (mx.float32, mx.bfloat16, mx.float16)[i % 3])
    yield Check(
        "softcap",
        [_normal((65537,), mx.float32, 30.0) for _ in range(2)],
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
            _listed(getattr(mlx_ops, name)),
            _listed(getattr(mx, name)),
            _listed(true),
        )


def _lora() -> Check:
    def ours(y: mx.array, a: mx.array, b: mx.array, x: mx.array) -> mx.array:
        return low_rank.add_low_rank(context_of(None), y, x, a, b, 2.0)

    def builtin(y: mx.array, a: mx.array, b: mx.array, x: mx.array) -> mx.array:
        return y + (2 * (x @ a @ b)).astype(x.dtype)

    def true(g: Floats, y: Floats, a: Floats, b: Floats, x: Floats) -> list[Floats]:
        low, to_low = 2 * x @ a, 2 * g @ b.T
        return [y + low @ b, g, x.T @ to_low, low.T @ g, to_low @ a.T]

    inputs = [_normal((300, 640), mx.bfloat16) for _ in "gy"]
    inputs += [_normal(shape, mx.float32, 0.1) for shape in ((1028, 8), (8, 640))]
    inputs += [_normal((300, 1028), mx.bfloat16)]
    return Check("LoRA update", inputs, with_backward(ours, 4), with_backward(builtin, 4), true)


def checks(backend: str) -> Iterator[Check]:
    mx.random.seed(0)
    yield from _softmaxes(backend)
    yield from _capped(backend)
    yield from _online()
    yield from (_attention(), _decoding(), _quantized_attention())
    yield from _losses(backend)
    yield from _maps()
    if backend != "reference":  # Without kernels, a LoRA layer keeps mlx-lm's own formula.
        yield _lora()
