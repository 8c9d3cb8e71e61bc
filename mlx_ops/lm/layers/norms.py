"""RMS norms in one pass: the frozen ones in training, and those around the gated delta rule."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm.layers import activations
from mlx_ops.ops.recurrent import norm
from mlx_ops.patching import forward
from mlx_ops.runtime.backends import context_of, verified
from mlx_ops.runtime.launch import Named

IN_ATTENTION = ("q_norm", "k_norm", "q_layernorm", "k_layernorm")


def _is_large(x: mx.array) -> bool:
    return forward.routed_size(x.size) >= activations.MIN_ELEMENTS


@verified
def _ours(arrays: Named, eps: float, scale: float = 1.0) -> mx.array | None:
    context = context_of(None)
    return norm.head_norm(context, arrays, eps, scale) if norm.supports(context, arrays) else None


def normalize_qk(
    stock: Callable[..., Any], q: mx.array, k: mx.array, *, inv_scale: float, eps: float
) -> Any:
    """mlx-lm's `normalize_qk`."""
    if _is_large(q):
        found = [_ours({"x": x}, eps * inv_scale**2, inv_scale**n) for x, n in ((q, 2), (k, 1))]
        if all(each is not None for each in found):
            return tuple(found)
    return stock(q, k, inv_scale=inv_scale, eps=eps)


class GatedNorm(nn.Module):
    def __call__(self, x: mx.array, gate: mx.array | None = None) -> Any:
        if gate is not None and _is_large(x):
            y = _ours({"x": x, "gate": gate, "weight": self["weight"]}, self.eps)
            if y is not None:
                return y
        return super().__call__(x, gate)


def spans_a_token(layer: nn.RMSNorm) -> bool:
    return layer.weight.size >= 512 and layer.weight.nbytes <= norm.MAX_BYTES


def spans_one_head(layer: nn.RMSNorm) -> bool:
    return 64 <= layer.weight.size <= 256


class FrozenNorm(nn.Module):
    """MLX's backward pass makes the weight's gradient even if it is frozen, and ours does not."""

    def __call__(self, x: mx.array) -> mx.array:
        if forward.current().decoding or (y := self._frozen(x)) is None:
            return mx.fast.rms_norm(x, self["weight"], self.eps)
        return y

    def _frozen(self, x: mx.array) -> mx.array | None:
        gains = forward.is_training() and "weight" in self._no_grad and _is_large(x)
        return _ours({"x": x, "weight": self["weight"]}, self.eps) if gains else None
