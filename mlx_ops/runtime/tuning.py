"""How work is divided among threads: one table for each kind of GPU."""

from typing import Literal, NamedTuple

import mlx.core as mx

from mlx_ops.runtime.cache import cached

ANY = 1 << 62

# Who takes a row: some lanes of a simdgroup, a threadgroup, several threadgroups in two launches,
# or several in one. Strided rows lie along another axis than the last. See `kernels/rows/`.
Schedule = Literal["lanes", "threadgroup", "split", "cooperative", "strided"]


class Tier(NamedTuple):
    """The launch config for rows of up to `limit` elements.

    Attributes:
        limit: The longest row that it takes.
        schedule: Who takes a row.
        values: The elements in one thread's tile.
        threads: The most threads in a threadgroup.
        splits: The most threadgroups for one row.
        cached_tiles: The tiles that a thread keeps in threadgroup memory.
        register_tiles: Those that it keeps in registers: at most 1, unless rows are strided.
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
        """How many a thread can take without reading any twice."""
        return max(self.cached_tiles + self.register_tiles, 1)


Tiers = tuple[Tier, ...]


class Tuning(NamedTuple):
    """The tiers of each kind of row op, and the shape of a map's launch.

    Attributes:
        forward: For ops that reduce a row and then write it.
        backward: For those that also read a second array.
        masked_backward: The same through a cap or mask, which holds a derivative for each element.
        reduce: For ops that write no row.
        map: For ops that reduce nothing.
        strided: For rows along another axis than the last.
        split: Takes over when there are under `few_rows` rows of over `long_row` elements.
        map_threads: The threads in a threadgroup of an elementwise map.
        map_packs: The 16-byte loads for each of them, over all inputs.
        map_prefetch: The bytes by which its prefetch runs ahead of the reads, over all inputs.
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
    map_threads: int
    map_packs: int
    map_prefetch: int = 0

    @property
    def strided_backward(self) -> Tiers:
        """`strided`, for an op that keeps two arrays in the same room."""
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
METAL = Tuning(
    forward=_PORTABLE,
    backward=_PORTABLE,
    masked_backward=tuple(tier._replace(resident=768) for tier in _PORTABLE),
    reduce=_PORTABLE,
    map=(*_SHORT, Tier(4096, "threadgroup", 16, 256), Tier(ANY, "split", 16, 256, splits=1 << 20)),
    strided=(Tier(ANY, "strided", 16, 256),),
    split=Tier(ANY, "split", 16, 256, splits=64),
    few_rows=32,
    long_row=16384,
    map_threads=256,
    map_packs=4,
)

# Hopper's is measured on an H100, and `python -m mlx_ops tune` repeats the sweep. A prefetch must
# land just ahead of the newest threadgroup. Cooperative splits prefetch when they exchange their
# partials, by which time that one is far on.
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


HOPPER = Tuning(
    forward=(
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
    map_threads=256,
    map_packs=4,
    map_prefetch=_MIB,
)
HOPPER_HALF = HOPPER._replace(
    strided=_strided(32),
    forward=(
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


def is_hopper(backend: str) -> bool:
    """Whether the GPU has the 227 KiB of threadgroup memory that Hopper's tables need."""
    return backend == "cuda" and cached(compute_capability) in (9, 10)


def tuning_for(backend: str, itemsize: int = 4) -> Tuning:
    """The table for a backend and an element size."""
    if not is_hopper(backend):
        return METAL
    return HOPPER_HALF if itemsize == 2 else HOPPER


def compute_capability() -> int:
    return int(mx.device_info(mx.gpu)["compute_capability_major"])
