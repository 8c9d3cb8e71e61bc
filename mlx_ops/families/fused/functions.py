"""Functions that people fuse. Each takes its library, `xp`, so it runs on NumPy and PyTorch too."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_ops.measure.accuracy import Floats, exact
from mlx_ops.ops.fused.fuse import fuse
from mlx_ops.runtime.launch import Arrays, Shape

_EPS = 1e-6


def _rsqrt(xp: Any, x: Any) -> Any:
    return x**-0.5 if xp is np else xp.rsqrt(x)


def _constant_max(xp: Any, x: Any) -> Any:
    """A shift cancels from a softmax, so its gradient would be only rounding errors."""
    if xp is mx:
        return mx.stop_gradient(x.max(-1, keepdims=True))
    return np.max(x, -1, keepdims=True) if xp is np else x.detach().amax(-1, keepdims=True)


def _rms_norm(xp: Any, x: Any) -> Any:
    return x * _rsqrt(xp, (x * x).mean(-1, keepdims=True) + _EPS)


def add_norm(xp: Any, x: Any, residual: Any, weight: Any) -> list[Any]:
    return [h := x + residual, _rms_norm(xp, h) * weight]


def modulated_norm(xp: Any, x: Any, scale: Any, shift: Any) -> list[Any]:
    return [_rms_norm(xp, x - x.mean(-1, keepdims=True)) * (1 + scale) + shift]


def gated_norm(xp: Any, x: Any, gate: Any, weight: Any) -> list[Any]:
    sigmoid = 1 / (1 + np.exp(-gate)) if xp is np else xp.sigmoid(gate)
    return [_rms_norm(xp, x) * weight * gate * sigmoid]


def snake(xp: Any, x: Any, log_frequency: Any) -> list[Any]:
    return [x + xp.sin(x * xp.exp(log_frequency)) ** 2 * xp.exp(-log_frequency)]


def softmax_plus_one(xp: Any, x: Any) -> list[Any]:
    shift = _constant_max(xp, x)
    shift = xp.where(shift > 0, shift, 0.0)
    e = xp.exp(x - shift)
    return [e / (e.sum(-1, keepdims=True) + xp.exp(-shift))]


def cosine_similarity(xp: Any, x: Any, y: Any) -> list[Any]:
    return [(x * y).sum(-1) * _rsqrt(xp, (x * x).sum(-1) * (y * y).sum(-1) + _EPS)]


def plain_softmax(xp: Any, x: Any) -> list[Any]:
    e = xp.exp(x - _constant_max(xp, x))
    return [e / e.sum(-1, keepdims=True)]


class Function(NamedTuple):
    """`inputs` has a letter for each: x has the whole shape, w is a weight, and s a sample's."""

    definition: Callable[..., list[Any]]
    inputs: str

    def arrays(self, shape: Shape, dtype: mx.Dtype) -> Arrays:
        """Random inputs, for a shape of (samples, tokens, features)."""
        shapes = {"x": shape, "w": shape[-1:], "s": (shape[0], 1, shape[-1])}
        return [
            mx.random.normal(shapes[k], dtype, scale=2 if k == "x" else 0.5) for k in self.inputs
        ]

    @property
    def plain(self) -> Callable[..., Arrays]:
        return partial(self.definition, mx)

    @property
    def fused(self) -> Callable[..., Any]:
        return _fused(self.definition)

    def true(self, *arrays: Floats) -> list[Floats]:
        """The results by NumPy, and then `with_gradients` by MLX's own rules in float64."""
        with mx.stream(mx.cpu):
            found = with_gradients(self.plain, *(mx.array(x, mx.float64) for x in arrays))
            return [*self.definition(np, *arrays), *map(exact, found[-len(arrays) :])]


@cache
def _fused(definition: Callable[..., Arrays]) -> Callable[..., Any]:
    return fuse(partial(definition, mx))


def with_gradients(function: Callable[..., Any], *arrays: mx.array) -> Arrays:
    """The results and the gradients. The cotangents are the first input, or its first column."""
    x = arrays[0]
    cotangents = [x if y.shape == x.shape else x[..., 0] for y in function(*arrays)]
    results, gradients = mx.vjp(lambda *given: [*function(*given)], [*arrays], cotangents)
    return results + gradients


FUNCTIONS = {
    "Residual add with RMS norm": Function(add_norm, "xxw"),
    "Layer norm with scale and shift": Function(modulated_norm, "xss"),
    "RMS norm gated by SiLU": Function(gated_norm, "xxw"),
    "Snake": Function(snake, "xw"),
    "Softmax with one added": Function(softmax_plus_one, "x"),
    "Cosine similarity": Function(cosine_similarity, "xx"),
}
