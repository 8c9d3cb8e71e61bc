"""Launch plans for row ops: from a table and a shape to threads and threadgroups."""

from typing import NamedTuple

from mlx_ops.kernels.tuning import ANY, Tier, Tuning

SIMD = 32


class Plan(NamedTuple):
    tier: Tier
    chunks: int  # packs that a thread holds
    threads: tuple[int, int]
    groups: int
    parts: int = 1  # threadgroups to a row
    looped: bool = False


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def choose_tier(table: Tuning, tiers: tuple[Tier, ...], rows: int, columns: int) -> Tier:
    """The first tier that takes rows this long, unless too few would leave the GPU idle."""
    tier = next(tier for tier in tiers if columns <= tier.limit)
    if tier.limit < ANY or tier.parts >= table.split.parts or columns <= table.long_row:
        return tier
    # A tier that spreads each row over several threadgroups needs fewer rows.
    return table.split if rows * min(tier.parts, 8) < table.few_rows else tier


def plan_rows(tier: Tier, rows: int, columns: int, width: int) -> Plan:
    """Plan a walk along the last axis, in packs of `width` elements."""
    chunks = max(tier.values // width, 1)
    wanted = max(_ceil_div(columns // width, chunks), 1)  # threads that would hold the whole row
    if tier.team == "LANES":
        lanes = min(_power_of_two(wanted), SIMD)
        height = tier.threads // lanes
        return Plan(tier, chunks, (lanes, height), _ceil_div(rows, height), looped=wanted > lanes)
    if tier.team == "SPLIT":
        parts = min(_ceil_div(columns, tier.threads * chunks * width), tier.parts)
        looped = tier.parts <= tier.threads  # else there is a part for every tile
        return Plan(tier, chunks, (tier.threads, 1), rows * parts, parts, looped)
    parts = min(_ceil_div(wanted, tier.threads * tier.tiles), tier.parts)
    tiles = _ceil_div(wanted, tier.threads * parts)
    threads = _ceil_div(wanted, tiles * parts * SIMD) * SIMD
    return Plan(tier, chunks, (threads, 1), rows * parts, parts, tiles > 1)


def plan_columns(table: Tuning, outer: int, length: int, inner: int, width: int) -> Plan:
    """Plan a walk along the middle axis of `(outer, length, inner)`."""
    tier = table.columns
    chunks, packs = max(tier.values // width, 1), inner // width
    room = tier.threads // min(table.column_lanes, _power_of_two(packs))
    height = min(_power_of_two(_ceil_div(length, chunks)), room)
    lanes = min(tier.threads // height, _power_of_two(packs))
    return Plan(tier, chunks, (lanes, height), outer * _ceil_div(packs, lanes))


def suits_columns(table: Tuning, outer: int, length: int, inner: int, width: int) -> bool:
    """Whether a middle axis is better walked in place than transposed to the end."""
    if inner % width:
        return False
    plan = plan_columns(table, outer, length, inner, width)
    fills_a_simdgroup = plan.threads[0] * plan.threads[1] >= SIMD
    return fills_a_simdgroup and (plan.groups >= table.few_rows // 4 or length <= table.long_row)
