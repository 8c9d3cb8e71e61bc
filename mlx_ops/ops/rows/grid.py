"""From a table of tiers and a shape to the threads and threadgroups of a row op.

This runs on every call with a new row length, so it keeps to plain arithmetic.
"""

from collections import Counter
from functools import cache, lru_cache
from typing import NamedTuple

from mlx_ops.ops.rows.launch_configs import ANY, Table, Tier, Tiers
from mlx_ops.runtime.launch import SIMD


class Staging(NamedTuple):
    """How the threads of a threadgroup divide its staged rows.

    Attributes:
        lanes: The lanes that share a row.
        values: The most elements of a row that each of them takes.
        min_values: How many of those surely exist, and so need no test.
        adjacent: Whether the rows that they take in turn are adjacent. If not, the rows that
            neighbouring lanes take at once are.
    """

    lanes: int
    values: int
    min_values: int
    adjacent: bool


class LaunchConfig(NamedTuple):
    """Threadgroups of `width` x `height` threads: `groups` of them, times `splits`."""

    tier: Tier
    width: int
    height: int
    groups: int
    splits: int = 1
    looped: bool = False  # whether a thread may have more than one tile
    staging: Staging | None = None


# A lane's share of a staged row is rounded up to one of these, to limit recompiles.
_LANE_VALUES = (1, 2, 3, 4, 6, 8, 9, 10, 12, 14, 16)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def choose_tier(table: Table, tiers: Tiers, rows: int, columns: int) -> Tier:
    """The first tier that takes rows this long, unless too few would leave the GPU idle."""
    for tier in tiers:
        if columns <= tier.limit:
            break
    if tier.limit < ANY or tier.splits >= table.split.splits or columns <= table.long_row:
        return tier
    # A tier that spreads each row over several threadgroups needs fewer rows.
    return table.split if rows * min(tier.splits, 8) < table.few_rows else tier


def for_rows(tier: Tier, rows: int, columns: int, pack: int) -> LaunchConfig:
    """The launch for rows along the last axis, read in packs of `pack` elements."""
    return _for_tiles(tier, rows, -(-(columns - columns % pack) // tier.values) or 1)


@lru_cache(1024)
def _for_tiles(tier: Tier, rows: int, wanted: int) -> LaunchConfig:
    """The launch for rows of `wanted` tiles. A growing row keeps one for many calls."""
    if tier.schedule == "lanes":
        lanes = min(_power_of_two(wanted), SIMD)
        height = tier.threads // lanes
        return LaunchConfig(tier, lanes, height, -(-rows // height), 1, wanted > lanes)
    if tier.schedule == "split":
        splits = -(-wanted // tier.threads)
        looped = tier.splits <= tier.threads or splits > tier.splits
        return LaunchConfig(tier, tier.threads, 1, rows, min(splits, tier.splits), looped)
    splits = 1 if tier.splits == 1 else min(-(-wanted // (tier.threads * tier.tiles)), tier.splits)
    tiles = -(-wanted // (tier.threads * splits))
    return LaunchConfig(
        tier, -(-wanted // (tiles * splits * SIMD)) * SIMD, 1, rows, splits, tiles > 1
    )


def supports_staging(table: Table, columns: int) -> bool:
    """Whether many rows of this length should pass through threadgroup memory.

    Rows of a few whole tiles are read well in place, and staged they would share the same banks.
    """
    return columns <= table.narrow.limit and columns % 32 != 0


def _bank_conflicts(lanes: int, row_step: int, pack: int) -> int:
    """The most words that a simdgroup reads from one of the 32 banks of threadgroup memory."""
    words = {(k // lanes * row_step + k % lanes) * 4 // pack for k in range(SIMD)}
    return max(Counter(word % 32 for word in words).values())


@cache
def _staging(tile: int, columns: int, pack: int) -> Staging:
    # With one lane for each row of 8 or 16, all the lanes would read the same few banks.
    lanes = columns // 4 if columns in (8, 16) else _power_of_two(-(-columns // _LANE_VALUES[-1]))
    values = next(n for n in _LANE_VALUES if n * lanes >= columns)
    least = max(n for n in (0, *_LANE_VALUES) if n * lanes <= columns)
    usual, other = (_bank_conflicts(lanes, n * columns, pack) for n in (1, tile // values))
    return Staging(lanes, values, least, adjacent=usual > max(other, 2))  # Two cost little.


def for_staged_rows(tier: Tier, rows: int, columns: int, pack: int) -> LaunchConfig:
    """The launch for narrow rows, arranged so that a simdgroup reads many banks at once."""
    staging = _staging(tier.values, columns, pack)
    height = tier.threads // staging.lanes
    groups = -(-rows // (height * (tier.values // staging.values)))
    return LaunchConfig(tier, staging.lanes, height, groups, staging=staging)


def for_strided_rows(tiers: Tiers, outer: int, length: int, inner: int, pack: int) -> LaunchConfig:
    """The launch for rows along the middle axis of `(outer, length, inner)`."""
    tier = next(tier for tier in tiers if length <= tier.limit)
    packs = inner // pack
    max_lines = tier.threads // min(tier.lanes, _power_of_two(packs))
    height = min(_power_of_two(-(-length * pack // (tier.values * tier.tiles))), max_lines)
    # A threadgroup is at least one simdgroup. Short rows fill it by taking more packs side by side,
    # and if there are too few of those, some of its threads stay idle.
    width = min(max(tier.lanes, SIMD // height), _power_of_two(packs))
    return LaunchConfig(tier, width, max(height, SIMD // width), outer * -(-packs // width))


def supports_strided_rows(table: Table, outer: int, length: int, inner: int, pack: int) -> bool:
    """Whether a middle axis is better read in place than transposed to the end."""
    if inner % pack or max(length, inner) >= 1 << 31:
        return False
    config = for_strided_rows(table.strided, outer, length, inner, pack)
    fills_the_gpu = config.groups >= table.few_rows // 4 or length <= table.long_row
    return length * inner >= 2 * SIMD * pack and fills_the_gpu
