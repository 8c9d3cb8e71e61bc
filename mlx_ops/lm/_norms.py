"""The norms of heads, in attention and around the gated delta rule, each in one pass."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm._attention import is_inference
from mlx_ops.lm._stock import find
from mlx_ops.lm._trial import in_trial
from mlx_ops.ops.recurrent import norm
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import Named

# A smaller call, as in decoding, is bound by the host, where MLX's own are the cheapest.
MIN_ELEMENTS = 1 << 18

IN_ATTENTION = ("q_norm", "k_norm", "q_layernorm", "k_layernorm")

QWEN, OLMO = (
    "mlx_lm.models.qwen3_next.Qwen3NextRMSNormGated",
    "mlx_lm.models.olmo_hybrid.RMSNormGated",
)
_Qwen: Any = find(QWEN)
_Olmo: Any = find(OLMO)


def _is_large(x: mx.array) -> bool:
    return x.size >= MIN_ELEMENTS or in_trial.get()


def _ours(arrays: Named, eps: float, scale: float = 1.0) -> mx.array | None:
    context = context_of(None)
    return norm.head_norm(context, arrays, eps, scale) if norm.supports(context, arrays) else None


def for_queries_and_keys(
    stock: Callable[..., Any], q: mx.array, k: mx.array, *, inv_scale: float, eps: float
) -> Any:
    """mlx-lm's `normalize_qk`."""
    if _is_large(q):
        found = [_ours({"x": x}, eps * inv_scale**2, inv_scale**n) for x, n in ((q, 2), (k, 1))]
        if all(each is not None for each in found):
            return tuple(found)
    return stock(q, k, inv_scale=inv_scale, eps=eps)


def _gated(stock: Any, layer: Any, x: mx.array, gate: mx.array | None) -> Any:
    if gate is not None and _is_large(x):
        y = _ours({"x": x, "gate": gate, "weight": layer["weight"]}, layer.eps)
        if y is not None:
            return y
    return stock.__call__(layer, x, gate)


class QwenNorm(_Qwen):
    def __call__(self, hidden_states: mx.array, gate: mx.array | None = None) -> Any:
        return _gated(_Qwen, self, hidden_states, gate)


class OlmoNorm(_Olmo):
    def __call__(self, x: mx.array, gate: mx.array) -> Any:
        return _gated(_Olmo, self, x, gate)


def spans_one_head(layer: nn.RMSNorm) -> bool:
    return 64 <= layer.weight.size <= 256


class RMSNorm(nn.RMSNorm):
    """MLX's backward pass makes the weight's gradient even if it is frozen, and ours does not."""

    def __call__(self, x: mx.array) -> mx.array:
        weight = self["weight"]
        gains = _is_large(x) and "weight" in self._no_grad and not is_inference()
        if gains and (y := _ours({"x": x, "weight": weight}, self.eps)) is not None:
            return y
        return mx.fast.rms_norm(x, weight, self.eps)
