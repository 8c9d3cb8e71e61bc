"""SoftmaxState, softmax_step and merge_states."""

import itertools
import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_ops
from mlx_ops import SoftmaxState, merge_states, softmax_step
from mlx_ops.families import oracle
from mlx_ops.measure.accuracy import exact
from tests.helpers import FLOATS, assert_close, assert_sums_close, coins, differences, normal, pull

ROWS, COLUMNS = 8, 60


@st.composite
def tilings(draw):
    """Scores and a mask, with their columns cut into shuffled tiles: some empty, masked or -inf."""
    cuts = sorted(draw(st.lists(st.integers(0, COLUMNS), max_size=5)) * draw(st.integers(1, 2)))
    tiles = [slice(a, b) for a, b in itertools.pairwise([0, *cuts, COLUMNS])]
    seed = draw(st.integers(0, 99))
    x, keep = (
        np.array(normal((ROWS, COLUMNS), std=30.0, seed=seed)),
        np.array(coins((ROWS, COLUMNS), seed=seed)),
    )
    keep[0] = False
    for tile in tiles:
        fate = draw(st.sampled_from(["kept", "kept", "masked", "-inf"]))
        keep[:, tile] &= fate != "masked"
        x[:, tile] = -math.inf if fate == "-inf" else x[:, tile]
    return mx.array(x), mx.array(keep), draw(st.permutations(tiles))


@given(tilings())
def test_folding_in_any_order_gives_the_softmax(backend, tiling):
    x, keep, tiles = tiling
    state, weights = None, mx.zeros(x.shape)
    for tile in tiles:
        p, correction, state = softmax_step(x[:, tile], state, scale=0.5, mask=keep[:, tile])
        weights = weights * correction[:, None]
        weights[:, tile] = p
    z, _ = oracle.scores(exact(x), 0.5, mask=exact(keep))
    assert_close(weights / mx.maximum(state.sum, 1)[:, None], oracle.softmax(z), 3e-5)
    assert_close(state.logsumexp, oracle.logsumexp(z), atol=1e-6)
    np.testing.assert_array_equal(exact(state.max), z.max(-1))


@given(tilings(), st.randoms())
def test_merging_in_any_order_gives_the_same_state(backend, tiling, random):
    x, keep, tiles = tiling
    states = [softmax_step(x[:, tile], mask=keep[:, tile])[2] for tile in tiles]
    while len(states) > 1:
        random.shuffle(states)
        states.append(merge_states(states.pop(), states.pop()))
    z, _ = oracle.scores(exact(x), mask=exact(keep))
    assert_close(states[0].logsumexp, oracle.logsumexp(z), atol=1e-6)
    np.testing.assert_array_equal(exact(states[0].max), z.max(-1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(2, 5, 33), (3, 5000), (2, 300001)], ids=str)
def test_one_step(backend, dtype, shape):
    x = normal(shape, dtype)
    p, correction, state = softmax_step(x, softcap=5.0, mask="causal")
    z, _ = oracle.scores(exact(x), softcap=5.0, mask="causal")
    assert (p.dtype, correction.dtype, state.max.dtype, state.sum.dtype) == (
        dtype,
        *[mx.float32] * 3,
    )
    assert_close(p, np.exp(z - z.max(-1, keepdims=True)))
    assert_close(state.logsumexp, oracle.logsumexp(z), atol=1e-6)
    assert not correction.any()


def test_one_row_and_another_result_type(backend):
    p, _, state = softmax_step(mx.array([0.0, 1.0], mx.bfloat16), dtype=mx.float32)
    assert_close(p, [1 / math.e, 1])
    assert_close(merge_states(state, state).sum, 2 + 2 / math.e)


@pytest.mark.parametrize("marker", [-math.inf, 0.0, 1e30])
def test_an_empty_state_is_the_identity(backend, marker):
    empty, x = SoftmaxState(mx.full((8,), marker), mx.zeros(8)), normal((8, 20)) - 200
    state = softmax_step(x)[2]
    for same in (merge_states(empty, state), merge_states(state, empty), softmax_step(x, empty)[2]):
        assert_close(same.max, state.max)
        assert_close(same.sum, state.sum)
    assert merge_states(empty, empty).logsumexp.tolist() == [-math.inf] * 8


def test_a_state_of_python_numbers_stands_for_every_row(backend):
    x = normal((8, 20))
    want = np.logaddexp(oracle.logsumexp(exact(x)), 1 + math.log(2))
    assert_close(softmax_step(x, SoftmaxState(1.0, 2))[2].logsumexp, want)
    assert_close(merge_states(SoftmaxState(1.0, 2.0), softmax_step(x)[2]).logsumexp, want)
    assert_close(merge_states((1.0, 2.0), (-math.inf, 0.0)).logsumexp, 1 + math.log(2))
    assert SoftmaxState(0.0, 0.0).logsumexp.item() == -math.inf
    with pytest.raises(TypeError, match=r"\[merge_states\] b.sum must be an mx.array, got str"):
        merge_states((1.0, 2.0), (1.0, "2"))


def weighted(results, weights):
    return sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))


def test_gradients_of_every_result(backend):
    arrays = [
        normal((8, 5)),
        normal((8,), std=1.5, seed=1),
        mx.abs(normal((8,))) + 1,
        normal((5,), std=1.0),
    ]
    weights = [normal((8, 5), seed=2), *(normal((8,), seed=s) for s in (3, 4, 5))]

    def ours(x, top, total, mask):
        p, correction, state = softmax_step(
            x, SoftmaxState(top, total), scale=0.5, softcap=3.0, mask=mask
        )
        return weighted([p, correction, *state], weights)

    def true(x, top, total, mask):
        z, _ = oracle.scores(x, 0.5, 3.0, mask)
        new = np.maximum(top, z.max(-1))
        p, correction = np.exp(z - new[:, None]), np.exp(top - new)
        return weighted([p, correction, new, total * correction + p.sum(-1)], map(exact, weights))

    for got, want in zip(
        mx.grad(ours, (0, 1, 2, 3))(*arrays), differences(true, arrays), strict=True
    ):
        assert_sums_close(got, want)


def test_gradients_of_a_merge(backend):
    arrays = [
        normal((9,)),
        mx.abs(normal((9,), seed=1)),
        normal((9,), seed=2),
        mx.abs(normal((9,), seed=3)),
    ]
    weights = [normal((9,), seed=4), normal((9,), seed=5)]

    def true(a, a_sum, b, b_sum):
        top = np.maximum(a, b)
        return weighted(
            [top, a_sum * np.exp(a - top) + b_sum * np.exp(b - top)], map(exact, weights)
        )

    got = mx.grad(lambda *s: weighted(merge_states(s[:2], s[2:]), weights), (0, 1, 2, 3))(*arrays)
    for gradient, want in zip(got, differences(true, arrays), strict=True):
        assert_sums_close(gradient, want)


@pytest.mark.parametrize("merged", [False, True])
def test_gradient_through_ties_and_empty_tiles(backend, merged):
    x, keep = mx.round(normal((8, 30), std=1.0)), coins((8, 30))
    keep[0], keep[1, :20], keep[2, 10:] = False, False, False

    def total(x):
        state = None
        for tile in (slice(0), slice(10), slice(10, 20), slice(20, 30), slice(0)):
            new = softmax_step(x[:, tile], None if merged else state, mask=keep[:, tile])[2]
            state = merge_states(state, new) if merged and state else new
        return state.logsumexp

    assert_close(
        pull(total, [x], mx.ones(8))[1],
        oracle.softmax(oracle.scores(exact(x), mask=exact(keep))[0]),
        atol=1e-7,
    )


def test_bad_arguments(backend):
    state = softmax_step(mx.ones((8, 3)))[2]
    with pytest.raises(
        ValueError, match=r"\[softmax_step\] state.max must have shape \(4,\), got \(8,\)"
    ):
        softmax_step(mx.ones((4, 3)), state)
    with pytest.raises(
        ValueError, match=r"\[merge_states\] b.sum must have shape \(8,\), got \(8, 1\)"
    ):
        merge_states(state, state._replace(sum=state.sum[:, None]))
    with pytest.raises(TypeError, match="must be a SoftmaxState"):
        merge_states(state, state.max)
    with pytest.raises(ValueError, match="last axis"):
        mlx_ops.softmax_step(mx.array(1.0))
