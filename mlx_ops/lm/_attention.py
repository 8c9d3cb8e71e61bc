"""What a patched model calls in place of mlx-lm's attention."""

from contextvars import ContextVar
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.lm import _latent
from mlx_ops.lm._groups import Groups
from mlx_ops.lm._masks import CausalMask, Mask, as_stock, note_mask
from mlx_ops.lm._trial import in_trial
from mlx_ops.ops.attention import builtin, slicing
from mlx_ops.ops.attention.attention import with_shared_prompts
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.internals import may_be_transformed
from mlx_ops.runtime.tuned import KERNEL

# Set for a forward pass outside any transform or trial. Asking in every layer would slow decoding.
in_inference = ContextVar("in_inference", default=False)

# The same, for one that has so few tokens that no layer's work goes to our kernels but attention's.
decoding = ContextVar("decoding", default=False)
MAX_DECODED_TOKENS = 16


def is_inference() -> bool:
    return in_inference.get() or not (may_be_transformed() or in_trial.get())


def _from_mlx(
    q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask, sinks: mx.array | None
) -> mx.array | None:
    """MLX's result, for calls on which `attention` would only cost the host more time."""
    stock = mx.fast.scaled_dot_product_attention
    few = q.shape[2] <= builtin.MAX_VECTOR_QUERIES
    has_kernels = slicing.has_kernels(q.shape[3], v.shape[3])
    if not is_inference():
        if few or has_kernels:  # MLX's gradient fails on Metal with few queries.
            return None
    elif not few and has_kernels:
        context = context_of(None)
        if mask is None or isinstance(mask, str):
            if not context.has_kernels() or builtin.tuned_choice(context, "plain", q, v) == KERNEL:
                return None
            return builtin.fused(
                context.backend, q, k, v, False, scale=scale, mask=mask, sinks=sinks
            )
        if isinstance(mask, CausalMask):
            # Our kernels skip the padding of a batch, but on Metal MLX's may be faster even so.
            batched = mask.left_padding is not None and mask.segments is None
            if not batched or context.backend != "metal":
                return None
        if builtin.tuned_choice(context, "masked", q, v) == KERNEL:
            return None
    return stock(q, k, v, scale=scale, mask=as_stock(mask), sinks=sinks)


def _would_be_padded(queries: mx.array) -> bool:
    """`attention` pads a ragged length for cuDNN, and every layer would then keep the copies.

    Asking for the logsumexp keeps the call on our kernels, which are a little slower.
    """
    length = queries.shape[2]
    ragged = length >= builtin.MIN_PADDED_LENGTH and length % builtin.CUDNN_MULTIPLE != 0
    return ragged and mlx_ops.backend() == "cuda" and may_be_transformed()


def attend(
    queries: mx.array,
    keys: Any,
    values: Any,
    scale: Any,
    mask: Mask,
    sinks: mx.array | None = None,
    softcap: float | None = None,
) -> mx.array:
    """Attention under any of a model's masks. The keys and values may be quantized triples."""
    if type(scale) is _latent.Scale:
        queries, keys, scale, mask = _latent.joined(queries, keys, scale, mask)
    note_mask(mask)
    quantized = type(keys) is not mx.array
    plain = not quantized and softcap is None
    if plain and (output := _from_mlx(queries, keys, values, scale, mask, sinks)) is not None:
        return output

    options: Any = {"scale": float(scale), "sinks": sinks, "softcap": softcap}
    if isinstance(mask, CausalMask) and isinstance(mask.segments, Groups):
        return with_shared_prompts(queries, keys, values, mask.segments.ids, mask.window, **options)
    options["mask"] = mask
    if isinstance(mask, CausalMask):
        options |= {"mask": "causal", "window_size": mask.window}
        if mask.segments is not None:
            options["segments"] = mask.segments
        elif mask.left_padding is not None:
            options["segments"] = mx.where(
                mx.arange(keys.shape[2]) < mask.left_padding[:, None], -1, 0
            )
    if quantized:  # The shapes give the format, since a layer that shares its keys has no cache.
        size, words, groups = queries.shape[3], keys[0].shape[3], keys[1].shape[3]
        options |= {"bits": 32 * words // size, "group_size": size // groups}
        return mlx_ops.quantized_attention(queries, keys, values, **options)
    if _would_be_padded(queries):
        return mlx_ops.attention(queries, keys, values, return_logsumexp=True, **options)[0]
    token = builtin.heads_are_adjacent.set(not is_inference())  # A cache has the other layout.
    try:
        result: mx.array = mlx_ops.attention(queries, keys, values, **options)
    finally:
        builtin.heads_are_adjacent.reset(token)
    return result


def for_helper(
    stock: Any,
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Mask,
    sinks: mx.array | None = None,
) -> mx.array:
    """mlx-lm's `scaled_dot_product_attention`."""
    # A decode step comes this way in every layer, where each Python call counts.
    if mask is None and decoding.get() and type(keys) is mx.array:
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, sinks=sinks)
    return attend(queries, keys, values, scale, mask, sinks)


def for_softcap(
    stock: Any,
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    softcap: float,
    mask: Mask,
) -> mx.array:
    """Attention with a softcap, which a model has written out in a function."""
    return attend(queries, keys, values, scale, mask, None, softcap)


def for_builtin(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: Mask = None,
    sinks: mx.array | None = None,
    **others: Any,
) -> mx.array:
    """`mx.fast.scaled_dot_product_attention`. A call with any other option stays with MLX."""
    if others:
        note_mask(mask)
        attention = mx.fast.scaled_dot_product_attention
        return attention(q, k, v, scale=scale, mask=as_stock(mask), sinks=sinks, **others)
    return attend(q, k, v, scale, mask, sinks)
