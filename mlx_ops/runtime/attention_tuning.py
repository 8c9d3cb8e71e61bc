"""How the kernels of flash attention divide the scores into tiles and blocks."""

from typing import Literal, NamedTuple

from mlx_ops.runtime.matrix import SIMDGROUP_MATRIX, WGMMA, MatrixUnits

# A backward kernel is named for the inputs whose gradients it makes. The others are all the
# forward kernel, tiled for plain or quantized keys, and for many query rows or few.
Kernel = Literal[
    "forward",
    "decode",
    "quantized",
    "quantized_decode",
    "queries",
    "keys_and_values",
    "keys",
    "values",
    "mask",
]
FORWARD: tuple[Kernel, ...] = ("forward", "decode", "quantized", "quantized_decode")
BY_KEYS: tuple[Kernel, ...] = ("keys_and_values", "keys", "values")

MOST_DECODE_ROWS = 64

# The gradients of keys and values share a kernel while their columns total no more than this.
MOST_JOINT_COLUMNS = 256

_MULTIPROCESSORS = 132
_LEAST_SPLIT_KEYS = 256


class Tiling(NamedTuple):
    """The launch config of one kernel.

    Attributes:
        simdgroups: Those of a threadgroup, which decide the rows of its tile.
        block: The columns that it takes in one step.
        stages: The blocks that it keeps in threadgroup memory: 1 or 2.
        resident: How many threadgroups must fit a CUDA multiprocessor, which caps their registers.
    """

    simdgroups: int
    block: int
    stages: int = 2
    resident: int = 1


# For half types on compute capability 9, by the widest head that each takes.
HOPPER: dict[Kernel, dict[int, Tiling]] = {
    "forward": {128: Tiling(8, 64, resident=2), 256: Tiling(8, 64)},
    "decode": {128: Tiling(4, 64, resident=2), 256: Tiling(4, 32, resident=2)},
    "quantized": {128: Tiling(16, 64), 256: Tiling(8, 64)},
    "quantized_decode": {128: Tiling(4, 64, 1, 3), 256: Tiling(4, 64, 1, 2)},
    "queries": {
        64: Tiling(8, 64, resident=2),
        128: Tiling(4, 64, resident=2),
        192: Tiling(8, 64),
        256: Tiling(8, 48),
    },
    "keys_and_values": {192: Tiling(4, 64, resident=2)},
    "keys": {192: Tiling(8, 64), 256: Tiling(8, 48)},
    "values": {256: Tiling(8, 64)},
    "mask": {256: Tiling(4, 64)},
}


def memory_words(
    units: MatrixUnits, kernel: Kernel, tiling: Tiling, widths: tuple[int, int], itemsize: int
) -> int:
    """The threadgroup memory that a kernel takes, for tiles of keys and values of these widths."""
    resident = widths[:1] if kernel in (*FORWARD, "values") else widths
    statistics = 4 * tiling.block if kernel in BY_KEYS else 0
    stage = statistics + sum(units.shared_words(tiling.block, w, itemsize) for w in widths)
    rows = tiling.simdgroups * units.rows
    return tiling.stages * stage + sum(units.resident_words(rows, w, itemsize) for w in resident)


def tiling_for(
    units: MatrixUnits, kernel: Kernel, widths: tuple[int, int], itemsize: int
) -> Tiling:
    """Hopper's tuned tiling, or else the largest of a cautious few that fits."""
    if units == WGMMA:
        return next(tiling for most, tiling in HOPPER[kernel].items() if max(widths) <= most)
    if units == SIMDGROUP_MATRIX:  # Its loads are synchronous, so a second stage gains nothing.
        candidates = [Tiling(4, block, 1) for block in (32, 16, 8) if block * max(widths) <= 4096]
    else:
        candidates = [Tiling(4, 64)] * (kernel in ("forward", "decode") and itemsize == 2)
        candidates += [Tiling(4, 32), Tiling(4, 16), Tiling(4, 16, 1), Tiling(2, 16, 1)]
    return next(
        tiling
        for tiling in candidates
        if memory_words(units, kernel, tiling, widths, itemsize) <= units.memory_words
    )


def splits_for(tiling: Tiling, tiles: int, rows: int, keys: int) -> int:
    """How many threadgroups share the keys of each tile, so that few tiles still fill the GPU.

    Each writes a partial output for its `rows`, which must stay small beside the keys it reads.
    """
    room = _MULTIPROCESSORS * tiling.resident
    return max(min(room // tiles, keys // max(_LEAST_SPLIT_KEYS, 4 * rows)), 1)
