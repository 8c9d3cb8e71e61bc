"""Helpers for ops that work through a large product a tile at a time."""

import mlx.core as mx

from mlx_ops.runtime.backends import fused_on_gpu


def blocks(size: int, most: int, multiple: int = 1) -> list[slice]:
    """Cut `range(size)` into the fewest even pieces of about `most`, at multiples of `multiple`."""
    count = -(-size // most)
    step = -(-size // (count * multiple)) * multiple
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


@fused_on_gpu
def _add(total: mx.array, part: mx.array) -> mx.array:
    return total + part.astype(total.dtype)


def accumulate(total: mx.array | None, part: mx.array, *, only: bool = False) -> mx.array:
    """Add `part` to a running total of at least float32. The `only` part needs no widening."""
    if total is None:
        return part if only else part.astype(mx.result_type(part.dtype, mx.float32))
    return _add(total, part)
