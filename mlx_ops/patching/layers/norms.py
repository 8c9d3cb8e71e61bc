"""RMS norms whose weight is frozen, in training."""

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops.recurrent import norm
from mlx_ops.patching import forward
from mlx_ops.runtime.backends import context_of, verified
from mlx_ops.runtime.launch import Named

IN_ATTENTION = ("q_norm", "k_norm", "q_layernorm", "k_layernorm")


@verified
def rms_norm(arrays: Named, eps: float, scale: float = 1.0) -> mx.array | None:
    """Our kernel's result, or None if it does not take these arrays."""
    context = context_of(None)
    return norm.head_norm(context, arrays, eps, scale) if norm.supports(context, arrays) else None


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
        gains = "weight" in self._no_grad and forward.is_large(x) and forward.is_training()
        return rms_norm({"x": x, "weight": self["weight"]}, self.eps) if gains else None
