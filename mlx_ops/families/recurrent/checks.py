"""Calls of the recurrent layers whose results are known."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.families.check import Call, Check, Example, offset
from mlx_ops.families.recurrent import layers, oracle
from mlx_ops.families.recurrent.layers import Sizes, cotangents, with_gradients
from mlx_ops.families.stock import with_backward
from mlx_ops.measure.accuracy import Floats
from mlx_ops.ops.recurrent import norm
from mlx_ops.runtime.backends import context_of

# In bfloat16 the kernels round the operands of several products in a row.
HALF_TOLERANCE = 2**-6


def _true(layer: Callable[..., list[Floats]]) -> Callable[..., list[Floats]]:
    return lambda *arrays: layer(list(arrays[2:]), list(arrays[:2]))


def checks(backend: str) -> Iterator[Check]:
    ours, stock = (with_gradients(m.gated_delta_update) for m in (mlx_ops, mx.fast))
    for name, by_channel in (("gated delta", False), ("gated delta by channel", True)):
        inputs = Sizes(1, 70, (1, 1), (32, 32), by_channel).inputs(mx.bfloat16)
        inputs[5] = inputs[5].astype(mx.bfloat16)
        given = [mx.random.normal(inputs[2].shape, mx.bfloat16), mx.random.normal(inputs[5].shape)]
        yield Check(name, given + inputs, ours, stock, _true(oracle.recurrence), HALF_TOLERANCE)
    inputs = layers.convolution_inputs((2, 70, 136), 4, mx.float32)
    ours, stock = map(with_gradients, (layers.convolution, layers.builtin_convolution))
    inputs = cotangents(inputs, (0, 3)) + inputs
    yield Check("causal_conv1d", inputs, ours, stock, _true(oracle.convolution))


def _gated_delta_inputs(x: Any, y: Any) -> list[Any]:
    q, k, v = (each.reshape(1, 8, 1, 4) for each in (x, y / 3, x * y))
    gamma, beta = (1 / (1 + each[:, 0] ** 2).reshape(1, 8, 1) for each in (x, y))
    return [q, k, v, gamma, beta, x[:4].reshape(1, 1, 4, 4)]


def _convolution_inputs(x: Any, y: Any) -> list[Any]:
    return [x[None], y[:4].T[..., None], y[4:5].reshape(4), y[None, 5:]]


_SEGMENTS = np.array([0, 0, -1, 0, 0, 1, 1, 1])

EXAMPLES = {
    "gated delta": Example(
        lambda x, y: mlx_ops.gated_delta_update(*_gated_delta_inputs(x, y))[0],
        lambda x, y: oracle.recurrence(_gated_delta_inputs(x, y))[0],
    ),
    "causal_conv1d": Example(
        lambda x, y: layers.convolution(*_convolution_inputs(x, y), segments=_SEGMENTS)[0],
        lambda x, y: oracle.convolution(_convolution_inputs(x, y), None, _SEGMENTS)[0],
    ),
}


def _normed(x: mx.array, gate: mx.array, weight: mx.array) -> mx.array:
    return norm.head_norm(context_of(None), {"x": x, "gate": gate, "weight": weight}, 1e-6)


def awkward_calls() -> Iterator[Call]:
    """Odd offsets, documents with padding, and last chunks and slices that are not full."""
    segments = mx.array([[0] * 30 + [-1] * 3 + [1] * 110 + [-1] * 7])
    for by, by_channel, delta in ((0, False, True), (1, False, False), (0, True, True)):
        inputs = Sizes(1, 150, (1, 2), (72, 136), by_channel).inputs(mx.bfloat16)
        inputs[:3] = (offset(x.shape, x.dtype, by) for x in inputs[:3])
        run = with_gradients(layers.scanned, segments=segments, delta=delta)
        yield run, cotangents(inputs, (2, 5)) + inputs
    for by in (0, 1):
        inputs = layers.convolution_inputs((1, 150, 132), 3, mx.bfloat16)
        inputs[0] = offset(inputs[0].shape, mx.bfloat16, by)
        yield (
            with_gradients(layers.convolution, segments=segments),
            cotangents(inputs, (0, 3)) + inputs,
        )
    for size in (72, 576, 2560):
        g, x, weight = (offset(shape, mx.bfloat16, 1) for shape in ((5, size), (5, size), (size,)))
        yield with_backward(_normed, 3), (g, x, x, weight)
