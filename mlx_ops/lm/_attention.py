"""What a patched model calls in place of mlx-lm's attention."""

from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.lm._masks import CausalMask, Mask, as_stock, packing
from mlx_ops.ops.attention import builtin
from mlx_ops.runtime.internals import may_be_transformed
from mlx_ops.runtime.matrix import WIDTHS

# With so few queries a step is bound by the host, where MLX's own call is the cheapest.
_DECODE_QUERIES = 8


def _gains_nothing(queries: mx.array, values: mx.array, mask: Mask) -> bool:
    """We have no kernel for wider heads, and no gain from a mask array without a gradient."""
    if max(queries.shape[3], values.shape[3]) > WIDTHS[-1]:
        return True
    return isinstance(mask, mx.array) and not may_be_transformed()


def _would_be_padded(queries: mx.array) -> bool:
    """`attention` pads a ragged length for cuDNN, and every layer would then keep the copies.

    Asking for the logsumexp keeps the call on our kernels, which are a little slower.
    """
    length = queries.shape[2]
    ragged = length >= builtin.LEAST_PADDED_LENGTH and length % builtin.CUDNN_MULTIPLE != 0
    return ragged and mlx_ops.backend() == "cuda" and may_be_transformed()


def attend(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Mask,
    sinks: mx.array | None = None,
    softcap: float | None = None,
) -> mx.array:
    """mlx-lm's `scaled_dot_product_attention`, which also takes a softcap and a `CausalMask`."""
    if (packed := packing.get()) is not None:
        packed.masks.append(mask)
    quantized = hasattr(cache, "bits")  # This is how mlx-lm tells a quantized cache.
    plain = not quantized and softcap is None
    # A decode step comes this way in every layer, where each Python call counts.
    if plain and (queries.shape[2] <= _DECODE_QUERIES or _gains_nothing(queries, values, mask)):
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask=as_stock(mask), sinks=sinks
        )

    options: Any = {"scale": float(scale), "mask": mask, "sinks": sinks, "softcap": softcap}
    if isinstance(mask, CausalMask):
        options |= {"mask": "causal", "window_size": mask.window}
        if mask.segments is not None:
            options["segments"] = mask.segments
        elif mask.left_padding is not None:
            options["segments"] = mx.where(
                mx.arange(keys.shape[2]) < mask.left_padding[:, None], -1, 0
            )
    if quantized:
        options |= {"bits": cache.bits, "group_size": cache.group_size}
        return mlx_ops.quantized_attention(queries, keys, values, **options)
    if _would_be_padded(queries):
        return mlx_ops.attention(queries, keys, values, return_logsumexp=True, **options)[0]
    output: mx.array = mlx_ops.attention(queries, keys, values, **options)
    return output


def attend_without_cache(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    *,
    scale: float,
    mask: Mask = None,
    sinks: mx.array | None = None,
    softcap: float | None = None,
) -> mx.array:
    """`mx.fast.scaled_dot_product_attention`, as mlx-lm's models call it."""
    return attend(queries, keys, values, None, scale, mask, sinks, softcap)
