"""Rounds lengths, so that varying batches have few shapes."""

from mlx_ops.runtime.launch import ceil_div


def rounded_up(length: int, per_doubling: int = 8, min_step: int = 1) -> int:
    """One of `per_doubling` lengths between a power of two and the next."""
    step = max((1 << length.bit_length()) // (2 * per_doubling), min_step)
    return ceil_div(length, step) * step
