"""The launch configs of the row engine: one table for each kind of GPU, and the tuned ones.

A config's schedule says which threads share a row:

    Lanes of a simdgroup    Short rows, which are read once and held in registers.
    A threadgroup           Medium rows, and on Metal long ones. Too long a row is read twice.
    Cooperative             Long rows on CUDA, held in the threadgroup memory of up to 32 splits.
    Split                   A few long rows, which are read twice, in two launches.
    Staged                  4,096 rows or more of under 128 elements, copied many at a time.
    Strided                 Rows along another axis. On CUDA they are read once up to a length of
                            4,096, or 2,048 in the backward pass. Otherwise they are read twice.
"""

from functools import partial
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from mlx_ops.runtime.backends import has_large_threadgroup_memory
from mlx_ops.runtime.device import gpu_cores
from mlx_ops.runtime.launch import SIMD
from mlx_ops.runtime.tuned import Tunable, max_threads, require, require_counts, size_bucket

ANY = 1 << 62  # the limit of a tier that takes rows of any length

# The threads that cooperate on one row: some lanes of a simdgroup, a threadgroup, several
# threadgroups in two launches, or several in one. Staged rows are narrow ones that pass through
# threadgroup memory, and strided rows lie along another axis than the last. See `kernels/rows/`.
Schedule = Literal["lanes", "threadgroup", "split", "cooperative", "staged", "strided"]

FILES: dict[Schedule, str] = {
    "lanes": "rows/whole.h",
    "threadgroup": "rows/whole.h",
    "split": "rows/split.h",
    "cooperative": "rows/cooperative.h",
    "staged": "rows/staged.h",
    "strided": "rows/strided.h",
}


class Tier(NamedTuple):
    """The launch config for rows of up to `limit` elements.

    Attributes:
        limit: The longest row that it takes.
        schedule: The threads that cooperate on one row.
        values: The elements in one thread's tile.
        threads: The most threads in a threadgroup.
        splits: The most threadgroups for one row.
        cached_tiles: The tiles that a thread keeps in threadgroup memory.
        register_tiles: The tiles that it keeps in registers: at most 1, unless rows are strided.
        resident: The threads that must fit a CUDA multiprocessor, which caps their registers.
        prefetch: The bytes by which a prefetch runs ahead of the reads.
        lanes: For long strided rows, the threads that read side by side.
    """

    limit: int
    schedule: Schedule
    values: int
    threads: int
    splits: int = 1
    cached_tiles: int = 0
    register_tiles: int = 0
    resident: int = 1024
    prefetch: int = 0
    lanes: int = 8

    @property
    def tiles(self) -> int:
        """How many tiles a thread can take without reading any of them twice."""
        return max(self.cached_tiles + self.register_tiles, 1)


Tiers = tuple[Tier, ...]


class Table(NamedTuple):
    """The tiers of each kind of row op.

    Attributes:
        forward: For ops that reduce a row and then write it.
        backward: For ops that also read a second array.
        masked_backward: The same with a cap or mask, whose derivatives take more registers.
        reduce: For ops that write no row.
        map: For ops that reduce nothing.
        strided: For rows along another axis than the last.
        split: Takes over when there are under `few_rows` rows of over `long_row` elements.
        narrow: Takes over when there are `many_rows` or more that are no longer than its limit.
    """

    forward: Tiers
    backward: Tiers
    masked_backward: Tiers
    reduce: Tiers
    map: Tiers
    strided: Tiers
    split: Tier
    few_rows: int
    long_row: int
    narrow: Tier
    many_rows: int = 4096

    @property
    def strided_backward(self) -> Tiers:
        """`strided`, for an op that must keep tiles of two arrays in the same memory."""
        return tuple(
            tier._replace(
                limit=tier.limit if tier.limit == ANY else tier.limit // 2,
                cached_tiles=tier.cached_tiles // 2,
                register_tiles=tier.register_tiles // 2,
            )
            for tier in self.strided
        )


def for_two_arrays(tiers: Tiers) -> Tiers:
    """Tiers of `reduce` or `map`, for an op that needs the registers to score two arrays."""
    return tuple(
        tier._replace(values=min(tier.values, 16), threads=min(tier.threads, 256), resident=768)
        for tier in tiers
    )


# Metal's table is not measured, so it stays within what every Apple GPU allows.
_SHORT = (Tier(128, "lanes", 8, 256), Tier(512, "lanes", 16, 256))
_PORTABLE = (*_SHORT, Tier(ANY, "threadgroup", 16, 256))
METAL = Table(
    forward=_PORTABLE,
    backward=_PORTABLE,
    masked_backward=tuple(tier._replace(resident=768) for tier in _PORTABLE),
    reduce=_PORTABLE,
    map=(*_SHORT, Tier(4096, "threadgroup", 16, 256), Tier(ANY, "split", 16, 256, splits=1 << 20)),
    strided=(Tier(ANY, "strided", 16, 256),),
    split=Tier(ANY, "split", 16, 256, splits=64),
    few_rows=32,  # `table_for` scales it to the GPU.
    long_row=16384,
    narrow=Tier(127, "staged", 16, 128),
)

# Hopper's table is measured on an H100. A prefetch must fetch what the next threadgroup to start
# will read. Cooperative splits prefetch late, when they exchange their partials, so they must reach
# further ahead.
NEAR, _MIB = 3 << 19, 1 << 20
_LANES = Tier(512, "lanes", 16, 128, prefetch=NEAR)
_IN_REGISTERS = (
    _LANES,
    Tier(1024, "lanes", 32, 128, prefetch=NEAR),
    Tier(8192, "threadgroup", 32, 256, prefetch=NEAR),
    Tier(32768, "threadgroup", 32, 1024, prefetch=NEAR),
)
_CACHING = Tier(32768, "threadgroup", 16, 512, cached_tiles=3, register_tiles=1, resident=512)
_COOPERATIVE = _CACHING._replace(limit=ANY, schedule="cooperative", splits=32)
_BACKWARD = (
    Tier(16384, "threadgroup", 16, 1024, prefetch=NEAR),
    _CACHING,
    _COOPERATIVE._replace(prefetch=17 * _MIB),
)
_HALF_BACKWARD = (
    _CACHING._replace(limit=65536, cached_tiles=7, prefetch=NEAR),
    _COOPERATIVE._replace(cached_tiles=7, prefetch=18 * _MIB),
)


def _strided(values: int) -> Tiers:
    """A row is read once while it fits on a multiprocessor, in runs of at least 64 bytes."""
    short = Tier(64, "strided", values, 32, cached_tiles=4, resident=512)
    full = short._replace(threads=512, cached_tiles=6, register_tiles=2)
    return (
        Tier(16, "strided", values, 128, resident=512),
        short,
        short._replace(limit=256, threads=128),
        short._replace(limit=1024, threads=512),
        full._replace(limit=2048),
        full._replace(limit=4096, lanes=4),
        Tier(ANY, "strided", 32, 256, resident=512),
    )


HOPPER = Table(
    forward=(
        _LANES._replace(limit=32, values=8),
        *_IN_REGISTERS,
        Tier(ANY, "cooperative", 16, 256, splits=32, cached_tiles=3, prefetch=11 * _MIB),
    ),
    backward=(_LANES, *_BACKWARD),
    masked_backward=(_LANES._replace(resident=768), *_BACKWARD),
    reduce=(
        *_IN_REGISTERS[:2],
        Tier(16384, "threadgroup", 32, 128),
        Tier(ANY, "threadgroup", 32, 1024),
    ),
    map=(_LANES, Tier(32768, "threadgroup", 16, 128), Tier(ANY, "split", 16, 256, splits=16)),
    strided=_strided(16),
    split=Tier(ANY, "split", 16, 256, splits=256),
    few_rows=128,
    long_row=32768,
    narrow=Tier(127, "staged", 16, 256, prefetch=NEAR),
)
HOPPER_HALF = HOPPER._replace(
    strided=_strided(32),
    narrow=Tier(127, "staged", 64, 128, prefetch=NEAR),
    forward=(
        _LANES._replace(limit=64),
        _LANES._replace(limit=96, values=24),
        *_IN_REGISTERS,
        Tier(81920, "threadgroup", 32, 1024, cached_tiles=3, prefetch=NEAR),
        Tier(
            ANY, "cooperative", 32, 256, splits=32, cached_tiles=4, resident=768, prefetch=13 * _MIB
        ),
    ),
    backward=(
        _LANES,
        Tier(32768, "threadgroup", 32, 512, resident=512, prefetch=NEAR),
        *_HALF_BACKWARD,
    ),
    masked_backward=(
        HOPPER.masked_backward[0],
        Tier(12288, "threadgroup", 16, 512, prefetch=NEAR),
        *_HALF_BACKWARD,
    ),
)


def table_for(backend: str, itemsize: int = 4) -> Table:
    """The table for a backend and an element size."""
    if not has_large_threadgroup_memory(backend):
        return METAL._replace(few_rows=2 * gpu_cores())
    return HOPPER_HALF if itemsize == 2 else HOPPER


def default_tiers(table: Table, kind: str) -> Tiers:
    """The tiers of one of `TUNABLES`."""
    if kind in ("split", "narrow"):
        return (getattr(table, kind),)
    if kind == "strided reduce":  # It reads each row once, and so has no use for a cache.
        return table.strided[-1:]
    tiers: Tiers = getattr(table, kind.removesuffix(" of two").replace(" ", "_"))
    return for_two_arrays(tiers) if kind.endswith(" of two") else tiers


LENGTHS = tuple(1 << power for power in range(6, 19))  # the longest row of each bucket


def length_bucket(length: int) -> int:
    return min(max(1 << (length - 1).bit_length(), LENGTHS[0]), LENGTHS[-1])


def row_bucket(x: mx.array) -> str:
    """The bucket in which a row op is compared with MLX's."""
    return f"{length_bucket(x.shape[-1])} {size_bucket(x)}"


def _schedules(kind: str) -> tuple[Schedule, ...]:
    """The schedules that can run a kind of op."""
    if kind.startswith("strided"):
        return ("strided",)
    if kind in ("split", "narrow"):
        return ("split",) if kind == "split" else ("staged",)
    if kind.startswith("map"):
        return ("lanes", "threadgroup", "split")
    return ("lanes", "threadgroup", "split", "cooperative")


def _parse(kind: str, backend: str, dtype: mx.Dtype, bucket: str, choice: Any) -> Tier:
    tier, hopper = Tier(**choice), has_large_threadgroup_memory(backend)
    require(bucket in map(str, LENGTHS) or bucket == "any", "there is no such bucket")
    require_counts(tier.limit, tier.values, tier.threads, tier.splits, tier.resident, tier.lanes)
    require_counts(tier.cached_tiles, tier.register_tiles, tier.prefetch, least=0)
    require(tier.schedule in _schedules(kind), f"its schedule must be one of {_schedules(kind)}")
    require(tier.limit == ANY, "it must take rows of any length")
    require(hopper or not (tier.prefetch or tier.schedule == "cooperative"), "it needs an H100")
    sizes = (8, 16, 24, 32, 64) if tier.schedule == "lanes" else (8, 16, 32, 64)
    require(tier.values in sizes, f"the values in a tile must be one of {sizes}")
    powers_of_two = tier.threads.bit_count() == tier.lanes.bit_count() == 1
    require(
        powers_of_two and tier.lanes <= SIMD <= tier.threads <= max_threads(backend),
        f"its threads must be a power of two from {SIMD} to {max_threads(backend)}",
    )
    require(tier.resident <= 2048, "a multiprocessor holds at most 2048 threads")
    # One threadgroup or simdgroup merges a row's partials, but an op that reduces nothing has none.
    merged = ANY if kind.startswith("map") else tier.threads
    max_splits = {"split": merged, "cooperative": SIMD}.get(tier.schedule, 1)
    require(min(max_splits, 2) <= tier.splits <= max_splits, "its splits do not suit its schedule")
    keeps = tier.schedule in ("threadgroup", "cooperative", "strided")
    require(keeps or not (tier.cached_tiles or tier.register_tiles), "its schedule keeps no tiles")
    require(tier.register_tiles <= 1 + (tier.schedule == "strided"), "it has too many registers")
    stages_enough = tier.values >= 16 and tier.threads >= 64
    require(tier.schedule != "staged" or stages_enough, "it stages too few rows")
    tiles = 2 if tier.schedule == "staged" else tier.cached_tiles * (1 + ("backward" in kind))
    room = (225 if hopper else 31) << 10  # Merging the partials takes the rest.
    require(
        tiles * tier.values * tier.threads * dtype.size <= room,
        "it needs too much threadgroup memory",
    )
    return tier


# Each kind of row op has its own tiers. The last two take over from the others for some shapes.
TUNABLES = {
    kind: Tunable(kind, tuple(FILES[each] for each in _schedules(kind)), partial(_parse, kind))
    for kind in (
        *("forward", "backward", "masked backward", "reduce", "map", "reduce of two", "map of two"),
        *("strided", "strided backward", "strided reduce", "split", "narrow"),
    )
}
