"""Rounds lengths, so that varying batches have few shapes."""

from mlx_ops.runtime.launch import pieces


def rounded_up(length: int, per_doubling: int = 8, least_step: int = 1) -> int:
    """One of `per_doubling` lengths between a power of two and the next."""
    step = max((1 << length.bit_length()) // (2 * per_doubling), least_step)
    return pieces(length, step) * step
