"""Masks that say what rule they follow, so that attention can skip the blocks that they hide."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlx_ops.lm._groups import Groups, Segments
from mlx_ops.lm._stock import find
from mlx_ops.lm._trial import in_trial

# The caches whose masks we know. The first three keep their keys in order, so the mask for several
# queries is a causal window.
CACHES = tuple(
    f"mlx_lm.models.cache.{kind}KVCache"
    for kind in ("", "Quantized", "Concatenate", "Rotating", "Batch")
)
*_IN_ORDER, _ROTATING, _BATCHED = map(find, CACHES)


@dataclass(frozen=True)
class CausalMask:
    """A causal mask with a window, segments or left padding.

    It holds arrays without being one, so `mx.checkpoint` passes it through as it is. A model that
    computes with its mask gets the array that it stands for.

    Attributes:
        stock: mlx-lm's own mask, which knows nothing of `segments`. It is seldom evaluated.
        window: As `window_size` in `attention`.
        segments: As in `attention`, or a row whose completions share prompts.
        left_padding: How many of the first keys are padding, in each sequence.
    """

    stock: mx.array
    window: int = -1
    segments: Segments | None = None
    left_padding: mx.array | None = None

    def __mlx_array__(self) -> mx.array:
        if self.segments is None:
            return self.stock
        if isinstance(self.segments, Groups):
            return self.segments.mask(self.window)[None, None]
        return self.stock & (self.segments[:, None, :, None] == self.segments[:, None, None])

    @property
    def dtype(self) -> mx.Dtype:
        return mx.bool_


Mask = CausalMask | mx.array | str | None


def as_stock(mask: Mask) -> mx.array | str | None:
    return mask.__mlx_array__() if isinstance(mask, CausalMask) else mask


@dataclass(frozen=True)
class Packing:
    """The segments of the forward pass under way, and the masks that its attention was given."""

    segments: Segments
    masks: list[Mask]


packing: ContextVar[Packing | None] = ContextVar("packing", default=None)

# Says whether all attention is ours in the layers of the module that is making their masks.
# Given True, they would compute with an array, and only latent attention can do without that.
layers_take_ours: ContextVar[Callable[[bool], bool]] = ContextVar("layers_take_ours")


@contextmanager
def packed(segments: Segments | None) -> Iterator[list[Mask]]:
    """Inside it, patched models keep any segments apart. It gives the masks that they attend by."""
    masks: list[Mask] = []
    token = packing.set(None if segments is None else Packing(segments, masks))
    try:
        yield masks
    finally:
        packing.reset(token)


def current_segments() -> Segments | None:
    return None if (state := packing.get()) is None else state.segments


def note_mask(mask: Mask) -> None:
    if (state := packing.get()) is not None:
        state.masks.append(mask)


def _described(stock: mx.array, layer_cache: Any, window: int | None) -> CausalMask | mx.array:
    """`stock` as a `CausalMask`, if its cache is known to make a causal window."""
    kind, several = type(layer_cache), stock.ndim > 1 and stock.shape[-2] > 1
    if kind in _IN_ORDER or not hasattr(layer_cache, "make_mask"):
        return CausalMask(stock, window or -1)
    if kind is _ROTATING and several:
        return CausalMask(stock, window or layer_cache.max_size)
    if kind is _BATCHED and several:
        # The cache changes this array in place.
        return CausalMask(stock, window or -1, left_padding=layer_cache.left_padding + 0)
    return stock


def create_mask(
    stock: Callable[..., mx.array | str | None],
    takes_causal_masks: Callable[[bool], bool],
    h: mx.array,
    cache: Any = None,
    window_size: int | None = None,
    return_array: bool = False,
) -> Mask:
    """The mask that `stock` makes. `takes_causal_masks` is as `layers_take_ours`."""
    state = packing.get()
    mask = stock(h, cache, window_size, return_array or state is not None or in_trial.get())
    if not isinstance(mask, mx.array):
        return mask
    if isinstance(cache, list | tuple):  # mlx-vlm may pass the caches of all layers.
        cache = cache[0] if cache else None
    described = _described(mask, cache, window_size)
    if not isinstance(described, CausalMask):
        return described
    if state is not None:
        described = replace(described, segments=state.segments)
    if (h.shape[1] == 1 and not hasattr(cache, "bits")) or not takes_causal_masks(return_array):
        return as_stock(described)
    return described


def for_layers(stock: Callable[..., mx.array | str | None], *args: Any, **options: Any) -> Mask:
    """mlx-lm's `create_attention_mask`, in a patched module."""
    return create_mask(stock, layers_take_ours.get(), *args, **options)


def for_query_scales(
    stock: Callable[..., mx.array], size: int, offset: Any, *args: Any
) -> mx.array:
    """Ministral 3's factor for each query. In a packed row, each document starts at position 0."""
    if (ids := current_segments()) is None:
        return stock(size, offset, *args)
    if isinstance(ids, Groups):
        return stock(1, ids.positions, *args).reshape(1, 1, size, 1)
    places = mx.arange(size)
    starts = mx.where(mx.pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)]), places, 0)
    positions = places - mx.cummax(starts, 1)
    return stock(1, positions.flatten(), *args).reshape(len(ids), 1, size, 1)
