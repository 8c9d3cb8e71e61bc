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
    resident: int = 1024  # CUDA: threads that must fit a multiprocessor, which caps their registers


class Tuning(NamedTuple):
    forward: tuple[Tier, ...]  # ops that reduce a row and then write it
    backward: tuple[Tier, ...]  # the same, reading a second array
    reduce: tuple[Tier, ...]  # ops that write no row
    write: tuple[Tier, ...]  # ops that reduce nothing
    split: Tier  # takes over from the above when rows are few and long
    few_rows: int
    long_row: int
    columns: Tier  # for an axis that is not the last
    column_lanes: int  # threads side by side there, when the axis is long
    map_threads: int
    map_chunks: int  # 16-byte loads from each input, for each thread


# Unmeasured, so it stays within what every Apple GPU allows: 256 threads and 16 values each.
_SHORT = (Tier(128, "LANES", 8, 256), Tier(512, "LANES", 16, 256))
_PORTABLE = (*_SHORT, Tier(ANY, "GROUP", 16, 256))
METAL = Tuning(
    forward=_PORTABLE,
    backward=_PORTABLE,
    reduce=_PORTABLE,
    write=(*_SHORT, Tier(4096, "GROUP", 16, 256), Tier(ANY, "SPLIT", 16, 256, 1 << 30)),
    split=Tier(ANY, "SPLIT", 16, 256, 64),
    few_rows=32,
    long_row=16384,
    columns=Tier(ANY, "COLUMNS", 16, 256),
    column_lanes=8,
    map_threads=256,
    map_chunks=1,
)

# Measured on an H100 with `python -m bench.tune`.
HOPPER = Tuning(
    forward=(
        Tier(256, "LANES", 16, 256),
        Tier(1024, "LANES", 32, 128),
        Tier(16384, "GROUP", 32, 512),
        Tier(32768, "CLUSTER", 32, 512, 2),
        Tier(65536, "CLUSTER", 32, 512, 4),
        Tier(ANY, "CLUSTER", 32, 512, 8),
    ),
    backward=(
        Tier(512, "LANES", 16, 256),
        Tier(8192, "GROUP", 16, 512),
        Tier(16384, "CLUSTER", 16, 512, 2),
        Tier(32768, "CLUSTER", 16, 512, 4),
        Tier(ANY, "CLUSTER", 16, 512, 8),
    ),
    reduce=(Tier(256, "LANES", 16, 256), Tier(1024, "LANES", 32, 128), Tier(ANY, "GROUP", 32, 256)),
    write=(
        Tier(512, "LANES", 16, 256),
        Tier(4096, "GROUP", 16, 256),
        Tier(ANY, "SPLIT", 16, 256, 1 << 30),
    ),
    split=Tier(ANY, "SPLIT", 16, 256, 256),
    few_rows=128,
    long_row=32768,
    columns=Tier(ANY, "COLUMNS", 32, 512, resident=512),
    column_lanes=8,
    map_threads=256,
    map_chunks=2,
)


@cache
def tuning_for(backend: str) -> Tuning:
    """The table of a backend. NVIDIA cards without clusters take the portable one."""
    if backend != "cuda":
        return METAL
    generation = int(str(mx.device_info(mx.gpu)["architecture"]).removeprefix("sm_"))
    return HOPPER if generation >= 90 else METAL
