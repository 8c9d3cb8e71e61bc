"""Gated activations in patched models, where ours keep less for the backward pass."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.lm._attention import is_inference
from mlx_ops.lm._stock import find
from mlx_ops.lm._trial import in_trial
from mlx_ops.runtime.autodiff import Pullback, differentiable
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.internals import end_buffer
from mlx_ops.runtime.launch import Arrays, after

# A smaller call, as in decoding, is bound by the host, where MLX's own is the cheapest.
LEAST_ELEMENTS = 1 << 18
LEAST_PACED_ELEMENTS = 1 << 24


def _paced(x: mx.array) -> mx.array:
    """`x`. If it is large, a command buffer ends after it and another after its gradient.

    On CUDA, the buffers that the host encodes ahead would otherwise keep the used arrays of about
    ten layers alive, which take as much memory as the backward pass needs. See `Pacer`.
    """
    if x.size < LEAST_PACED_ELEMENTS or (context := context_of(None)).backend != "cuda":
        return x

    def ended(arrays: Arrays) -> Arrays:
        return [after(arrays[0], end_buffer(context, arrays[0]))]

    backward = Pullback((0,), lambda _, cotangents, __: ended(cotangents))
    return differentiable(context.stream, ended, list, [backward])([x])[0]


def swiglu(stock: Callable[..., mx.array], gate: mx.array, x: mx.array) -> mx.array:
    """mlx-lm's is one kernel too, so ours gains only where a gradient may follow."""
    if not is_inference() and (gate.size >= LEAST_ELEMENTS or in_trial.get()):
        return _paced(mlx_ops.swiglu(gate, x))
    return stock(gate, x)


def geglu(gate: mx.array, x: mx.array) -> mx.array:
    return _paced(mlx_ops.geglu(gate, x))


_Gemma3MLP: Any = find("mlx_lm.models.gemma3_text.MLP")


class Gemma3MLP(_Gemma3MLP):
    def __call__(self, x: mx.array) -> mx.array:
        result: mx.array = self.down_proj(geglu(self.gate_proj(x), self.up_proj(x)))
        return result
