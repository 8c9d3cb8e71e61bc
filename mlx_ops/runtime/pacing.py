"""Decides where command buffers end, so that finished tiles and layers do not stay in memory."""

import mlx.core as mx

from mlx_ops.runtime.autodiff import Pullback
from mlx_ops.runtime.backends import Context, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.internals import command_buffers
from mlx_ops.runtime.internals.command_buffers import BUFFERS_IN_FLIGHT, end_buffers
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.passes import after, apply
from mlx_ops.runtime.plan import Op

MIN_PACED_ELEMENTS = 1 << 24  # Smaller arrays are not worth ending a command buffer for.


def is_paced(context: Context, elements: int) -> bool:
    """Whether a command buffer should end after a layer makes an array of this size.

    On CUDA, the buffers that the host encodes ahead would keep the arrays of about ten layers.
    Metal's buffers are twenty times smaller, so arrays like these end them anyway.
    """
    return context.backend == "cuda" and elements >= MIN_PACED_ELEMENTS


def flushed(context: Context, array: mx.array, filler: mx.array, wait: bool = False) -> mx.array:
    """`array`, with the end of a command buffer after it. `filler` is as in `end_buffers`.

    With `wait`, fill MLX's queue, so that earlier buffers finish first.
    """
    count = BUFFERS_IN_FLIGHT - 1 if wait else 1
    return apply(lambda x, y: end_buffers(context, [x], y, count)[0], array, filler)


def _pacing_op(context: Context) -> Op:
    def flush(arrays: Arrays) -> Arrays:
        return [flushed(context, arrays[0], arrays[0])]

    backward = Pullback((0,), lambda _, cotangents, __: flush(cotangents), unread=(0,))
    return Op(context, flush, list, [backward])


def paced(x: mx.array) -> mx.array:
    """`x`. If `is_paced`, a command buffer ends after it and another after its gradient."""
    if x.size < MIN_PACED_ELEMENTS or not is_paced(context := context_of(None), x.size):
        return x
    return cached(_pacing_op, context)([x])[0]


def paced_twice(x: mx.array) -> mx.array:
    """`x`. If it is very large, two command buffers end after it, and two after its gradient.

    Under a memory limit two may be in flight, so this frees the arrays that made the gradient.
    """
    return paced(paced(x)) if x.size >= 8 * MIN_PACED_ELEMENTS else x


class Pacer:
    """Puts the tiles of a tiled op in order, and lets each be freed before many more are made.

    The command buffers in flight could otherwise hold more than the array that tiling is meant to
    avoid. On CUDA, tiles of less than 32 MiB end fewer buffers, and may exceed their allowance.
    """

    def __init__(self, context: Context, allowance: float, *start: mx.array) -> None:
        """Start tiles that may hold about `allowance` bytes. The first waits for `start`."""
        self._context, self._allowance = context, allowance
        self._previous = list(start)
        self._buffers_due = 0.0
        self._filler: mx.array | None = None

    def wait(self, array: mx.array) -> mx.array:
        """`array`, but not to be used until the tile before is finished."""
        return after(array, self._previous) if self._previous else array

    def finish(self, results: Arrays, tile: mx.array, scratch: int) -> None:
        """End a tile that took `scratch` bytes, `tile` among them, to give `results`."""
        self._previous, context = list(results), self._context
        if not context.has_kernels():
            return
        self._buffers_due += BUFFERS_IN_FLIGHT * min(scratch / self._allowance, 1)
        if (count := int(self._buffers_due)) == 0:
            return
        self._buffers_due -= count
        if context.backend == "metal":
            tile = self._metal_filler(tile)
        self._previous = apply(
            lambda x, *rest: end_buffers(context, [*rest], x, count), tile, *results
        )

    def _metal_filler(self, like: mx.array) -> mx.array:
        if self._filler is None:
            self._filler = apply(
                lambda _: mx.zeros(command_buffers.METAL_BUFFER_ELEMENTS, mx.uint8), like
            )
        return self._filler
