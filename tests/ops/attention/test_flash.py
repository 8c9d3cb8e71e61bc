"""What the attention kernels promise besides their values: what they skip, keep and compile."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families.attention.oracle import Attention
from mlx_ops.families.stock import with_backward
from mlx_ops.measure.accuracy import exact
from mlx_ops.measure.timing import peak_bytes, release
from mlx_ops.ops.attention import reference
from mlx_ops.runtime import matrix
from tests.helpers import FLOATS, HALVES, normal, pull
from tests.ops.attention.checking import check, documents, qkv

LENGTH = 400


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("options", "poisoned", "spared"),
    [
        ({"mask": "causal"}, LENGTH - 1, slice(128)),
        ({"window_size": 20}, LENGTH - 1, slice(128)),
        ({"window_size": 20}, 0, slice(256, None)),
        ({"segments": documents(130, 140, 130, ids=[0, 1, 0]).astype(mx.int32)}, 200, slice(128)),
    ],
    ids=["causal", "after the window", "before the window", "segments"],
)
def test_hidden_blocks_are_skipped(backend, own_kernels, options, poisoned, spared):
    """A block that was only masked would add 0 x NaN."""
    q, k, v = qkv(LENGTH, LENGTH, 1, 1, dtype=mx.float16, batch=1)
    poison = mx.where(mx.arange(LENGTH)[:, None] == poisoned, math.nan, v)

    def ours(*arrays):
        return mlx_ops.attention(*arrays, scale=0.25, **options)

    for result in pull(ours, [q, k, poison], q)[:2]:
        assert mx.isnan(result).any()
        assert mx.isfinite(result[:, :, spared]).all()
    # Keys skip queries in turn. Under the causal rule, it is the late keys that skip early queries.
    poisoned, spared = (0, slice(256, None)) if "mask" in options else (poisoned, spared)
    poison = mx.where(mx.arange(LENGTH)[:, None] == poisoned, math.nan, q)
    for result in pull(ours, [q, k, v], poison)[2:]:
        assert mx.isnan(result).any()
        assert mx.isfinite(result[:, :, spared]).all()


@pytest.mark.kernels
def test_new_lengths_scales_caps_and_windows_compile_nothing(backend, programs):
    def call(length, **options):
        arrays = qkv(length, length + 7, dtype=mx.float16)
        pull(lambda *a: mlx_ops.attention(*a, **options), arrays, arrays[0])
        return set(programs)

    first = call(40, scale=0.5, softcap=5.0)
    assert len(first) == 4
    assert call(75, scale=0.1, softcap=500.0, window_size=9, mask="causal") == first


@pytest.mark.gpu
def test_gradients_are_the_same_every_time(backend):
    arrays = qkv(3000, 3000, 8, 2, 64, mx.bfloat16)
    step = with_backward(lambda *a: mlx_ops.attention(*a, scale=0.1, softcap=30.0), 3)
    first, *others = (step(arrays[0], *arrays) for _ in range(4))
    for other in others:
        assert all(mx.array_equal(a, b) for a, b in zip(first, other, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("size", [80, 256])
def test_the_products_of_other_nvidia_gpus(backend, monkeypatch, dtype, size):
    if mlx_ops.backend() != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    monkeypatch.setattr(matrix, "units_for", lambda *_: matrix.MMA)
    check(qkv(150, 153, 2, 1, size, dtype, 1), mask="causal", return_logsumexp=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_errors_are_at_most_twice_those_of_mlx(backend, own_kernels, dtype):
    arrays = qkv(512, 512, 4, 2, 128, dtype, 1)
    g, options = normal(arrays[0].shape, dtype, 1.0, 7), {"scale": 0.2, "mask": "causal"}
    true = Attention(*map(exact, arrays), **options)
    wanted = [true.output, *true.gradients(exact(g)).values()]
    ours, stock = (
        pull(lambda *a, f=f: f(*a, **options), arrays, g)
        for f in (mlx_ops.attention, mx.fast.scaled_dot_product_attention)
    )
    for got, theirs, want in zip(ours, stock, wanted, strict=True):
        error, stock_error = (exact(result) - want.value for result in (got, theirs))
        assert np.linalg.norm(error) <= 2 * np.linalg.norm(stock_error)
        assert np.abs(error).max() <= 2 * np.abs(stock_error).max()


def peak_over_results(length, size, dtype, **options):
    """The peak of a forward and backward pass, in units of their four results."""
    arrays = [mx.random.normal((1, heads, length, size), dtype) for heads in (4, 4, 2, 2)]
    step = with_backward(lambda *a: mlx_ops.attention(*a, scale=0.1, **options), 3)
    peak = peak_bytes(step, arrays)
    release()
    return peak / sum(array.nbytes for array in arrays)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [4000, 40000])
def test_the_kernels_keep_little_besides_their_results(backend, length):
    segments = mx.arange(length) // 700
    assert peak_over_results(length, 64, mx.bfloat16, softcap=30.0, segments=segments) <= 2
    assert peak_over_results(length, 256, mx.bfloat16, mask="causal") <= 2


@pytest.mark.gpu
@pytest.mark.parametrize("length", [4096, 40960, 4000, 40000])
@pytest.mark.parametrize(("mask", "window"), [(None, -1), ("causal", -1), ("causal", 600)])
def test_memory_grows_linearly_where_mlx_may_take_the_call(backend, length, mask, window):
    assert peak_over_results(length, 128, mx.bfloat16, mask=mask, window_size=window) <= 6


@pytest.mark.lazy
def test_the_reference_keeps_no_array_of_all_scores(backend, monkeypatch):
    """A GPU runs it for heads that are too wide for the kernels."""
    length, size = (32768, 584) if backend == "gpu" else (3072, 8)
    if backend != "gpu":
        monkeypatch.setattr(reference, "TILE_ELEMENTS", 1 << 14)
    results, scores = 12 * length * size * 4, 4 * length * length * 4
    assert peak_over_results(length, size, mx.float32, softcap=9.0) * results < scores / 2
