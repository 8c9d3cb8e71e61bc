"""attention: values and gradients, for every option, type and layout."""

import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.families.attention.oracle import Attention
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.attention import reference
from tests.helpers import FLOATS, HALVES, assert_close, coins, differences, normal, slow
from tests.ops.attention.checking import assert_sum_close, check, documents, qkv

pytestmark = pytest.mark.usefixtures("own_kernels")


@pytest.fixture(autouse=True)
def _reference_in_blocks(monkeypatch):
    monkeypatch.setattr(reference, "TILE_ELEMENTS", 1)


def test_the_oracles_gradients_are_those_of_its_values():
    arrays = [exact(a) for a in (*qkv(3, 5, size=2), normal((4,)), normal((4, 1, 5)))]
    g, h = exact(normal((2, 4, 3, 2))), exact(normal((2, 4, 3)))
    options = {
        "scale": 0.8,
        "softcap": 2.0,
        "window_size": 3,
        "segments": np.array([0, 1, 0, 1, 1]),
    }

    def true(q, k, v, sinks, mask):
        return Attention(q, k, v, sinks=sinks, mask=mask, **options)

    def loss(*a):
        return (true(*a).output.value * g).sum() + (true(*a).logsumexp * h).sum()

    for got, want in zip(
        true(*arrays).gradients(g, h).values(), differences(loss, arrays), strict=True
    ):
        np.testing.assert_allclose(got.value, want, atol=1e-7)
    plain = {"scale": 0.8, "softcap": 2.0, "sinks": arrays[3], "mask": arrays[4]}
    np.testing.assert_allclose(
        Attention(*arrays[:3], **plain).output.value, oracle.attention(*arrays[:3], **plain)
    )


MASKS = {
    "none": lambda queries, keys, dtype: None,
    "causal": lambda queries, keys, dtype: "causal",
    "bool": lambda queries, keys, dtype: coins((2, 1, queries, keys), 0.4),
    "added": lambda queries, keys, dtype: normal((queries, keys), dtype, 1.0),
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("dtype", [mx.float32, slow(mx.float16)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (70, 141), (75, 9), (1, 67)])
def test_masks(backend, kind, dtype, queries, keys):
    check(qkv(queries, keys, dtype=dtype), mask=MASKS[kind](queries, keys, dtype))


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("dtype", [slow(mx.float32), mx.float16], ids=str)
def test_every_option_at_once(backend, kind, dtype):
    segments = mx.stack([documents(50, 3, 80, 7, ids=[4, -1, 2, 4]), documents(100, 40)])
    check(
        qkv(101, 140, dtype=dtype),
        mask=MASKS[kind](101, 140, dtype),
        softcap=2.0,
        sinks=normal((4,), std=1.0),
        window_size=45,
        segments=segments,
        return_logsumexp=True,
    )


@settings(max_examples=12)
@given(
    queries=st.integers(2, 150),
    keys=st.integers(2, 200),
    window=st.just(-1) | st.integers(1, 130),
    causal=st.booleans(),
)
def test_any_lengths_and_window(backend, queries, keys, window, causal):
    arrays = qkv(queries, keys, 3, 1, dtype=mx.float16, batch=1)
    check(arrays, window_size=window, mask="causal" if causal else None, return_logsumexp=True)


@settings(max_examples=12)
@given(
    runs=st.lists(st.tuples(st.integers(1, 90), st.integers(-1, 34)), min_size=2, max_size=5),
    cached=st.floats(0, 0.9),
    causal=st.booleans(),
)
def test_any_segments(backend, runs, cached, causal):
    segments = documents(*(length for length, _ in runs), ids=[id for _, id in runs])
    keys = len(segments)
    arrays = qkv(keys - int(cached * keys), keys, 3, 1, dtype=mx.float16, batch=1)
    check(arrays, segments=segments.astype(mx.int32), mask="causal" if causal else None)


def test_sequences_take_turns_in_twos_and_one_is_left_over(backend):
    arrays = qkv(70, 70, 8, 8, 32, mx.bfloat16, batch=3)
    check(arrays, mask="causal", segments=mx.stack([documents(n, 70 - n) for n in (5, 40, 66)]))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (300, 333, {"mask": "causal"}),
        (270, 256, {"window_size": 170}),
        (420, 420, {"mask": "causal", "segments": documents(30, 230, 20, 140, ids=[1, 0, -1, 1])}),
        slow(100, 2600, {"segments": documents(2200, 140, 260, ids=[3, 35, 3])}),
    ],
    ids=["causal", "window", "documents", "more than 32 blocks"],
)
def test_runs_of_blocks_with_no_hidden_score(backend, interior_loop, queries, keys, options):
    check(qkv(queries, keys, 2, 1, 32, mx.float16, 1), **options)


def test_segments_that_come_back_after_many_blocks(backend):
    segments = documents(70, 2200, 30, ids=[3, 35, 3])
    check(qkv(40, 2300, 3, 1, dtype=mx.float16, batch=1), segments=segments.astype(mx.int32))


@pytest.mark.parametrize(
    ("dtype", "ids"),
    [
        (np.int8, [-128, 127, 0]),
        (np.uint32, [2**32 - 1, 2**31, 0]),
        (np.int64, [2**32, -(2**32), 0]),
        (np.uint64, [2**64 - 1, 2**32 - 1, 2**63]),
    ],
)
def test_ids_are_compared_whole(backend, dtype, ids):
    segments = np.repeat(np.array(ids, dtype), [9, 8, 7])
    arrays = qkv(24, 24, dtype=mx.float16)
    got = mlx_ops.attention(*arrays, scale=0.3, segments=segments)
    want = Attention(*map(exact, arrays), scale=0.3, segments=segments)
    assert_sum_close(got, want.output, mx.float16)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", [64, 80, slow(96), 128, slow(192), 256])
def test_head_sizes(backend, dtype, size):
    if (backend, dtype) == ("emulator", mx.float16):
        pytest.skip("on Metal, the kernels for bfloat16 are the same")
    length = 150 if backend == "gpu" else 37
    check(qkv(length, length + 3, 2, 1, size, dtype, 1), mask="causal", return_logsumexp=True)


@pytest.mark.parametrize("dtype", [slow(mx.float32), mx.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(192, 128), (1, 1), (3, 21), (40, 6), (260, 8)])
def test_other_sizes_of_keys_and_values(backend, dtype, size, value_size):
    check(qkv(19, 35, 2, 2, size, dtype, 1, value_size))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("softcap", [1.5, 50.0, 3000.0])
def test_softcaps_of_half_types(backend, dtype, softcap):
    check(qkv(40, 70, dtype=dtype), scale=0.9, softcap=softcap)


@pytest.mark.parametrize("scale", [-0.4, 0.0])
def test_scales_that_are_not_positive(backend, scale):
    check(qkv(40, 70), scale=scale, mask="causal")


@pytest.mark.parametrize(
    "shape", [(2, 4, 70, 67), (4, 1, 67), (2, 1, 1, 67), (2, 1, 70, 1), ()], ids=str
)
def test_gradients_of_broadcast_masks(backend, shape):
    check(qkv(70, 67), mask=normal(shape, std=1.0), sinks=normal((4,)), window_size=30)


@pytest.mark.parametrize("kind", ["none", "added"])
@pytest.mark.parametrize("window", [-1, 600])
def test_few_queries_and_many_keys(backend, kind, window):
    """The keys are split among threadgroups."""
    arrays, mask = qkv(2, 1100, dtype=mx.float16, batch=1), MASKS[kind](2, 1100, mx.float16)
    check(arrays, mask=mask, sinks=normal((4,)), window_size=window, return_logsumexp=True)


# Each makes a view of shape (2, heads, 70, 16) that is not a fresh row-major array.
LAYOUTS = {
    "as a model has them": lambda make, heads: make((2, 70, heads, 16)).swapaxes(1, 2),
    "part of a cache": lambda make, heads: make((2, heads, 96, 16))[:, :, :70],
    "transposed": lambda make, heads: make((2, heads, 16, 70)).swapaxes(2, 3),
    "reversed": lambda make, heads: make((2, heads, 70, 16))[::-1, ::-1, ::-1, ::-1],
    "rows reversed": lambda make, heads: make((2, heads, 70, 16))[:, :, ::-1],
    "odd offset": lambda make, heads: make((2, heads, 70, 19))[..., 1:17],
    "broadcast": lambda make, heads: mx.broadcast_to(make((70, 1)), (2, heads, 70, 16)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
def test_layouts(backend, layout, dtype):
    *arrays, cotangent = (
        LAYOUTS[layout](lambda shape, seed=seed: normal(shape, dtype, 0.5, seed), heads)
        for seed, heads in enumerate((4, 2, 2, 4))
    )
    check(arrays, cotangent, mask="causal")


@pytest.mark.parametrize(
    "options",
    [
        {"mask": mx.arange(40)[:, None] != 2},
        {"mask": mx.where(mx.arange(40)[:, None] != 2, 0, -math.inf)},
        {"segments": documents(2, 1, 37, ids=[0, -1, 0])},
    ],
    ids=["bool", "added", "padding"],
)
def test_a_query_that_sees_nothing(backend, options):
    found = check(qkv(40, 40), return_logsumexp=True, **options)
    assert not found["output"][:, :, 2].any()
    assert not found["q"][:, :, 2].any()
    assert mx.isneginf(found["logsumexp"][:, :, 2]).all()


@pytest.mark.parametrize("bias", [-1e9, float(np.finfo(np.float32).min)])
def test_a_huge_bias_on_every_key_absorbs_the_scores(backend, bias):
    q, k, v = qkv(3, 40)
    (got,), (to_v,) = mx.vjp(
        lambda v: mlx_ops.attention(q, k, v, scale=0.3, mask=mx.array(bias)), [v], [mx.ones_like(q)]
    )
    mean = np.repeat(exact(v).mean(2, keepdims=True), 2, 1)
    assert_close(got, np.broadcast_to(mean, q.shape), atol=1e-6)
    assert_close(to_v, np.full(v.shape, 2 * 3 / 40))


def column(values, dtype, size=1):
    return mx.broadcast_to(mx.array(values, dtype)[:, None], (1, 1, len(values), size))


def test_float16_products_may_overflow_before_they_are_scaled(backend):
    arrays = [column(values, mx.float16) for values in ([256], [256, 512], [0, 1])]
    found = check(arrays, scale=1e-3, softcap=50.0)
    assert found["output"].item() == pytest.approx(0.998, abs=1e-3)


def test_huge_scores_beside_ordinary_ones(backend):
    q, k, v = qkv(64, 64, dtype=mx.float16)
    large = mx.where(mx.arange(64)[:, None] % 3, 1, 2.0**12).astype(q.dtype)
    check([q * large, k, v], scale=0.3, mask="causal")
    check([q * large, k * 2**12, v], cotangent=normal(q.shape, q.dtype, 2.0**-8), scale=0.3)


def test_float16_scores_may_overflow(backend):
    arrays = [column(values, mx.float16, 64) for values in ([100], [100, 50], [1, 0])]
    found = check(arrays, scale=1 / 8, mask=mx.array([True, True]))
    assert (found["output"] == 1).all()


@pytest.mark.parametrize(
    ("options", "want"), [({"mask": mx.array([True, True])}, 0.0624), ({"softcap": 50.0}, 0.0425)]
)
def test_scores_are_not_rounded_to_bfloat16(backend, options, want):
    q, k = (mx.array([[rows]], mx.bfloat16) for rows in ([[1, 1]], [[32, 0], [32, 0.125]]))
    found = check([q, k, column([-1, 1], mx.bfloat16)], scale=1.0, **options)
    assert found["output"].item() == pytest.approx(want, abs=1.5e-3)


def test_nan_stays_in_its_row(backend):
    q, k, v = qkv(40, 40)
    q[1, 2, 5, 3] = math.nan
    got = mlx_ops.attention(q, k, v, scale=1.0, mask="causal")
    assert np.array_equal(np.argwhere(np.isnan(exact(got)).any(-1)), [[1, 2, 5]])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 20, 20), (2, 0, 5), (2, 20, 0)])
@pytest.mark.parametrize("mask", [None, "causal"])
def test_empty(backend, batch, queries, keys, mask):
    q, k, v = qkv(queries, keys, batch=batch)
    got, logsumexp = mlx_ops.attention(q, k, v, scale=1.0, mask=mask, return_logsumexp=True)
    assert_close(got, np.zeros(q.shape))
    assert_close(logsumexp, np.full(q.shape[:3], -np.inf))


def test_sinks_may_be_a_numpy_array(backend):
    check(qkv(5, 6), sinks=np.linspace(-1, 1, 4, dtype=np.float32))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": mx.ones((4, 5, 16))}, ValueError, r"must have shape .* q \(4, 5, 16\)"),
        ({"q": mx.ones((2, 3, 5, 16))}, ValueError, "heads of q must be a multiple"),
        ({"k": mx.ones((2, 2, 6, 4))}, ValueError, "same batch and features"),
        ({"v": mx.ones((2, 2, 7, 3))}, ValueError, "k and v"),
        ({"mask": mx.ones((5, 5))}, ValueError, r"\(5, 5\) .* \(2, 4, 5, 6\)"),
        ({"mask": "sliding"}, ValueError, "causal"),
        ({"sinks": mx.ones(2)}, ValueError, r"sinks must have shape \(4,\), got \(2,\)"),
        ({"softcap": -1}, ValueError, "softcap"),
        ({"scale": math.inf}, ValueError, "scale"),
        ({"window_size": 0}, ValueError, "window_size must be positive, or -1 for none, got 0"),
        ({"window_size": -2}, ValueError, "window_size"),
        ({"window_size": 2.0}, TypeError, "window_size must be an int"),
        ({"segments": mx.arange(5)}, ValueError, r"segments must have shape \(6,\) or \(2, 6\)"),
        ({"segments": mx.ones(6)}, TypeError, "segments must be integers"),
        ({"segments": mx.arange(6), "q": mx.ones((2, 4, 7, 16))}, ValueError, "segments need"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    with pytest.raises(error, match=rf"^\[attention\] .*{message}"):
        mlx_ops.attention(**dict(zip("qkv", qkv(5, 6), strict=True)) | {"scale": 1.0} | change)
