"""mask= and sinks= on the softmax family."""

import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.families.check import LAYOUTS
from mlx_ops.measure.accuracy import exact
from mlx_ops.measure.timing import peak_bytes
from tests.helpers import assert_close, assert_sums_close, coins, differences, normal, pull, slow
from tests.rows import OPS, check_row_op


def make_mask(kind, shape, dtype=mx.float32):
    if kind == "added":
        return mx.where(coins(shape), normal(shape, dtype, 1.0, seed=2), -math.inf)
    return coins(shape) if kind == "bool" else kind


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("kind", ["bool", "added", "causal"])
@pytest.mark.parametrize("dtype", [slow(mx.float32), mx.bfloat16], ids=str)
def test_scale_cap_and_mask(backend, op, kind, dtype):
    for queries, keys in [(9, 37), (37, 9), (1, 50), (16, 16)]:
        mask = make_mask(kind, (queries, keys), dtype)
        check_row_op(op, normal((2, 3, queries, keys), dtype), scale=0.7, softcap=4.0, mask=mask)


@pytest.mark.parametrize("kind", ["bool", "added", "causal"])
@pytest.mark.parametrize("shape", [(5, 2500), slow((33, 9001)), (3, 70003)], ids=str)
def test_long_rows(backend, kind, shape):
    check_row_op(
        "softmax",
        normal(shape, mx.float16),
        mask=make_mask(kind, shape, mx.float16),
        sinks=normal(shape[:1]),
    )


def test_causal_rows_of_every_visible_length(backend):
    check_row_op("softmax", normal((1100, 1100), mx.bfloat16), mask="causal")


@pytest.mark.parametrize("kind", ["bool", "added"])
@given(st.lists(st.booleans(), max_size=5))
def test_any_broadcast(backend, kind, full):
    shape = (2, 3, 2, 5, 19)
    mask_shape = tuple(
        size if own else 1 for size, own in zip(shape[5 - len(full) :], full, strict=True)
    )
    check_row_op("softmax", normal(shape), mask=make_mask(kind, mask_shape))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_masks_and_scores(backend, layout):
    view = LAYOUTS[layout]
    check_row_op(
        "softmax",
        view(normal),
        mask=view(coins),
        cotangent=view(lambda shape: normal(shape, seed=1)),
    )
    check_row_op("softmax", normal((6, 24), mx.bfloat16), mask=view(normal))


@pytest.mark.parametrize("axis", [None, 0, (0, 2), (1, 2), ()], ids=str)
def test_other_axes(backend, axis):
    check_row_op("softmax", normal((4, 3, 16)), axis=axis, mask=coins((4, 1, 16)))
    check_row_op("logsumexp", normal((4, 3, 16)), axis=axis, mask=normal((3, 1)))


def test_rank_beyond_ten(backend):
    x = normal((2, *[1] * 8, 2, 3, 11))
    check_row_op("softmax", x, mask=coins((3, 11)))
    check_row_op("softmax", x, mask="causal")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("kind", ["bool", "added", "causal"])
def test_an_emptied_row_gives_zeros_and_zero_gradient(backend, op, kind):
    keep = mx.array(np.tri(4, 3, -1, dtype=bool))
    mask = {"bool": keep, "added": mx.where(keep, 0, -math.inf), "causal": "causal"}[kind]
    g = mx.ones((4,) if op == "logsumexp" else (4, 3))
    got, gradient = pull(
        lambda x: getattr(mlx_ops, op)(x, -1, mask=mask, softcap=4.0), [normal((4, 3))], g
    )
    assert (exact(got)[0] == (0 if op == "softmax" else -math.inf)).all()
    assert not exact(gradient)[0].any()
    assert np.isfinite(exact(gradient)).all()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("kind", ["bool", "causal"])
def test_a_hidden_nan_spoils_nothing(backend, op, kind):
    keep = mx.array(np.tri(20, 27, 7, dtype=bool))
    x = mx.where(keep, normal((20, 27)), math.nan)
    check_row_op(op, x, mask=keep if kind == "bool" else kind, softcap=4.0)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_huge_added_mask_absorbs_the_scores(backend, dtype):
    """Scores are float32, whose spacing at 1e9 is 64. So such a row is uniform, as it is in MLX."""
    x, mask, g = normal((2, 9), dtype), mx.full((9,), -1e9), normal((2, 9), dtype, seed=1)
    got, gradient = pull(lambda x: mlx_ops.softmax(x, -1, mask=mask), [x], g)
    assert_close(got, np.full((2, 9), 1 / 9))
    assert_close(gradient, (exact(g) - exact(g).mean(-1, keepdims=True)) / 9, atol=1e-6)
    assert_close(mlx_ops.log_softmax(x, mask=mask), np.full((2, 9), -math.log(9)))
    assert_close(mlx_ops.softmax_step(x, mask=mask)[2].sum, [9, 9])
    q = normal((1, 1, 9, 4), dtype, 1.0)
    mixed = mlx_ops.attention(q, q, q, scale=1.0, mask=mask)
    assert_close(mixed, np.broadcast_to(exact(q).mean(2), q.shape), atol=2**-8)


@pytest.mark.parametrize("shape", [(), (3, 1), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_sinks(backend, shape, dtype):
    check_row_op(
        "softmax", normal((2, 3, 5, 21), dtype), sinks=normal(shape, dtype), scale=2.0, softcap=3.0
    )


def test_sinks_far_from_the_scores(backend):
    x, sinks = normal((3, 12)), mx.array([1e4, -1e4, -math.inf])
    check_row_op("softmax", x, sinks=sinks)
    check_row_op("softmax", x, sinks=sinks, mask=mx.zeros((12,), mx.bool_))
    check_row_op("softmax", x[0], sinks=mx.array(0.5))


def test_gradients_against_differences(backend):
    arrays, g = (
        [normal((2, 3, 4)), normal((3, 4), seed=1), normal((2, 1))],
        normal((2, 3, 4), seed=2),
    )

    def loss(x, mask, sinks):
        return (oracle.softmax(oracle.scores(x, 0.7, 2.0, mask)[0], sinks=sinks) * exact(g)).sum()

    _, *got = pull(
        lambda x, m, s: mlx_ops.softmax(x, -1, scale=0.7, softcap=2.0, mask=m, sinks=s), arrays, g
    )
    for gradient, want in zip(got, differences(loss, arrays), strict=True):
        assert_sums_close(gradient, want)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(512, 512), (4, 1, 1, 512, 512)], ids=str)
@pytest.mark.parametrize("expanded", [False, True])
def test_a_mask_is_not_copied(backend, shape, expanded):
    x, mask = mx.random.normal((4, 2, 4, 512, 512), mx.bfloat16), coins(shape)
    mask = mx.broadcast_to(mask, x.shape) if expanded else mask
    assert (
        peak_bytes(lambda x, mask: mlx_ops.softmax(x, -1, mask=mask), [x, mask]) < 1.05 * x.nbytes
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mask": mx.ones((4, 3))}, ValueError, r"mask of shape \(4, 3\) .* \(2, 3\)"),
        ({"mask": mx.ones((5, 2, 3))}, ValueError, r"mask of shape \(5, 2, 3\) .* \(2, 3\)"),
        ({"mask": "casual"}, ValueError, "\"causal\", a bool array or a float array, got 'casual'"),
        ({"mask": mx.ones((3,), mx.int32)}, TypeError, "a bool array or a float array"),
        ({"mask": [True]}, TypeError, "got list"),
        ({"mask": "causal", "axis": 0}, ValueError, "needs axis=-1"),
        ({"sinks": mx.ones((2,)), "axis": None}, ValueError, "need axis=-1"),
        ({"sinks": mx.ones((3,))}, ValueError, r"sinks of shape \(3,\) .* \(2,\)"),
    ],
)
def test_bad_arguments(backend, arguments, error, message):
    with pytest.raises(error, match=rf"^\[softmax\] .*{message}"):
        mlx_ops.softmax(mx.ones((2, 3)), **{"axis": -1} | arguments)
