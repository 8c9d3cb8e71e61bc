"""Keeps MLX from holding every tile of a tiled op at once.

MLX frees an op's inputs only when the command buffer that holds the op has finished, and it
encodes up to 11 buffers ahead of the GPU. On Metal any large op ends its buffer, so few tiles
are alive at a time. On CUDA a buffer may take inputs of 2^30 elements, and 11 of those are
more than the array that tiling is meant to avoid. So there we end buffers early, with a kernel
that does nothing but name a tile as its input many times over.
"""

from collections.abc import Callable
from functools import cache

import mlx.core as mx

from mlx_ops.kernels.backends import Site
from mlx_ops.kernels.launch import Arrays, Program, after, launcher

_BUFFERS_IN_FLIGHT = 11
_MENTIONS = 32


@cache
def _end_buffer(site: Site, dtype: mx.Dtype) -> Callable[[Arrays], Arrays]:
    inputs = tuple((f"in{k}", dtype) for k in range(_MENTIONS))
    program = Program("end_buffer", "", "args.token[0] = 0;\n", inputs, (("token", mx.uint32),))
    return launcher(site, program, [(1,)], 1, (1, 1))


class Pacer:
    """Puts tiles in order, and lets each be freed before many more are made."""

    def __init__(self, site: Site, allowance: float, *start: mx.array) -> None:
        """Start tiles that may hold about `allowance` bytes. The first waits for `start`."""
        self._site, self._allowance = site, allowance
        self._previous = list(start)
        self._buffers_due = 0.0

    def wait(self, array: mx.array) -> mx.array:
        """`array`, but not to be used until the tile before is finished."""
        return after(array, self._previous) if self._previous else array

    def finish(self, results: Arrays, tile: mx.array, scratch: int) -> None:
        """End a tile that took `scratch` bytes, `tile` among them, to give `results`."""
        self._previous = list(results)
        if self._site.backend != "cuda":
            return
        self._buffers_due += _BUFFERS_IN_FLIGHT * min(scratch / self._allowance, 1)
        mentions = [after(tile, results)] * _MENTIONS
        while self._buffers_due >= 1:
            self._buffers_due -= 1
            self._previous += _end_buffer(self._site, tile.dtype)(mentions)
