"""Stochastic rounding in plain MLX, bit for bit as in `kernels/optimizers/rounding.h`.

The random bits depend only on the step, the array's number and the element's index. So every rank
rounds alike, a resumed run goes on as it would have, and MLX's random state is not used.
"""

import mlx.core as mx

_SMALLEST_NORMAL_HALF = 2.0**-14


def _scrambled(x: mx.array) -> mx.array:
    x = (x ^ x >> 16) * mx.array(0x7FEB352D, mx.uint32)
    x = (x ^ x >> 15) * mx.array(0x846CA68B, mx.uint32)
    return x ^ x >> 16


def random_bits(like: mx.array, step: mx.array, number: int) -> mx.array:
    """32 bits for each element of an array."""
    # As a scalar, the number would be built into mx.compile's code, anew for each array.
    seed = _scrambled(_scrambled(step.astype(mx.uint32)) + mx.array([number], mx.uint32))
    return _scrambled(seed + mx.arange(like.size, dtype=mx.uint32)).reshape(like.shape)


def _without_low_bits(x: mx.array, count: int, random: mx.array) -> mx.array:
    bits = (x.view(mx.uint32) + (random & (1 << count) - 1)) >> count << count
    return mx.where(x == x, bits.view(mx.float32), x)


def rounded(x: mx.array, dtype: mx.Dtype, random: mx.array) -> mx.array:
    """Float32 values in another type, each right on average. It uses the low 16 random bits."""
    if dtype == mx.bfloat16:
        x = _without_low_bits(x[None], 16, random)[0]
    elif dtype == mx.float16:
        # The subnormal halves are as far apart as the smallest normal ones.
        shift = mx.where(x < 0, -1.0, 1.0) * _SMALLEST_NORMAL_HALF
        shift = mx.where(mx.abs(x) < _SMALLEST_NORMAL_HALF, shift, 0)
        x = _without_low_bits((x + shift)[None], 13, random)[0] - shift
    return x.astype(dtype)
