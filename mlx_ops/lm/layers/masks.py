"""Masks that say what rule they follow, so that attention can skip the blocks that they hide."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm.layers.examples import LIBRARIES, two_tokens
from mlx_ops.lm.layers.groups import Groups, Segments
from mlx_ops.ops.attention import summaries
from mlx_ops.ops.checks import Mask as StockMask
from mlx_ops.patching import forward
from mlx_ops.patching.copies import modules_of, remembered, stock_of
from mlx_ops.patching.discovery import find_calls
from mlx_ops.patching.layers.attention import ATTENTION, BUILTIN
from mlx_ops.patching.subclasses import labels_in
from mlx_ops.patching.table import find

_, HELPER, VLM_HELPER, WITH_SOFTCAP = _ATTENTION_FUNCTIONS = (
    BUILTIN,
    "mlx_lm.models.base.scaled_dot_product_attention",
    "mlx_vlm.models.base.scaled_dot_product_attention",
    "mlx_lm.models.gear._softcap_attention",
)
GEMMA_2 = "mlx_lm.models.gemma2.Attention"  # It has attention written out.
MAX_DECODED_TOKENS = 16


def _caches(*kinds: str) -> tuple[str, ...]:
    return tuple(f"{name}.models.cache.{kind}KVCache" for name in LIBRARIES for kind in kinds)


# The caches whose masks we know. For keys that are in order, the mask is a causal window.
_IN_ORDER = _caches("", "Quantized", "Concatenate")
_ROTATING, _BATCHED = _caches("Rotating"), _caches("Batch")
CACHES = _IN_ORDER + _ROTATING + _BATCHED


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
        summaries: Those of an array of `segments`, by which every layer skips blocks.
    """

    stock: mx.array
    window: int = -1
    segments: Segments | None = None
    left_padding: mx.array | None = None
    summaries: mx.array | None = None

    def __mlx_array__(self) -> mx.array:
        if self.segments is None:
            return self.stock
        if isinstance(self.segments, Groups):
            return self.segments.mask(self.window)[None, None]
        return self.stock & (self.segments[:, None, :, None] == self.segments[:, None, None])

    @property
    def dtype(self) -> mx.Dtype:
        return mx.bool_


Mask = CausalMask | StockMask


def as_stock(mask: Mask) -> StockMask:
    return mask.__mlx_array__() if isinstance(mask, CausalMask) else mask


class MakesMasks(nn.Module):
    """The module that makes the masks. It tells its layers what kind of pass they are in."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        training, ids = forward.is_training(), args[0] if args else None
        is_short = isinstance(ids, mx.array) and forward.routed_size(ids.size) <= MAX_DECODED_TOKENS
        decoding = is_short and not training and forward.current().segments is None
        with forward.entered(training=training, decoding=decoding, mask_maker=self):
            return super().__call__(*args, **options)


class ComputesWithMask(nn.Module):
    """Attention whose stock form needs its mask as an array, and whose own form does not."""


def has_our_attention(module: nn.Module) -> bool:
    return ATTENTION in labels_in(type(module))


def attending_modules(model: nn.Module) -> list[nn.Module] | None:
    """The modules with attention that we could replace, or None if the model takes no tokens."""
    calls = find_calls(model, _ATTENTION_FUNCTIONS, two_tokens)
    written_out = find(GEMMA_2) or ()
    found = [
        m for m in modules_of(model) if calls.paths.get(stock_of(m)) or isinstance(m, written_out)
    ]
    return None if calls.error else found


def _takes_causal_masks(maker: nn.Module) -> tuple[bool, bool]:
    """Whether its layers can have a `CausalMask`, and whether also where it asks for an array."""
    if (layers := attending_modules(maker)) is None or not all(map(has_our_attention, layers)):
        return False, False
    return True, bool(layers) and all(isinstance(each, ComputesWithMask) for each in layers)


def _described(stock: mx.array, layer_cache: Any, window: int | None) -> CausalMask | mx.array:
    """`stock` as a `CausalMask`, if its cache is known to make a causal window."""
    kind, several = type(layer_cache), stock.ndim > 1 and stock.shape[-2] > 1
    if kind in map(find, _IN_ORDER) or not hasattr(layer_cache, "make_mask"):
        return CausalMask(stock, window or -1)
    if kind in map(find, _ROTATING) and several:
        # In mlx-vlm, the first tokens that such a cache keeps stay visible beside the window.
        shows_first = kind is find(_ROTATING[1]) and layer_cache.keep
        return stock if shows_first else CausalMask(stock, window or layer_cache.max_size)
    if kind in map(find, _BATCHED) and several:
        # The cache changes this array in place.
        return CausalMask(stock, window or -1, left_padding=layer_cache.left_padding + 0)
    return stock


def create_attention_mask(
    stock: Callable[..., StockMask],
    h: mx.array,
    cache: Any = None,
    window_size: int | None = None,
    return_array: bool = False,
) -> Mask:
    """mlx-lm's function of this name. Where that makes an array, this may make a `CausalMask`."""
    state, tokens = forward.current(), h.shape[1]
    if state.segment_readers is not None:
        state.segment_readers.append("attention")
    past_the_window = forward.routed_size(tokens) > (window_size or forward.NEVER - 1)
    mask = stock(
        h, cache, window_size, return_array or past_the_window or state.segments is not None
    )
    if not isinstance(mask, mx.array):
        return mask
    if isinstance(cache, list | tuple):  # mlx-vlm may pass the caches of all layers.
        cache = cache[0] if cache else None
    described = _described(mask, cache, window_size)
    if not isinstance(described, CausalMask):
        return described
    described = replace(described, segments=state.segments)
    if isinstance(state.segments, mx.array):
        described = replace(described, summaries=summaries.of_segments(state.segments))
    if state.mask_maker is None or (tokens == 1 and not hasattr(cache, "bits")):
        return as_stock(described)
    is_taken = remembered(state.mask_maker, _takes_causal_masks)[bool(return_array)]
    return described if is_taken else as_stock(described)


def query_scales(stock: Callable[..., mx.array], size: int, offset: Any, *args: Any) -> mx.array:
    """Ministral 3's factor for each query. In a packed row, each document starts at position 0."""
    if (ids := forward.current().segments) is None:
        return stock(size, offset, *args)
    if isinstance(ids, Groups):
        return stock(1, ids.positions, *args).reshape(1, 1, size, 1)
    places = mx.arange(size)
    starts = mx.where(mx.pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)]), places, 0)
    positions = places - mx.cummax(starts, 1)
    return stock(1, positions.flatten(), *args).reshape(len(ids), 1, size, 1)
