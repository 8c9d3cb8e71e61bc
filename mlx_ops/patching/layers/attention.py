"""What a patched model calls in place of `mx.fast.scaled_dot_product_attention`."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_ops.ops.attention import attention, builtin, slicing
from mlx_ops.ops.attention.variants.block_mask import BlockMask
from mlx_ops.ops.checks import Mask
from mlx_ops.patching import forward
from mlx_ops.runtime.backends import context_of, verified
from mlx_ops.runtime.tuned import KERNEL

ATTENTION = "attention"  # the label of all that replaces attention
BUILTIN = "mlx.core.fast.scaled_dot_product_attention"


def may_gain(q: mx.array, v: mx.array, training: bool) -> bool:
    """Whether a call of these sizes can be better with `attention` than with MLX's."""
    few = q.shape[2] <= builtin.MAX_VECTOR_QUERIES
    has_kernels = slicing.has_kernels(q.shape[3], v.shape[3])
    # MLX's gradient fails on Metal with few queries.
    return few or has_kernels if training else has_kernels and not few


def from_mlx(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    mask: Mask,
    sinks: mx.array | None,
    training: bool,
) -> mx.array | None:
    """MLX's result, for calls on which `attention` would only cost the host more time."""
    if may_gain(q, v, training):
        if training:
            return None
        context = context_of(None)
        if mask is None or isinstance(mask, str):
            if not context.has_kernels() or builtin.tuned_choice(context, "plain", q, v) == KERNEL:
                return None
            return builtin.fused(
                context.backend, q, k, v, False, scale=scale, mask=mask, sinks=sinks
            )
        if builtin.tuned_choice(context, "masked", q, v) == KERNEL:
            return None
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks)


def with_a_mask_array(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A stock function, which gets any `BlockMask` as the array that it stands for."""

    def plain(value: Any) -> Any:
        return value.to_array() if isinstance(value, BlockMask) else value

    return stock(*map(plain, args), **{name: plain(value) for name, value in options.items()})


@verified
def fast_attention(
    stock: Callable[..., mx.array],
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: Mask | BlockMask = None,
    sinks: mx.array | None = None,
    **others: Any,
) -> mx.array:
    """The mask may be a `BlockMask` too. A call with an option of MLX's own stays with MLX."""
    options: Any = {"scale": float(scale), "mask": mask, "sinks": sinks}
    if others:
        output: mx.array = with_a_mask_array(stock, q, k, v, **options, **others)
        return output
    if isinstance(mask, BlockMask):
        return attention.attention(q, k, v, scale=float(scale), mask=mask, sinks=sinks)
    training = forward.is_training()
    if (found := from_mlx(q, k, v, scale, mask, sinks, training)) is not None:
        return found
    return attention.in_a_model(q, k, v, **options, training=training)
