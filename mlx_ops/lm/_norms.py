"""The norms before and after the gated delta rule, each in one pass."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_ops.lm._stock import find
from mlx_ops.lm._trial import in_trial
from mlx_ops.ops.recurrent import norm
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import Named

# A smaller call, as in decoding, is bound by the host, where MLX's own are the cheapest.
LEAST_ELEMENTS = 1 << 18

QWEN, OLMO = (
    "mlx_lm.models.qwen3_next.Qwen3NextRMSNormGated",
    "mlx_lm.models.olmo_hybrid.RMSNormGated",
)
_Qwen: Any = find(QWEN)
_Olmo: Any = find(OLMO)


def _is_large(x: mx.array) -> bool:
    return x.size >= LEAST_ELEMENTS or in_trial.get()


def _ours(arrays: Named, eps: float, scale: float = 1.0) -> mx.array | None:
    context = context_of(None)
    return norm.head_norm(context, arrays, eps, scale) if norm.suits(context, arrays) else None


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
