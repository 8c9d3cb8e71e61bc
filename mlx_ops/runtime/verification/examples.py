"""Makes the arrays on which kernels are verified."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import mlx.core as mx
import numpy as np

# An axis of at most this many tokens is a decode step's, which has kernels of its own.
_FEW_TOKENS = 8
# The smallest example still has several tiles along each axis, of which the last is partial.
_MIN_TOKENS, _MIN_WIDTH = 200, 256
# A larger array repeats this many values, a prime. Inside a gradient MLX keeps all the arrays that
# a draw is made from, which would be ten times the result.
_MAX_DRAWN = 65537
# Where documents start. One has a single token, one is long, and the last starts near the end.
_DOCUMENT_STARTS, _LAST_DOCUMENT, _PADDING = (7, 8, 45), 19, (0, 1, 30)


class Maker:
    """Gives the sizes of one example, and random values. The global random state is not used.

    Args:
        growth: How many times as long as the smallest the example is. With None it has the tokens
            of the real call.
        widening: The same for its features and its batch.
    """

    def __init__(self, growth: int | None, widening: int | None) -> None:
        self._growth, self._widening, self._seeds = growth, widening, iter(range(1 << 30))

    def length(self, size: int, beyond: int = 0) -> int:
        """The tokens that stand for `size`. A kernel's window must be given as `beyond`."""
        if self._growth is None or size <= _FEW_TOKENS:
            return size
        return beyond + _MIN_TOKENS * self._growth + (size - beyond) % 8

    def width(self, size: int) -> int:
        """The features that stand for `size`. They are as well aligned."""
        if self._widening is None:
            return size
        return min(size, _MIN_WIDTH * self._widening + size % _MIN_WIDTH)

    def batch(self, size: int) -> int:
        """The items that stand for a batch of `size`, or for as many independent heads."""
        return size if self._widening is None else min(size, 2 * self._widening)

    def rows(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The leading axes that stand for these, of which the longest counts tokens."""
        longest = max(range(len(shape)), key=shape.__getitem__, default=0)
        return tuple((self.length if k == longest else self.batch)(n) for k, n in enumerate(shape))

    def uniform(self, shape: Sequence[int], low: float = 0.0, high: float = 1.0) -> mx.array:
        return self._filled(shape, partial(mx.random.uniform, low, high))

    def normal(self, shape: Sequence[int], dtype: mx.Dtype, std: float = 1.0) -> mx.array:
        """The values have few bits, so an oracle's products are exact on any GPU."""

        def draw(count: tuple[int], key: mx.array) -> mx.array:
            return mx.random.normal(count, scale=std, key=key).astype(mx.bfloat16).astype(dtype)

        return self._filled(shape, draw)

    def _filled(self, shape: Sequence[int], draw: Callable[..., mx.array]) -> mx.array:
        count = min(size := math.prod(shape), _MAX_DRAWN)
        values = draw((count,), key=mx.random.key(next(self._seeds)))
        if count < size:
            values = mx.tile(values, size // count + 1)[:size]
        return values.reshape(shape)

    def segments(self, batch: int, length: int, dtype: mx.Dtype = mx.int32) -> mx.array:
        """The ids of packed rows with some padding. Each row is the one before, shifted."""
        positions = np.arange(length) + 3 * np.arange(batch)[:, None]
        ids = np.searchsorted(_DOCUMENT_STARTS, positions, "right")
        ids += positions >= length - _LAST_DOCUMENT
        is_padding = np.isin(positions, _PADDING) & mx.issubdtype(dtype, mx.signedinteger)
        return mx.array(np.where(is_padding, -1, ids)).astype(dtype)


def makers(arrays: Sequence[mx.array]) -> Iterator[Maker]:
    """Makers of ever larger examples for a call, up to its own sizes."""
    longest = max(max(array.shape, default=1) for array in arrays)
    count = max(math.ceil(math.log2(longest / _MIN_TOKENS)), 1)
    factors = [*(2**power for power in range(count)), None]
    for longer, wider in sorted(product(range(count + 1), repeat=2), key=sum):
        yield Maker(factors[longer], factors[wider])
