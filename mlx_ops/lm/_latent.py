"""Latent attention, as in DeepSeek V3, without its array of scores.

mlx-lm makes the scores of the keys' positional part, and passes them to attention as a mask:

    mask = mx.where(mask, (q_pe * self.scale) @ k_pe.swapaxes(-1, -2), lowest)

Here each step gives the same lazy array, of a subclass that remembers what it was made from.
Attention then joins the two parts of the queries and of the keys, and the array is never computed.
"""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm._masks import Mask, as_stock
from mlx_ops.lm._probe import as_class

CLASSES = {
    f"mlx_lm.models.{name}"
    for name in (
        "bailing_hybrid.MultiLatentAttention",
        "bailing_moe_v3.BailingMLA",
        "deepseek_v3.DeepseekV3Attention",
        "glm4_moe_lite.Glm4MoeLiteAttention",
        "kimi_k3.KimiK3MLAAttention",
        "kimi_linear.KimiMLAAttention",
        "longcat_flash.LongcatFlashMLA",
    )
}


class Scale(mx.array):
    """A layer's scale. Python asks a subclass first, so it sees the array that it multiplies."""

    value: float

    def __rmul__(self, queries: Any) -> Any:
        scaled = _Scaled(queries * self.value)
        scaled.queries = mx.array(queries)
        return scaled


class _Scaled(mx.array):
    queries: mx.array

    def __matmul__(self, transposed_keys: Any) -> Any:
        scores = _Scores(mx.matmul(self, transposed_keys))
        scores.parts, scores.mask = (self.queries, transposed_keys.swapaxes(-1, -2)), None
        return scores


class _Scores(mx.array):
    parts: tuple[mx.array, mx.array]
    mask: Mask


def where(mask: Any, scores: Any, lowest: Any, **options: Any) -> mx.array:
    """`mx.where`, which also takes our masks."""
    result = mx.where(as_stock(mask), scores, lowest, **options)  # type: ignore[arg-type]
    if type(scores) is not _Scores or scores.mask is not None:
        return result
    masked = _Scores(result)
    masked.parts, masked.mask = scores.parts, mask
    return masked


def with_noted_scale(method: Callable[..., Any]) -> Callable[..., Any]:
    """The `__call__` of one of `CLASSES`."""

    @functools.wraps(method)
    def call(self: nn.Module, x: mx.array, *args: Any, **options: Any) -> Any:
        if x.shape[1] > 1:
            scale = Scale(self.scale)
            scale.value, self = self.scale, as_class(self, type(self))
            vars(self)["scale"] = scale
        return method(self, x, *args, **options)

    return call


def joined(
    queries: mx.array, keys: Any, scale: Scale, mask: Mask
) -> tuple[mx.array, Any, float, Mask]:
    """The arguments of an equal call that has no scores for its mask, if those are as expected."""
    if type(mask) is not _Scores or type(keys) is not mx.array:
        return queries, keys, scale.value, mask
    queries, keys = (
        mx.concatenate([x, mx.broadcast_to(part, (*x.shape[:3], part.shape[3]))], 3)
        for x, part in zip((queries, keys), mask.parts, strict=True)
    )
    return queries, keys, scale.value, mask.mask
