"""Where the recurrence's kernels keep their operands, and which calls go to MLX's."""

from typing import NamedTuple

import mlx.core as mx

from mlx_ops.runtime import matrix
from mlx_ops.runtime.launch import SIMD
from mlx_ops.runtime.matrix import MMA, SIMDGROUP_MATRIX, TF32, WGMMA, MatrixUnits
from mlx_ops.runtime.tuned import Route

CHUNK_TOKENS = SLICE = 64  # as in kernels/recurrent/
FLOATS_WORDS = 256

ROUTE = Route("gated delta", ("recurrent/walk.h", "recurrent/channels.h"), units=matrix.units_for)
KINDS = ("inference", "training")
FEW_TOKENS = 16  # Up to here, a walk over single tokens beats one over a chunk.

# MLX has fused kernels for this head size, with these numbers of key and value heads.
FUSED_SIZE = 128
FUSED_HEADS = ((16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32))


class Layout(NamedTuple):
    """The launch config of one kernel.

    Attributes:
        units: Its matrix units. Those for half types read tiles in threadgroup memory, and the
            others read device memory.
        rows: Of a threadgroup's products.
        words: Its threadgroup memory.
        stages: For a walk, the chunks in threadgroup memory at once.
        has_helpers: Whether as many threads again do its loads and stores.
    """

    units: MatrixUnits
    rows: int
    words: int
    stages: int = 2
    has_helpers: bool = False

    @property
    def is_staged(self) -> bool:
        return self.units in (WGMMA, MMA)

    @property
    def threads(self) -> int:
        """The threads that make the products."""
        return self.rows // self.units.rows * SIMD

    @property
    def all_threads(self) -> int:
        return self.threads * (1 + self.has_helpers)

    @property
    def includes(self) -> tuple[str, ...]:
        operands = "cuda_staged" if self.is_staged else "direct"
        own = "metal" if self.units == SIMDGROUP_MATRIX else "cuda_inverse"
        return self.units.header, f"recurrent/{operands}.h", f"recurrent/{own}.h"


def tile_words(columns: int) -> int:
    """The threadgroup memory of a staged tile."""
    return MMA.shared_words(CHUNK_TOKENS, columns, 2)


def _direct(units: MatrixUnits) -> MatrixUnits:
    return units if units == SIMDGROUP_MATRIX else TF32


def for_a_chunk(units: MatrixUnits, staged_words: int, direct_words: int) -> Layout:
    """For a kernel whose rows are a chunk's tokens, given the memory that it takes either way."""
    staged = Layout(units, CHUNK_TOKENS, staged_words)
    if staged.is_staged and staged_words <= units.memory_words:
        return staged
    return Layout(_direct(units), CHUNK_TOKENS, direct_words)


def shared_square_words(units: MatrixUnits, dtype: mx.Dtype) -> int:
    return _direct(units).shared_words(CHUNK_TOKENS, CHUNK_TOKENS, dtype.size)


def for_a_walk(units: MatrixUnits, key_width: int, tiles: tuple[int, int], keeps: bool) -> Layout:
    """For a walk that reads the values, some tiles as wide as a key, and some square ones."""
    keys, square = tile_words(key_width), tile_words(CHUNK_TOKENS)
    stage, results = tiles[0] * keys + (tiles[1] + 1) * square + FLOATS_WORDS, square + keeps * keys
    for stages in (3, 2, 1) if units in (WGMMA, MMA) else ():
        if (words := stages * stage + min(stages, 2) * results) <= units.memory_words:
            return Layout(units, SLICE, words, stages, has_helpers=True)
    return Layout(_direct(units), 32, 0)


def for_channels(units: MatrixUnits) -> Layout:
    """For a kernel that makes no product, and has a thread for each channel."""
    return Layout(_direct(units), 4 * units.rows, 0)
