"""Gated activations in patched models, where ours keep less for the backward pass."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.lm import _scope
from mlx_ops.lm._attention import is_inference
from mlx_ops.lm._pacing import paced
from mlx_ops.lm._stock import find
from mlx_ops.lm._trial import in_trial
from mlx_ops.ops.matmul.activation import Activation

# A smaller call, as in decoding, is bound by the host, where MLX's own is the cheapest.
MIN_ELEMENTS = 1 << 18

_SWIGLU, _GEGLU = Activation("silu"), Activation("gelu_approx")


def _activate(
    activation: Activation, op: Callable[..., mx.array], gate: mx.array, x: mx.array
) -> mx.array:
    hidden = paced(op(gate, x))
    if (scope := _scope.current.get()) and (gate.shape, gate.dtype) == (x.shape, x.dtype):
        scope.activated = _scope.Activated(hidden, activation, op, gate, x)
    return hidden


def _gains(gate: mx.array) -> bool:
    """mlx-lm's is one kernel too, so ours gains only where a gradient may follow."""
    return (gate.size >= MIN_ELEMENTS or in_trial.get()) and not is_inference()


def swiglu(stock: Callable[..., mx.array], gate: mx.array, x: mx.array) -> mx.array:
    return _activate(_SWIGLU, mlx_ops.swiglu, gate, x) if _gains(gate) else stock(gate, x)


def for_geglu(stock: Callable[..., mx.array], gate: mx.array, x: mx.array) -> mx.array:
    """The same for Gemma 4's."""
    return geglu(gate, x) if _gains(gate) else stock(gate, x)


def geglu(gate: mx.array, x: mx.array) -> mx.array:
    return _activate(_GEGLU, mlx_ops.geglu, gate, x)


_Gemma3MLP: Any = find("mlx_lm.models.gemma3_text.MLP")
_Gemma3nMLP: Any = find("mlx_lm.models.gemma3n.MLP")


class Gemma3MLP(_Gemma3MLP):
    def __call__(self, x: mx.array) -> mx.array:
        result: mx.array = self.down_proj(geglu(self.gate_proj(x), self.up_proj(x)))
        return result


def is_dense(mlp: Any) -> bool:
    """Gemma 3n's first layers keep only their largest gates."""
    return not getattr(mlp, "activation_sparsity", 1)


class Gemma3nMLP(_Gemma3nMLP):
    __call__ = Gemma3MLP.__call__
