"""Shapes that reach every tier of a tuning table."""

from mlx_ops.kernels.launch import Shape
from mlx_ops.kernels.tuning import ANY, Tier, Tuning


def tier_shapes(table: Tuning, tiers: tuple[Tier, ...]) -> list[Shape]:
    """(rows, columns) on both sides of each limit, with enough rows not to be split."""
    lengths = set()
    for tier in tiers:
        limit = tier.limit
        if limit == ANY:  # the longest row that is read once, if there is such a limit
            limit = tier.values * tier.threads * min(tier.parts, 8)
        lengths |= {limit, limit + 1}
    lengths.add(max(lengths) * 5 // 4 + 10)
    shapes: list[Shape] = []
    for columns in sorted(lengths):
        parts = min(next(tier for tier in tiers if columns <= tier.limit).parts, 8)
        shapes.append(
            (-(-table.few_rows // parts) if columns > table.long_row * parts else 5, columns)
        )
    return shapes


def split_shape(table: Tuning) -> Shape:
    """Rows so few and long that each is split, into parts of more than one tile."""
    split = table.split
    return 2, split.values * split.threads * split.parts * 9 // 8 + 3
