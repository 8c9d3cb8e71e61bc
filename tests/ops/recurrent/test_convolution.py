"""`causal_conv1d`, against a loop over the tokens in float64."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families.recurrent import layers, oracle
from mlx_ops.measure.accuracy import exact
from tests.helpers import FLOATS, TOLERANCE, assert_close, differences


def made(shape, taps=4, dtype=mx.float32):
    mx.random.seed(0)
    return layers.convolution_inputs(shape, taps, dtype)


def check(inputs, segments=None, activation="silu"):
    given = layers.cotangents(inputs, (0, 3))
    run = layers.with_gradients(layers.convolution, segments=segments, activation=activation)
    ids, got = None if segments is None else np.array(segments), run(*given, *inputs)
    wanted = oracle.convolution([*map(exact, inputs)], [*map(exact, given)], ids, bool(activation))
    dtype = inputs[0].dtype
    for k, (have, want) in enumerate(zip(got, wanted, strict=True)):
        assert have.dtype == dtype
        # The gradients of x and the state are sums of two parts, each of which is rounded.
        cancelled = 8 * TOLERANCE[dtype] if k in (2, 5) else 1e-5
        assert_close(have, want, atol=cancelled)
    return got


def test_the_oracle_is_mlxs_convolution_and_has_its_own_gradients():
    inputs = made((2, 6, 3))
    with mx.stream(mx.cpu):
        stock = layers.builtin_convolution(*inputs)
    inputs, ids = [*map(exact, inputs)], np.array([0, 0, -1, 0, 1, 1])
    for have, want in zip(stock, oracle.convolution(inputs), strict=True):
        assert_close(have, want, atol=1e-5)
    given = [inputs[0] + 1, inputs[3] - 1]
    wanted = differences(
        lambda *a: sum(map(np.vdot, oracle.convolution([*a], None, ids), given)), inputs
    )
    for have, want in zip(oracle.convolution(inputs, given, ids)[2:], wanted, strict=True):
        np.testing.assert_allclose(have, want, atol=1e-7)


@pytest.mark.parametrize("dtype", FLOATS)
def test_several_runs_and_threadgroups(backend, dtype):
    check(made((2, 100, 516), dtype=dtype))


@pytest.mark.parametrize("taps", [1, 3, 8, 9])
def test_other_widths_without_an_activation(backend, taps):
    check(made((1, 50, 7), taps), activation=None)


def test_every_remainder_of_the_kernels_step(backend):
    """A thread takes 8 positions at a time, and the input's gradient starts a second run at 45."""
    for length in (*range(4, 12), *range(45, 53)):
        check(made((1, length, 4)))


@pytest.mark.parametrize("length", [0, 1, 2, 3])
def test_the_gradient_reaches_the_slots_of_the_state_that_survive(backend, length):
    check(made((2, length, 8)))
    check(made((2, length, 8)), mx.zeros(length, mx.int32))


def test_documents_with_padding_that_holds_nan(backend):
    ids = [
        [4] * 5 + [2] * 6 + [-1] * 40 + [2] * 7 + [4, 5, -1, 5],
        [-1] * 60 + [0, -1],
        [-1] * 62,
        [0] * 31 + [1] * 14 + [2] * 17,
    ]
    inputs = made((4, 62, 8))
    inputs[0] = mx.where(mx.array(ids)[..., None] < 0, mx.nan, inputs[0])
    check(inputs, mx.array(ids))


def test_a_document_does_not_change_with_the_one_before(backend):
    inputs, segments = made((1, 11, 8)), mx.array([0] * 5 + [1] * 6)
    run = layers.with_gradients(layers.convolution, segments=segments)
    given = layers.cotangents(inputs, (0, 3))
    changed = mx.where(segments[:, None] == 0, mx.inf, inputs[0])
    one, other = (run(*given, x, *inputs[1:]) for x in (inputs[0], changed))
    assert all(mx.array_equal(one[k][:, 5:], other[k][:, 5:]) for k in (0, 2))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32])
def test_views(backend, dtype):
    x, weight, bias, state = made((2, 9, 8), dtype=dtype)
    wide = mx.concatenate([x[..., :1], x, x[..., :3]], 2)
    for view in (wide[..., 1:9], wide[..., 4:], x[:, ::-1, ::-1], mx.contiguous(x.T).T):
        check([view, weight[::-1], bias[::-1], mx.contiguous(state.T).T])


def test_the_defaults_and_a_weight_of_another_type(backend):
    x, weight, bias, state = made((1, 9, 8))
    got = mlx_ops.causal_conv1d(x := x.astype(mx.bfloat16), weight)
    wanted = oracle.convolution([*map(exact, (x, weight, 0 * bias, 0 * state))], silu=False)
    for have, want in zip(got, wanted, strict=True):
        assert have.dtype == mx.float32
        assert_close(have, want, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": mx.zeros((5, 8))}, r"x must have shape \(B, T, C\)"),
        ({"weight": mx.zeros((8, 4))}, r"weight must have shape \(8, K, 1\)"),
        ({"weight": mx.zeros((4, 4, 1))}, r"weight must have shape \(8, K, 1\)"),
        ({"bias": mx.zeros(4)}, r"bias must have shape \(8,\)"),
        ({"state": mx.zeros((1, 4, 8))}, r"state must have shape \(1, 3, 8\)"),
        ({"segments": mx.arange(4)}, r"segments must have shape \(5,\) or \(1, 5\)"),
        ({"segments": mx.zeros(5)}, "segments must be integers"),
        ({"activation": "gelu"}, 'activation must be None or "silu"'),
    ],
)
def test_bad_arguments(backend, options, message):
    arguments = {"x": mx.zeros((1, 5, 8)), "weight": mx.zeros((8, 4, 1))}
    with pytest.raises(ValueError, match=rf"\[causal_conv1d\] {message}"):
        mlx_ops.causal_conv1d(**arguments | options)
