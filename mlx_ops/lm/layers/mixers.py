"""Modules that mix tokens by a convolution or a recurrence, and their short convolution.

Such a module joins the convolution's state to its input, convolves that, and applies SiLU. Each
step leaves a note on its result, so that the last can make all three in one kernel.
"""

import functools
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import mlx.core as mx
import mlx.nn as nn

import mlx_ops
from mlx_ops.lm.layers import masks
from mlx_ops.lm.layers.groups import Groups, Segments
from mlx_ops.ops.recurrent.convolution import MAX_TAPS
from mlx_ops.patching import forward
from mlx_ops.patching.copies import stock_of
from mlx_ops.patching.notes import Noted, note_on
from mlx_ops.runtime.backends import verified

_causal_conv1d = verified(mlx_ops.causal_conv1d)


@dataclass(frozen=True)
class Documents:
    """Stands for the mask of such a module in a packed row.

    The segments come with the mask, so that gradient checkpointing passes them again.
    """

    stock: mx.array | None
    segments: Segments


def create_ssm_mask(stock: Callable[..., Any], h: mx.array, cache: Any = None) -> Any:
    mask, state = stock(h, cache), forward.current()
    if state.segment_readers is not None:
        state.segment_readers.append("recurrent")
    return mask if state.segments is None else Documents(mask, state.segments)


class _Joined(NamedTuple):
    """The note on `x` with a state before its tokens. A state of zeros is None."""

    state: mx.array | None
    x: mx.array


class _Convolved(NamedTuple):
    """The note on a convolution's result. `run` is `causal_conv1d` with all but the activation."""

    run: Callable[..., Any]


def _noted(joined: mx.array, state: mx.array | None, x: mx.array) -> mx.array:
    if forward.current().decoding or joined.ndim != 3:
        return joined
    return Noted(joined, _Joined(copy(state), copy(x)))


def _concatenate(
    stock: Callable[..., mx.array], arrays: Any, axis: Any = 0, **options: Any
) -> mx.array:
    joined = stock(arrays, axis, **options)
    return _noted(joined, *arrays) if axis == 1 and len(arrays) == 2 else joined


def _pad(
    stock: Callable[..., mx.array], x: mx.array, pad_width: Any, *args: Any, **options: Any
) -> mx.array:
    padded = stock(x, pad_width, *args, **options)
    is_causal = x.ndim == 3 and pad_width == [(0, 0), (padded.shape[1] - x.shape[1], 0), (0, 0)]
    return _noted(padded, None, x) if is_causal and not args and not options else padded


def _silu(stock: Callable[..., mx.array], x: mx.array) -> Any:
    note = note_on(x, _Convolved)
    return stock(x) if note is None else note.run(activation="silu")[0]


class Mixer(nn.Module):
    """A module with a convolution or a recurrence. It takes the segments off its mask for those."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        if forward.current().decoding:
            return super().__call__(*args, **options)
        given = [each.segments for each in (*args, *options.values()) if type(each) is Documents]
        with forward.entered(
            mixer_segments=given[0] if given else forward.current().mixer_segments
        ):
            return super().__call__(
                *map(_as_stock, args), **{k: _as_stock(v) for k, v in options.items()}
            )


class HoldsConvolution(Mixer):
    FUNCTIONS: ClassVar = {
        "mlx.core.concatenate": _concatenate,
        "mlx.core.pad": _pad,
        "mlx.nn.silu": _silu,
    }


def _as_stock(value: Any) -> Any:
    return value.stock if type(value) is Documents else value


def is_short_convolution(layer: Any) -> bool:
    """Whether a layer is depthwise, and takes adjacent tokens with no padding of its own."""
    channels, taps, inputs = layer["weight"].shape
    plain = (layer.stride, layer.padding, layer.dilation) == (1, 0, 1)
    return plain and (layer.groups, inputs) == (channels, 1) and taps <= MAX_TAPS


def holds_a_convolution(module: nn.Module) -> bool:
    layers = (each for each in module.values() if isinstance(each, nn.Module))
    return any(stock_of(each) is nn.Conv1d and is_short_convolution(each) for each in layers)


def _gains(tokens: int) -> bool:
    has_work = tokens > 0 and forward.routed_size(tokens) > masks.MAX_DECODED_TOKENS
    return has_work and mlx_ops.backend() != "reference"


def _with_shared_prompts(row: Groups, x: mx.array, *weights: Any, **options: Any) -> Any:
    def run(x: mx.array, state: mx.array | None, is_token: mx.array | None) -> Any:
        x = x if is_token is None else mx.where(is_token[..., None], x, 0)
        return _causal_conv1d(x, *weights, state=state, **options)

    return row.recur(run, x)


class ShortConvolution(nn.Module):
    def __call__(self, joined: mx.array) -> Any:
        segments, kept = forward.current().mixer_segments, self["weight"].shape[1] - 1
        if joined.ndim != 3 or (segments is None and not _gains(joined.shape[1] - kept)):
            return super().__call__(joined)
        note = note_on(joined, _Joined)
        if note is None or note.x.shape[1] + kept != joined.shape[1]:
            note = _Joined(joined[:, :kept], joined[:, kept:])
        arrays = note.x, self["weight"], self.get("bias")
        run: Callable[..., Any]
        if isinstance(segments, Groups):
            run = functools.partial(_with_shared_prompts, segments, *arrays)
        else:
            run = functools.partial(_causal_conv1d, *arrays, state=note.state, segments=segments)
        return Noted(run()[0], _Convolved(run))
