"""The replacements for what mlx-vlm has in another form than mlx-lm."""

from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm.layers import adapters, experts
from mlx_ops.lm.layers.attention import attend
from mlx_ops.lm.layers.masks import CACHES, Mask, as_stock
from mlx_ops.patching import forward
from mlx_ops.patching.copies import as_class
from mlx_ops.patching.table import find

LORA = "mlx_vlm.trainer.peft.lora_layers.LoRALinear"


def scaled_dot_product_attention(
    stock: Callable[..., mx.array],
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Mask,
    sinks: mx.array | None = None,
) -> mx.array:
    """Keys in a format of mlx-vlm's own, and sinks for each query, stay with its code."""
    is_known = isinstance(keys, mx.array) or type(cache) in map(find, CACHES)
    is_decoding = mask is None and forward.current().decoding and isinstance(keys, mx.array)
    if is_decoding or not is_known or (sinks is not None and sinks.ndim != 1):
        return stock(queries, keys, values, cache, scale, as_stock(mask), sinks)
    return attend(queries, keys, values, scale, mask, sinks)


def ensure_fused_sdpa(
    stock: Callable[..., mx.array], q: mx.array, k: Any, v: Any, scale: float, mask: Mask = None
) -> mx.array:
    """The stock function pads the heads of a vision tower for MLX's kernel, which has no VJP."""
    if not forward.is_training():
        return stock(q, k, v, scale, as_stock(mask))
    return attend(q, k, v, scale, mask)


class Experts(nn.Module):
    """mlx-vlm's `SwitchGLU` can weight its results too, and add those of shared experts."""

    def __call__(self, x: mx.array, indices: mx.array, *args: Any, **options: Any) -> Any:
        if (routed := experts.by_kernels(self, x, indices)) is None:
            return super().__call__(x, indices, *args, **options)
        given = dict(zip(("weights", "shared", "residual"), args, strict=False)) | options
        return (
            self._combine(routed, **{"weights": None, "shared": None} | given) if given else routed
        )


@cache
def _current_lora() -> type:
    return type("LoRALinear", (adapters.LoRALinear, find(LORA)), {})


def _as_current(layer: Any) -> Any:
    current = as_class(layer, _current_lora())
    dict.update(current, linear=layer["original_layer"], lora_a=layer["A"], lora_b=layer["B"])
    return current


def supports_legacy(layer: Any) -> bool:
    return adapters.supports(_as_current(layer))


class LegacyLoRA(nn.Module):
    """mlx-vlm's `LoRaLayer` is its `LoRALinear` with other names for the fields."""

    def __call__(self, x: mx.array) -> Any:
        return _as_current(self)(x)
