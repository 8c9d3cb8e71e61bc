"""Lets one layer hand the next more than its result, through model code that knows only arrays.

A noted array is an ordinary lazy array, with a note of how it was made. A layer that understands
the note can do both layers' work in one kernel, and MLX then never computes the array. Any other
code just uses the array. A change in place drops the note, so a note is never out of date.

    The array                 Its note                         Who reads the note
    A module's input          The adapted layers that read it  The first of them, for all
    A gated activation        Its inputs                       The adapted layer after it
    The experts' results      How to make their weighted sum   `(y * scores).sum(-2)`
    A convolution's arrays    What they were made from         The convolution, and `nn.silu`
    Latent attention's mask   Its queries and keys             Attention
"""

from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx

T = TypeVar("T")


class Noted(mx.array):
    """An array with a note.

    The arrays in a note must come from `copy.copy`, so that no model can change them. That shares
    their memory, where `mx.array` would launch a copy.
    """

    note: Any

    def __init__(self, array: mx.array, note: Any) -> None:
        super().__init__(array)
        mx.array.__setitem__(self, (), array)  # The constructor alone would copy it on the GPU.
        self.note = note


def _dropping_the_note(method: Callable[..., Any]) -> Callable[..., Any]:
    def changed(self: Noted, *arguments: Any) -> Any:
        self.note = None
        return method(self, *arguments)

    return changed


_IN_PLACE = (
    "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift setitem"
)
for _name in (f"__{name}__" for name in _IN_PLACE.split()):
    setattr(Noted, _name, _dropping_the_note(getattr(mx.array, _name)))


def note_on(value: Any, kind: type[T]) -> T | None:
    """The value's note, if it has one of this kind."""
    return value.note if isinstance(value, Noted) and type(value.note) is kind else None
