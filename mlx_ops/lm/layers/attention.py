"""What a patched model calls in place of mlx-lm's attention."""

from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.lm.layers import latent
from mlx_ops.lm.layers.groups import Groups
from mlx_ops.lm.layers.masks import CausalMask, ComputesWithMask, Mask, as_stock
from mlx_ops.ops.attention import attention
from mlx_ops.ops.attention.variants.block_mask import BlockMask
from mlx_ops.patching import forward
from mlx_ops.patching.layers import attention as any_model
from mlx_ops.patching.layers.attention import from_mlx, may_gain
from mlx_ops.runtime.backends import context_of, verified
from mlx_ops.runtime.pacing import paced_twice


def _record(mask: Mask) -> None:
    if (masks := forward.current().masks) is not None:
        masks.append(mask)


def _from_mlx(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    mask: Mask,
    sinks: mx.array | None,
    training: bool,
) -> mx.array | None:
    """As `from_mlx`. Our kernels skip the blocks that a `CausalMask` hides, and MLX's do not."""
    if isinstance(mask, CausalMask) and may_gain(q, v, training):
        # On Metal, MLX's kernel may be the faster for a padded batch even so.
        batched = mask.left_padding is not None and mask.segments is None
        if training or not batched or context_of(None).backend != "metal":
            return None
    return from_mlx(q, k, v, scale, as_stock(mask), sinks, training)


@verified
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
    if isinstance(scale, latent.Scale):
        queries, keys, scale, mask = latent.joined(queries, keys, scale, mask)
    _record(mask)
    quantized, training = not isinstance(keys, mx.array), forward.is_training()
    if training:  # A long row's step takes the most memory just after attention's gradient.
        queries = paced_twice(queries)
    if not quantized and softcap is None:
        output = _from_mlx(queries, keys, values, scale, mask, sinks, training)
        if output is not None:
            return output
    options: Any = {"scale": float(scale), "sinks": sinks, "softcap": softcap, "mask": mask}
    if isinstance(mask, CausalMask):
        options |= {"mask": "causal", "window_size": mask.window}
        if isinstance(mask.segments, Groups):
            options |= {"segments": mask.segments.ids, "shared_prompts": True}
        elif mask.segments is not None:
            options["segments"] = mask.segments
        elif mask.left_padding is not None:
            options["segments"] = mx.where(
                mx.arange(keys.shape[2]) < mask.left_padding[:, None], -1, 0
            )
    if quantized:  # The shapes give the format, since a layer that shares its keys has no cache.
        size, words, groups = queries.shape[3], keys[0].shape[3], keys[1].shape[3]
        options |= {"bits": 32 * words // size, "group_size": size // groups}
        return mlx_ops.quantized_attention(queries, keys, values, **options)
    options |= {"training": training, "force_fused": forward.current().must_fuse}
    if isinstance(mask, CausalMask):
        options["summaries"] = mask.summaries
    return attention.in_a_model(queries, keys, values, **options)


def scaled_dot_product_attention(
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
    if mask is None and forward.current().decoding and type(keys) is mx.array:
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, sinks=sinks)
    return attend(queries, keys, values, scale, mask, sinks)


def softcap_attention(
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


def fast_attention(
    stock: Any,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: Mask | BlockMask = None,
    sinks: mx.array | None = None,
    **others: Any,
) -> mx.array:
    """`mx.fast.scaled_dot_product_attention`. A call with any other option stays with MLX."""
    if isinstance(mask, BlockMask):
        return any_model.fast_attention(
            stock, q, k, v, scale=scale, mask=mask, sinks=sinks, **others
        )
    if others:
        _record(mask)
        return stock(q, k, v, scale=scale, mask=as_stock(mask), sinks=sinks, **others)
    return attend(q, k, v, scale, mask, sinks)


class Gemma2Attention(ComputesWithMask):
    def _heads(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, -1, (-1, self.head_dim)).swapaxes(1, 2)

    def __call__(self, x: mx.array, mask: Mask = None, cache: Any = None) -> mx.array:
        offset = 0 if cache is None else cache.offset
        q = self.rope(self._heads(self.q_proj(x)), offset=offset)
        k = self.rope(self._heads(self.k_proj(x)), offset=offset)
        v = self._heads(self.v_proj(x))
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        mixed = attend(q, k, v, self.scale, mask, softcap=self.attn_logit_softcapping)
        result: mx.array = self.o_proj(mx.flatten(mixed.swapaxes(1, 2), 2))
        return result
