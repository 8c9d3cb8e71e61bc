"""Inputs for the recurrent layers, and each layer by our op and in stock MLX."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

import mlx_ops
from mlx_ops.ops.recurrent.scan import scan
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import Arrays


class Sizes(NamedTuple):
    """The sizes of a recurrence. `heads` and `sizes` are the key's, and then the value's."""

    batch: int
    length: int
    heads: tuple[int, int]
    sizes: tuple[int, int]
    by_channel: bool = False

    def inputs(self, dtype: mx.Dtype) -> Arrays:
        """`q`, `k`, `v`, `gamma`, `beta` and a state. The decays range from slow to fast."""
        tokens = self.batch, self.length, self.heads[1]
        q, k = (mx.random.normal((*tokens[:2], self.heads[0], self.sizes[0])) for _ in "qk")
        q, k = ((x / mx.linalg.norm(x, axis=-1, keepdims=True)).astype(dtype) for x in (q, k))
        shape = (*tokens, self.sizes[0]) if self.by_channel else tokens
        rates = mx.random.uniform(math.log(1e-3), math.log(0.5), shape[2:])
        gamma = mx.exp(-mx.exp(rates + mx.random.normal(shape)))
        v = mx.random.normal((*tokens, self.sizes[1]), dtype)
        state = mx.random.normal((self.batch, self.heads[1], *self.sizes[::-1]))
        return [q, k, v, gamma, mx.random.uniform(0, 1, tokens), state]


def cotangents(inputs: Arrays, like: tuple[int, int]) -> Arrays:
    """Random arrays like two of the inputs."""
    return [mx.random.normal(inputs[k].shape, inputs[k].dtype) for k in like]


def with_gradients(layer: Callable[..., Any], **options: Any) -> Callable[..., Arrays]:
    """From two cotangents and then the inputs, to the layer's two results and all gradients."""

    def both(*arrays: mx.array) -> Arrays:
        results, gradients = mx.vjp(
            lambda *inputs: list(layer(*inputs, **options)), list(arrays[2:]), list(arrays[:2])
        )
        return results + gradients

    return both


def scanned(*inputs: mx.array, segments: mx.array | None = None, delta: bool = True) -> Arrays:
    """The recurrence, never by MLX's fused kernel."""
    named = dict(zip(("q", "k", "v", "gamma", "beta", "initial"), inputs, strict=False))
    return scan(context_of(None), named, None, segments, delta)


def convolution(
    x: mx.array, weight: mx.array, bias: mx.array, state: mx.array, **options: Any
) -> Arrays:
    options.setdefault("activation", "silu")
    return [*mlx_ops.causal_conv1d(x, weight, bias, state=state, **options)]


def builtin_convolution(x: mx.array, weight: mx.array, bias: mx.array, state: mx.array) -> Arrays:
    """As mlx-lm's models write it."""
    joined = mx.concatenate([state, x], 1)
    return [nn.silu(mx.conv1d(joined, weight, groups=x.shape[2]) + bias), joined[:, x.shape[1] :]]


def convolution_inputs(shape: tuple[int, ...], taps: int, dtype: mx.Dtype) -> Arrays:
    """`x`, `weight`, `bias` and a state."""
    shapes = shape, (shape[2], taps, 1), shape[2:], (shape[0], taps - 1, shape[2])
    return [mx.random.normal(each, dtype) for each in shapes]
