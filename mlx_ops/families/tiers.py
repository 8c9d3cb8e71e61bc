"""Shapes that reach every tier of a table of tiers."""

from mlx_ops.ops.rows.launch_configs import ANY, Table, Tier
from mlx_ops.runtime.launch import Shape


def tier_shapes(table: Table, tiers: tuple[Tier, ...]) -> list[Shape]:
    """(rows, columns) on both sides of each limit, with enough rows not to be split."""
    lengths = set()
    for tier in tiers:
        # The last tier has no limit, but changes where a row outgrows one threadgroup's tiles.
        limit = tier.values * tier.threads * tier.tiles if tier.limit == ANY else tier.limit
        lengths |= {limit, limit + 1}
    lengths.add(max(lengths) * 9 // 8 + 10)
    return [
        (5 if columns <= table.long_row else table.few_rows, columns) for columns in sorted(lengths)
    ]


def split_shape(table: Table) -> Shape:
    """Rows so few and long that each is split, into parts of more than one tile."""
    split = table.split
    return 2, split.values * split.threads * split.splits * 9 // 8 + 3


def strided_shapes(table: Table) -> list[Shape]:
    """(length, inner) on both sides of each limit, for rows along the first axis."""
    limits = sorted({tier.limit for tier in table.strided + table.strided_backward} - {ANY}) or [
        600
    ]
    return [(length, 136) for limit in limits for length in (limit, limit + 1)]
