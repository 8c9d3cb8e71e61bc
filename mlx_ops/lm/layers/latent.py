"""Latent attention, as in DeepSeek V3, without its array of scores.

mlx-lm makes the scores of the keys' positional part, and passes them to attention as a mask:

    mask = mx.where(mask, (q_pe * self.scale) @ k_pe.swapaxes(-1, -2), lowest)

Here each step gives the same lazy array, with a note of what it was made from. Attention then joins
the two halves of the queries and of the keys, and the array is never computed.
"""

from collections.abc import Callable
from copy import copy
from typing import Any, ClassVar, NamedTuple

import mlx.core as mx

from mlx_ops.lm.layers.masks import ComputesWithMask, Mask, as_stock
from mlx_ops.patching.copies import as_class
from mlx_ops.patching.notes import Noted, note_on

CLASSES = (
    "bailing_hybrid.MultiLatentAttention",
    "bailing_moe_v3.BailingMLA",
    "deepseek_v3.DeepseekV3Attention",
    "glm4_moe_lite.Glm4MoeLiteAttention",
    "kimi_k3.KimiK3MLAAttention",
    "kimi_linear.KimiMLAAttention",
    "longcat_flash.LongcatFlashMLA",
)


class _Scores(NamedTuple):
    """The note on `(queries * scale) @ keys.T`, under any mask."""

    queries: mx.array
    keys: mx.array
    mask: Mask = None


class Scale(Noted):
    """A layer's scale, whose note is the number. Python lets a subclass multiply first."""

    def __rmul__(self, queries: Any) -> Any:
        return _ScaledQueries(queries * self.note, copy(queries))


class _ScaledQueries(Noted):
    def __matmul__(self, other: Any) -> Any:
        scores = mx.matmul(self, other)
        return (
            scores
            if self.note is None
            else Noted(scores, _Scores(self.note, other.swapaxes(-1, -2)))
        )


def _where(
    stock: Callable[..., mx.array], mask: Any, scores: Any, *args: Any, **options: Any
) -> mx.array:
    result, note = stock(as_stock(mask), scores, *args, **options), note_on(scores, _Scores)
    return (
        result if note is None or note.mask is not None else Noted(result, note._replace(mask=mask))
    )


class LatentAttention(ComputesWithMask):
    FUNCTIONS: ClassVar = {"mlx.core.where": _where}

    def __call__(self, x: mx.array, *args: Any, **options: Any) -> Any:
        layer = self
        if x.shape[1] > 1:
            layer = as_class(self, type(self))
            vars(layer)["scale"] = Scale(mx.array(self.scale), self.scale)
        return super(LatentAttention, layer).__call__(x, *args, **options)


def joined(
    queries: mx.array, keys: Any, scale: Scale, mask: Mask
) -> tuple[mx.array, Any, float, Mask]:
    """The arguments of an equal call that has no scores for its mask, if those are as expected."""
    if (scores := note_on(mask, _Scores)) is None or not isinstance(keys, mx.array):
        return queries, keys, scale.note, mask
    queries, keys = (
        mx.concatenate([x, mx.broadcast_to(rest, (*x.shape[:3], rest.shape[3]))], 3)
        for x, rest in ((queries, scores.queries), (keys, scores.keys))
    )
    return queries, keys, scale.note, scores.mask
