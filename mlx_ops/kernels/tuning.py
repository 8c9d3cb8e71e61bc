"""How work is shared among threads: one table for each backend."""

from functools import cache
from typing import NamedTuple

import mlx.core as mx

ANY = 1 << 62


class Tier(NamedTuple):
    """How rows of up to `limit` elements are walked. `msl/rows.h` describes the teams."""

    limit: int
    team: str
    values: int  # that a thread holds at once
    threads: int  # in a threadgroup, at most
    parts: int = 1  # threadgroups to a row, at most
    stashed: int = 0  # tiles of `values` that a thread keeps in threadgroup memory
    held: bool = False  # whether it keeps one more in registers
    resident: int = 1024  # CUDA: threads that must fit a multiprocessor, which caps their registers
    ahead: int = 0  # bytes by which a prefetch runs ahead of the reads

    @property
    def tiles(self) -> int:
        """How many a thread can take without reading any twice."""
        return max(self.stashed + self.held, 1)


class Tuning(NamedTuple):
    forward: tuple[Tier, ...]  # ops that reduce a row and then write it
    backward: tuple[Tier, ...]  # the same, reading a second array
    sloped: tuple[Tier, ...]  # backward through a cap or mask, holding a slope for each element
    reduce: tuple[Tier, ...]  # ops that write no row
    write: tuple[Tier, ...]  # ops that reduce nothing
    split: Tier  # takes over from the above when rows are few and long
    few_rows: int
    long_row: int
    columns: Tier  # for an axis that is not the last
    column_lanes: int  # threads side by side there, when the axis is long
    map_threads: int
    map_chunks: int  # 16-byte loads for each thread, shared among the inputs


# Unmeasured, so it stays within what every Apple GPU allows: 256 threads and 16 values each.
_SHORT = (Tier(128, "LANES", 8, 256), Tier(512, "LANES", 16, 256))
_PORTABLE = (*_SHORT, Tier(ANY, "GROUP", 16, 256))
METAL = Tuning(
    forward=_PORTABLE,
    backward=_PORTABLE,
    sloped=tuple(tier._replace(resident=768) for tier in _PORTABLE),
    reduce=_PORTABLE,
    write=(*_SHORT, Tier(4096, "GROUP", 16, 256), Tier(ANY, "SPLIT", 16, 256, 1 << 30)),
    split=Tier(ANY, "SPLIT", 16, 256, 64),
    few_rows=32,
    long_row=16384,
    columns=Tier(ANY, "COLUMNS", 16, 256),
    column_lanes=8,
    map_threads=256,
    map_chunks=2,
)

# Measured on an H100; `python -m bench.tune` repeats the sweep. A prefetch must land just ahead
# of the newest threadgroup. Peers prefetch when they meet, by which time that one is far on.
_NEAR, _MIB = 3 << 19, 1 << 20
_LANES = Tier(512, "LANES", 16, 128, ahead=_NEAR)
_IN_REGISTERS = (
    _LANES,
    Tier(1024, "LANES", 32, 128, ahead=_NEAR),
    Tier(8192, "GROUP", 32, 256, ahead=_NEAR),
    Tier(32768, "GROUP", 32, 1024, ahead=_NEAR),
)
_BACKWARD = (
    Tier(16384, "GROUP", 16, 1024, ahead=_NEAR),
    Tier(32768, "GROUP", 16, 512, stashed=3, held=True, resident=512),
    Tier(ANY, "PEERS", 16, 512, 32, stashed=3, held=True, resident=512, ahead=17 * _MIB),
)
_HALF_BACKWARD = (
    Tier(65536, "GROUP", 16, 512, stashed=7, held=True, resident=512, ahead=_NEAR),
    Tier(ANY, "PEERS", 16, 512, 32, stashed=7, held=True, resident=512, ahead=18 * _MIB),
)
HOPPER = Tuning(
    forward=(*_IN_REGISTERS, Tier(ANY, "PEERS", 16, 256, 32, stashed=3, ahead=11 * _MIB)),
    backward=(_LANES, *_BACKWARD),
    sloped=(_LANES._replace(resident=768), *_BACKWARD),
    reduce=(*_IN_REGISTERS[:2], Tier(16384, "GROUP", 32, 128), Tier(ANY, "GROUP", 32, 1024)),
    write=(_LANES, Tier(32768, "GROUP", 16, 128), Tier(ANY, "SPLIT", 16, 256, 16)),
    split=Tier(ANY, "SPLIT", 16, 256, 256),
    few_rows=128,
    long_row=32768,
    columns=Tier(ANY, "COLUMNS", 32, 256, resident=512),
    column_lanes=8,
    map_threads=256,
    map_chunks=4,
)
HOPPER_HALF = HOPPER._replace(
    forward=(
        *_IN_REGISTERS,
        Tier(81920, "GROUP", 32, 1024, stashed=3, ahead=_NEAR),
        Tier(ANY, "PEERS", 32, 256, 32, stashed=4, resident=768, ahead=13 * _MIB),
    ),
    backward=(_LANES, Tier(32768, "GROUP", 32, 512, resident=512, ahead=_NEAR), *_HALF_BACKWARD),
    sloped=(HOPPER.sloped[0], Tier(12288, "GROUP", 16, 512, ahead=_NEAR), *_HALF_BACKWARD),
)


@cache
def tuning_for(backend: str, itemsize: int = 4) -> Tuning:
    """The table for a backend and an element size.

    Hopper's needs 227 KiB of threadgroup memory, which compute capabilities 9 and 10 have.
    """
    if backend != "cuda" or mx.device_info(mx.gpu)["compute_capability_major"] not in (9, 10):
        return METAL
    return HOPPER_HALF if itemsize == 2 else HOPPER
