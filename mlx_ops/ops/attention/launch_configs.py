"""How the kernels of flash attention divide the scores into tiles and blocks."""

from functools import partial
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from mlx_ops.ops.attention.slicing import Slicing
from mlx_ops.runtime import matrix
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.device import gpu_cores
from mlx_ops.runtime.launch import SIMD
from mlx_ops.runtime.matrix import SIMDGROUP_MATRIX, WGMMA, MatrixUnits
from mlx_ops.runtime.tuned import Route, Tunable, max_threads, require, require_counts

# A backward kernel is named for the inputs whose gradients it makes. The others are all the
# forward kernel, tiled for plain or quantized keys, and for many query rows or few.
Pass = Literal[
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
FORWARD: tuple[Pass, ...] = ("forward", "decode", "quantized", "quantized_decode")
BY_KEYS: tuple[Pass, ...] = ("keys_and_values", "keys", "values")

# The files of each kernel.
FILES: dict[Pass, tuple[str, ...]] = {
    **dict.fromkeys(FORWARD[:2], ("attention/forward.h",)),
    **dict.fromkeys(FORWARD[2:], ("attention/forward.h", "attention/quantized.h")),
    "queries": ("attention/backward/queries.h",),
    **dict.fromkeys(BY_KEYS, ("attention/backward/keys.h",)),
    "mask": ("attention/backward/mask.h",),
}

MAX_DECODE_ROWS = 64

# The gradients of keys and values share a kernel while their columns total no more than this.
MAX_JOINT_COLUMNS = 256

# A thread of an Apple GPU has about 128 registers. Its fragments must take fewer than this many.
METAL_FRAGMENT_WORDS = 96

# The most multiplications that one launch's forward products may have. macOS ends a dispatch after
# about 5 s, and the smallest Macs make about 2^39 in a second.
MAX_PRODUCTS = {"metal": 1 << 37, "cuda": 1 << 50}
REGION_STEP = 128  # A region of a call has a multiple of this many queries or keys.

_METAL_THREADS_PER_CORE = 1024  # that keep an Apple GPU's core busy
_MIN_SPLIT_KEYS = 256


class Tiling(NamedTuple):
    """The launch config of one kernel.

    Attributes:
        simdgroups: The simdgroups of a threadgroup, which decide the rows of its tile.
        block: The columns that it takes in one step.
        stages: The blocks that it keeps in threadgroup memory: 1 or 2.
        resident: How many threadgroups must fit a CUDA multiprocessor, which caps their registers.
    """

    simdgroups: int
    block: int
    stages: int = 2
    resident: int = 1


# For half types on compute capability 9, by the widest head that each takes.
HOPPER: dict[Pass, dict[int, Tiling]] = {
    "forward": {
        32: Tiling(4, 64, resident=5),
        64: Tiling(4, 64, resident=4),
        128: Tiling(8, 64, resident=2),
        256: Tiling(8, 64),
    },
    "decode": {128: Tiling(4, 64, resident=2), 256: Tiling(4, 32, resident=2)},
    "quantized": {128: Tiling(16, 64), 256: Tiling(8, 64)},
    "quantized_decode": {128: Tiling(4, 64, 1, 3), 256: Tiling(4, 64, 1, 2)},
    "queries": {
        64: Tiling(4, 64, resident=4),
        128: Tiling(4, 64, resident=2),
        192: Tiling(8, 64),
        256: Tiling(8, 48),
    },
    "keys_and_values": {64: Tiling(4, 64, resident=3), 192: Tiling(4, 64, resident=2)},
    "keys": {192: Tiling(8, 64), 256: Tiling(8, 48)},
    "values": {256: Tiling(8, 64)},
    "mask": {256: Tiling(4, 64)},
}


def memory_words(
    units: MatrixUnits, kernel: Pass, tiling: Tiling, widths: tuple[int, int], itemsize: int
) -> int:
    """The threadgroup memory that a kernel takes, for tiles of keys and values of these widths."""
    resident = widths[:1] if kernel in (*FORWARD, "values") else widths
    statistics = 4 * tiling.block if kernel in BY_KEYS else 0
    stage = statistics + sum(units.shared_words(tiling.block, w, itemsize) for w in widths)
    rows = tiling.simdgroups * units.rows
    return tiling.stages * stage + sum(units.resident_words(rows, w, itemsize) for w in resident)


def default_tiling(
    units: MatrixUnits, kernel: Pass, widths: tuple[int, int], itemsize: int
) -> Tiling:
    """Hopper's measured tiling, or else the largest of a cautious few that fits."""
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


def live_words(kernel: Pass, tiling: Tiling, widths: tuple[int, int], itemsize: int) -> int:
    """The 32-bit words of the fragments that a thread holds at once on Metal."""
    (key, value), block = widths, tiling.block
    sums = {"queries": key, "keys": key, "keys_and_values": key + value, "mask": block}
    resident = key if kernel in (*FORWARD, "values") else key + value
    scores = block * (1 if kernel in (*FORWARD, "values") else 2)
    return (sums.get(kernel, value) + scores + resident * itemsize // 4) // 4


def takes_whole_heads(
    units: MatrixUnits, kernels: tuple[Pass, ...], sizes: tuple[int, int], itemsize: int
) -> bool:
    """Whether these kernels have the registers for keys and values of these sizes."""
    if max(sizes) > matrix.WIDTHS[-1]:
        return False
    widths = matrix.padded_width(sizes[0]), matrix.padded_width(sizes[1])
    if "keys_and_values" in kernels and sum(widths) > MAX_JOINT_COLUMNS:
        return False
    return units != SIMDGROUP_MATRIX or all(
        live_words(each, default_tiling(units, each, widths, itemsize), widths, itemsize)
        < METAL_FRAGMENT_WORDS
        for each in kernels
    )


def backward_passes(units: MatrixUnits, sizes: tuple[int, int], itemsize: int) -> tuple[Pass, ...]:
    """The kernels for the gradients of q, k and v, or none if heads must be taken in slices."""
    ways: list[tuple[Pass, ...]] = [("queries", "keys_and_values"), ("queries", "keys", "values")]
    return next((way for way in ways if takes_whole_heads(units, way, sizes, itemsize)), ())


def has_interior_loop(units: MatrixUnits, kernel: str) -> bool:
    """Whether blocks with no hidden score get the loop of `hopper/interior.h`.

    That doubles a kernel's code, so only the units on which we have measured a gain do it.
    """
    return units == WGMMA and kernel in ("forward", "queries", *BY_KEYS)


def statistics_lanes(row_bytes: int) -> int:
    """The lanes that share a row of the output, in the first step of the backward pass."""
    return 2 if row_bytes <= 64 else 4 if row_bytes <= 128 else 8


def width_bucket(widths: tuple[int, int]) -> str:
    """The bucket of a call, from the sizes of a key and a value."""
    return f"{widths[0]} {widths[1]}"


def _parse(kernel: Pass, backend: str, dtype: mx.Dtype, bucket: str, choice: Any) -> Tiling:
    tiling, units = Tiling(**choice), matrix.units_for(backend, dtype)
    key, value = map(int, bucket.split())
    if units is None:
        raise ValueError("this GPU has no attention kernels")
    require_counts(*tiling)
    require(tiling.simdgroups * SIMD <= max_threads(backend), "it has too many threads")
    require(tiling.simdgroups % (4 if units == WGMMA else 1) == 0, "wgmma needs 4 simdgroups")
    step = 8 if units == SIMDGROUP_MATRIX else 16
    require(tiling.block % step == 0 and tiling.block <= 64, f"blocks go by {step}s, up to 64")
    require(tiling.stages <= 2, "there are at most 2 stages")
    require(tiling.resident * tiling.simdgroups <= 64, "a multiprocessor holds 64 simdgroups")
    words = memory_words(units, kernel, tiling, (key, value), dtype.size)
    require(words <= units.memory_words, "it needs too much threadgroup memory")
    return tiling


TUNABLES = {
    kernel: Tunable(f"attention {kernel}", files, partial(_parse, kernel), units=matrix.units_for)
    for kernel, files in FILES.items()
}

# The kinds of call that both we and MLX have a kernel for. The last two take a gradient, and
# for "unfused" MLX holds all the scores to make it.
Kind = Literal["plain", "windowed", "masked", "training", "unfused"]

_TRAINING_FILES = FILES["forward"] + FILES["queries"] + FILES["keys"]
_route = partial(Route, files=FILES["forward"], units=matrix.units_for)
ROUTES: dict[Kind, Route] = {
    "plain": _route("attention"),
    "windowed": _route("attention with a window"),
    "masked": _route("attention with a mask array"),
    "training": _route("attention training", files=_TRAINING_FILES),
    "unfused": _route("attention training, unfused", files=_TRAINING_FILES),
}


def tiling_for(
    context: Context, units: MatrixUnits, kernel: Pass, widths: tuple[int, int], dtype: mx.Dtype
) -> Tiling:
    """The tuned tiling of a kernel, or else its default."""
    tuned = TUNABLES[kernel].choices(context, dtype).get(width_bucket(widths))
    return tuned or default_tiling(units, kernel, widths, dtype.size)


def splits_for(backend: str, tiling: Tiling | Slicing, tiles: int, rows: int, keys: int) -> int:
    """How many threadgroups share the keys of each tile, so that few tiles still fill the GPU.

    Each writes a partial output for its `rows`, which must stay small beside the keys it reads.
    """
    resident = tiling.resident
    if backend == "metal":
        resident = _METAL_THREADS_PER_CORE // (tiling.simdgroups * SIMD)
    room = gpu_cores() * resident
    return max(min(room // tiles, keys // max(_MIN_SPLIT_KEYS, 4 * rows)), 1)
