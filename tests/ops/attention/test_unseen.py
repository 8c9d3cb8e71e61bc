"""Keys that no query sees, and queries that see no key, have no effect even if they hold NaN."""

import math

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.families.attention.oracle import Attention
from mlx_ops.families.oracle import numpy_options
from mlx_ops.measure.accuracy import exact
from tests.helpers import normal, pull
from tests.ops.attention.checking import assert_sum_close, documents, qkv
from tests.ops.attention.test_quantized import dequantized

LENGTH = 150
PADDING = (mx.arange(LENGTH) < 3) | (mx.arange(LENGTH) // 10 == 7)
SHOWN = ~PADDING & ~PADDING[:, None]

# The queries, the options, and the keys that no query sees.
CASES = {
    "padding": (LENGTH, {"segments": mx.where(PADDING, -1, 0), "mask": "causal"}, PADDING),
    "a bool mask": (LENGTH, {"mask": SHOWN}, PADDING),
    "an added mask": (LENGTH, {"mask": mx.where(SHOWN, 0, -math.inf).astype(mx.float16)}, PADDING),
    "a mask of keys, decoding": (1, {"mask": ~PADDING}, PADDING),
    "a block mask": (LENGTH, {"mask": SHOWN}, PADDING),
    "a pair of ids": (LENGTH, {"segments": (PADDING * 2, PADDING * 3)}, PADDING),
    "an earlier document": (9, {"segments": documents(100, 50)}, mx.arange(LENGTH) < 100),
    "before the window": (9, {"window_size": 20, "mask": "causal"}, mx.arange(LENGTH) < 122),
}


def poisoned(array, where):
    return mx.where(where[:, None], math.nan, array).astype(array.dtype)


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(handed_over, case):
    queries, options, unseen = CASES[case]
    q, k, v = clean = qkv(queries, LENGTH, 2, 1, 64, mx.float16, 1)
    arrays = [
        poisoned(q, unseen) if queries == LENGTH else q,
        poisoned(k, unseen),
        poisoned(v, unseen),
    ]
    cotangent = normal(q.shape, q.dtype, 1.0, 7)

    def ours(*arrays):
        own = {}
        if case == "a block mask":
            shape = 1, 1, LENGTH, LENGTH
            own["mask"] = mlx_ops.block_mask(lambda b, h, i, j, x: x[i, j], shape, SHOWN)
        return mlx_ops.attention(*arrays, scale=0.125, **options | own)

    true = Attention(*map(exact, clean), scale=0.125, **numpy_options(options))
    assert_sum_close(ours(*arrays), true.output, q.dtype)
    wanted = [true.output, *true.gradients(exact(cotangent)).values()]
    for got, want in zip(pull(ours, arrays, cotangent), wanted, strict=False):
        assert_sum_close(got, want, q.dtype)


@pytest.mark.parametrize("case", ["a mask of keys, decoding", "before the window"])
def test_a_quantized_cache(backend, case):
    queries, options, unseen = CASES[case]
    q, k, _ = qkv(queries, LENGTH, 2, 1, 64, mx.float16, 1)
    codes, scales, biases = clean = mx.quantize(k, 32, 4)
    cache = codes, poisoned(scales, unseen), biases
    got = mlx_ops.quantized_attention(q, cache, cache, scale=0.1, bits=4, group_size=32, **options)
    keys = dequantized(clean, 4, 32)
    true = Attention(exact(q), keys, keys, scale=0.1, **numpy_options(options))
    assert_sum_close(got, true.output, q.dtype)
