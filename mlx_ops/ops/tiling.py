"""Helpers that cut a large size into tiles, or round it."""

import mlx.core as mx

from mlx_ops.runtime.backends import fused_on_gpu


def blocks(size: int, most: int, multiple: int = 1) -> list[slice]:
    """Cut `range(size)` into the fewest even blocks of about `most`, at multiples of `multiple`."""
    count = -(-size // most)
    step = -(-size // (count * multiple)) * multiple
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def rounded_up(length: int, per_doubling: int = 8, min_step: int = 1) -> int:
    """One of `per_doubling` lengths from one power of two to the next, so few shapes occur."""
    step = max((1 << length.bit_length()) // (2 * per_doubling), min_step)
    return -(-length // step) * step


@fused_on_gpu
def _add(total: mx.array, part: mx.array) -> mx.array:
    return total + part.astype(total.dtype)


def accumulate(total: mx.array | None, part: mx.array, *, only: bool = False) -> mx.array:
    """Add `part` to a running total of at least float32. The `only` part needs no widening."""
    if total is None:
        return part if only else part.astype(mx.result_type(part.dtype, mx.float32))
    return _add(total, part)
