"""The launch configs that are worth timing on a device."""

import itertools
from collections.abc import Iterator

from mlx_ops.runtime import attention_tuning, tuning
from mlx_ops.runtime.attention_tuning import Kernel, Tiling
from mlx_ops.runtime.matrix import SIMDGROUP_MATRIX, WGMMA, MatrixUnits
from mlx_ops.runtime.tuning import ANY, Tier

_LONGEST_FOR_LANES = 2048
_SHORTEST_FOR_THREADGROUPS = 512
_SHORTEST_FOR_CACHES = 16384


def _plain_tiers(backend: str, kind: str) -> Iterator[Tier]:
    """Those that any GPU can run. Metal promises only 256 threads in a threadgroup."""
    if kind == "strided":
        for values, lanes in itertools.product((16, 32), (4, 8, 16)):
            yield Tier(ANY, "strided", values, 256, resident=512, lanes=lanes)
        return
    for values in (8, 16, 32):
        yield Tier(ANY, "lanes", values, 128 if backend == "cuda" else 256, resident=768)
    for values, threads in itertools.product((8, 16, 32), (128, 256)):
        yield Tier(ANY, "threadgroup", values, threads, resident=768)
    if backend == "cuda":
        yield from (Tier(ANY, "threadgroup", 16, threads) for threads in (512, 1024))
    if kind == "map":
        yield Tier(ANY, "split", 16, 256, splits=16)


def _hopper_tiers(kind: str, itemsize: int) -> Iterator[Tier]:
    """Those that use its prefetches and its large threadgroup memory."""
    table = tuning.HOPPER_HALF if itemsize == 2 else tuning.HOPPER
    for tier in getattr(table, kind.replace(" ", "_")):
        yield tier._replace(limit=ANY)
    if kind in ("forward", "backward"):
        for values, threads in ((16, 256), (32, 512)):
            yield Tier(ANY, "threadgroup", values, threads, resident=512, prefetch=tuning.NEAR)


def _suits(tier: Tier, length: int) -> bool:
    if tier.schedule == "strided":
        return True
    if tier.schedule == "lanes":
        return length <= _LONGEST_FOR_LANES
    whole = tier.schedule == "threadgroup" and not tier.cached_tiles
    return length >= (_SHORTEST_FOR_THREADGROUPS if whole else _SHORTEST_FOR_CACHES)


def row_tiers(backend: str, kind: str, itemsize: int, length: int) -> list[Tier]:
    """For rows of one kind and length. On Hopper, few plain ones can compete with its own."""
    tiers = list(_plain_tiers(backend, kind))
    if tuning.is_hopper(backend):
        tiers = [*_hopper_tiers(kind, itemsize), *tiers[1::4]]
    return [tier for tier in dict.fromkeys(tiers) if _suits(tier, length)]


def map_launches() -> list[tuple[int, int]]:
    """The threads in a threadgroup, and the loads for each."""
    return list(itertools.product((128, 256), (1, 2, 4, 8)))


def tilings(units: MatrixUnits, kernel: Kernel, width: int) -> list[Tiling]:
    """For a kernel of attention in a half type."""
    if units == SIMDGROUP_MATRIX:
        found = [Tiling(groups, block, 1) for groups in (2, 4, 8) for block in (8, 16, 32, 64)]
        found = [tiling for tiling in found if 1024 <= tiling.block * width <= 8192]
    elif units == WGMMA:
        found = [Tiling(groups, 64, resident=n) for groups in (4, 8) for n in (1, 2)] + [
            Tiling(8, 48)
        ]
    else:
        found = [Tiling(groups, block) for groups in (4, 8) for block in (16, 32, 64)]
    return [
        tiling
        for tiling in found
        if tiling.resident * attention_tuning.memory_words(units, kernel, tiling, (width, width), 2)
        <= units.memory_words
    ]
