"""Modules that mix tokens by a convolution or a recurrence, and their short convolution.

Such a module joins the convolution's state to its input, convolves that, and applies SiLU. While it
runs, each step is noted, so that the last can make all three in one kernel. MLX never computes
the results that are not used. Arrays are recognised by identity, as in `_scope.py`.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

import mlx_ops
from mlx_ops.lm._attention import MAX_DECODED_TOKENS, decoding
from mlx_ops.lm._groups import Groups, Segments
from mlx_ops.lm._masks import current_segments
from mlx_ops.lm._trial import in_trial
from mlx_ops.ops.recurrent.convolution import MAX_TAPS

_StockConv1d: Any = nn.Conv1d
_silu: Any = nn.silu


@dataclass(frozen=True)
class Documents:
    """Stands for the mask of such a module in a packed row.

    The segments come with the mask, so that gradient checkpointing passes them again.
    """

    stock: mx.array | None
    segments: Segments


@dataclass(slots=True)
class _Call:
    """One call of a module.

    Attributes:
        segments: Those of a packed row.
        joined: The latest array that was joined from two parts along the tokens, and those parts.
            The first is None if it is zeros.
        convolved: The latest result of a convolution, and the function that made it.
    """

    segments: Segments | None
    joined: tuple[mx.array, mx.array | None, mx.array] | None = None
    convolved: tuple[mx.array, Callable[..., Any]] | None = None


_current: ContextVar[_Call | None] = ContextVar("mixer", default=None)


def segments() -> Segments | None:
    """Those of the module that is running."""
    return None if (call := _current.get()) is None else call.segments


def for_layers(stock: Callable[..., Any], h: mx.array, cache: Any = None) -> Any:
    """mlx-lm's `create_ssm_mask`."""
    mask, ids = stock(h, cache), current_segments()
    return mask if ids is None else Documents(mask, ids)


def as_mixer(method: Callable[..., Any]) -> Callable[..., Any]:
    """The `__call__` of such a module."""

    @functools.wraps(method)
    def call(self: nn.Module, *args: Any, **options: Any) -> Any:
        if decoding.get():
            return method(self, *args, **options)
        this = _Call(segments())

        def plain(value: Any) -> Any:
            if type(value) is not Documents:
                return value
            this.segments = value.segments
            return value.stock

        token = _current.set(this)
        try:
            return method(self, *map(plain, args), **{k: plain(v) for k, v in options.items()})
        finally:
            _current.reset(token)

    return call


def _noted(joined: mx.array, state: mx.array | None, x: mx.array) -> mx.array:
    if (call := _current.get()) is not None and joined.ndim == 3:
        # The module may change its own arrays in place.
        call.joined = joined, None if state is None else mx.array(state), mx.array(x)
    return joined


def concatenate(arrays: Any, axis: Any = 0, **options: Any) -> mx.array:
    joined = mx.concatenate(arrays, axis, **options)
    return _noted(joined, *arrays) if axis == 1 and len(arrays) == 2 else joined


def pad(x: mx.array, pad_width: Any, *args: Any, **options: Any) -> mx.array:
    padded = mx.pad(x, pad_width, *args, **options)
    is_causal = x.ndim == 3 and pad_width == [(0, 0), (padded.shape[1] - x.shape[1], 0), (0, 0)]
    return _noted(padded, None, x) if is_causal and not args and not options else padded


def silu(x: mx.array) -> Any:
    if (call := _current.get()) is None or call.convolved is None or call.convolved[0] is not x:
        return _silu(x)
    return call.convolved[1](activation="silu")[0]


def is_short_convolution(layer: Any) -> bool:
    """Whether a layer is depthwise, and takes adjacent tokens with no padding of its own."""
    channels, taps, inputs = layer["weight"].shape
    plain = (layer.stride, layer.padding, layer.dilation) == (1, 0, 1)
    return plain and (layer.groups, inputs) == (channels, 1) and taps <= MAX_TAPS


def _gains(tokens: int) -> bool:
    has_work = tokens > (0 if in_trial.get() else MAX_DECODED_TOKENS)
    return has_work and mlx_ops.backend() != "reference"


def _with_shared_prompts(row: Groups, x: mx.array, *weights: Any, **options: Any) -> Any:
    def run(x: mx.array, state: mx.array | None, is_token: mx.array | None) -> Any:
        x = x if is_token is None else mx.where(is_token[..., None], x, 0)
        return mlx_ops.causal_conv1d(x, *weights, state=state, **options)

    return row.recur(run, x)


class Conv1d(_StockConv1d):
    def __call__(self, joined: mx.array) -> Any:
        if (call := _current.get()) is None or joined.ndim != 3:
            return _StockConv1d.__call__(self, joined)
        kept = self["weight"].shape[1] - 1
        if call.segments is None and not _gains(joined.shape[1] - kept):
            return _StockConv1d.__call__(self, joined)
        whole, state, x = call.joined or (None, None, joined)
        if whole is not joined or x.shape[1] + kept != joined.shape[1]:
            state, x = joined[:, :kept], joined[:, kept:]
        arrays = x, self["weight"], self.get("bias")
        run: Callable[..., Any]
        if isinstance(call.segments, Groups):
            run = functools.partial(_with_shared_prompts, call.segments, *arrays)
        else:
            run = functools.partial(
                mlx_ops.causal_conv1d, *arrays, state=state, segments=call.segments
            )
        call.convolved = (y := run()[0]), run
        return y
