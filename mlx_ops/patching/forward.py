"""What a forward pass knows. Every replacement reads it from here."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.runtime.internals.transforms import may_be_transformed

NEVER = 1 << 60  # a size that no call reaches outside verification
# A map or a norm of fewer elements, as in decoding, is bound by the host, where MLX's is cheapest.
MIN_ELEMENTS = 1 << 18


class Forward(NamedTuple):
    """The state of the forward pass under way.

    Gradient checkpointing runs a layer again after the pass has ended. So what a layer's result
    depends on must come with its arguments, and not from an outer module's state.

    Attributes:
        training: Whether a gradient may follow, or None if no module has asked yet.
        decoding: True in a decode step, where only attention and adapters are replaced.
        segments: The documents of a packed row, for the module that makes the masks.
        mixer_segments: The segments that came with the mask of the running recurrent module.
        mask_maker: The module that makes the masks for its layers.
        masks: If it is a list, attention adds to it each mask that it is given.
        segment_readers: If it is a list, a function that makes a mask from the segments adds its
            name to it.
        any_size: Whether even a few tokens go to the kernels, as they do in verification.
        must_fuse: Whether a memory plan forbids attention to hold its scores for speed.
        next_key: Gives a dropout layer its key, from the function that would draw a new one.
    """

    training: bool | None = None
    decoding: bool = False
    segments: Any = None
    mixer_segments: Any = None
    mask_maker: nn.Module | None = None
    masks: list[Any] | None = None
    segment_readers: list[str] | None = None
    any_size: bool = False
    must_fuse: bool = False
    next_key: Callable[[Callable[[], mx.array]], mx.array] = lambda draw: draw()


_OUTSIDE = Forward()
_current = ContextVar("forward", default=_OUTSIDE)
current = _current.get


class entered:
    """Inside it, the forward pass has these fields. A generator would slow each decode step."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._token = _current.set(current()._replace(**self._changes))

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def apart(**fields: Any) -> Any:
    """As `entered`, for a run that has nothing to do with any forward pass around it."""
    return entered(**Forward(**fields)._asdict())


def is_training() -> bool:
    known = current().training
    return may_be_transformed() if known is None else known


def routed_size(size: int) -> int:
    """The size by which a replacement chooses between a kernel and the stock code.

    This is the one place where verification differs from use: its few tokens count as many.
    """
    return NEVER if current().any_size else size


def is_large(x: mx.array) -> bool:
    """Whether a map or a norm of `x` is worth a kernel of ours."""
    return routed_size(x.size) >= MIN_ELEMENTS
