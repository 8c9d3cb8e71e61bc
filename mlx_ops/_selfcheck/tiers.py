"""Shapes that reach every tier of a tuning table."""

from mlx_ops.kernels.launch import Shape
from mlx_ops.kernels.tuning import ANY, Tier, Tuning


def tier_shapes(table: Tuning, tiers: tuple[Tier, ...]) -> list[Shape]:
    """(rows, columns) on both sides of each limit, with enough rows not to be split."""
    lengths, shapes = set(), set()
    for tier in tiers:
        # The last tier has no limit, but changes where a row outgrows one threadgroup's tiles.
        limit = tier.values * tier.threads * tier.tiles if tier.limit == ANY else tier.limit
        if tier.rows == ANY:
            lengths |= {limit, limit + 1}
        else:
            shapes |= {(2, limit), (2, limit + 1)}
    lengths.add(max(lengths) * 9 // 8 + 10)
    shapes |= {(5 if columns <= table.long_row else table.few_rows, columns) for columns in lengths}
    return sorted(shapes)


def split_shape(table: Tuning) -> Shape:
    """Rows so few and long that each is split, into parts of more than one tile."""
    split = table.split
    return 2, split.values * split.threads * split.parts * 9 // 8 + 3
