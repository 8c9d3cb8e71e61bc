"""The RMS norms around the gated delta rule, each in one pass."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.patching import forward
from mlx_ops.patching.layers.norms import rms_norm


def _normalized(q: mx.array, k: mx.array, inv_scale: float, eps: float) -> Any:
    """The queries and the keys, or None if this call is for the stock code."""
    if not forward.is_large(q):
        return None
    found = [rms_norm({"x": x}, eps * inv_scale**2, inv_scale**n) for x, n in ((q, 2), (k, 1))]
    return tuple(found) if all(each is not None for each in found) else None


def normalize_qk(
    stock: Callable[..., Any], q: mx.array, k: mx.array, *, inv_scale: float, eps: float
) -> Any:
    """mlx-lm's `normalize_qk`."""
    return _normalized(q, k, inv_scale, eps) or stock(q, k, inv_scale=inv_scale, eps=eps)


class NormalizesQK(nn.Module):
    """mlx-vlm's Qwen 3.5 has `normalize_qk` as a method."""

    def _normalize_qk(self, q: mx.array, k: mx.array) -> Any:
        return _normalized(q, k, k.shape[-1] ** -0.5, 1e-6) or super()._normalize_qk(q, k)


class GatedNorm(nn.Module):
    def __call__(self, x: mx.array, gate: mx.array | None = None) -> Any:
        if gate is not None and forward.is_large(x):
            y = rms_norm({"x": x, "gate": gate, "weight": self["weight"]}, self.eps)
            if y is not None:
                return y
        return super().__call__(x, gate)
