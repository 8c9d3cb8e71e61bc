"""softmax, log_softmax and logsumexp without masks."""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.families.check import LAYOUTS
from mlx_ops.measure.accuracy import exact
from tests.helpers import FLOATS, HALVES, assert_close, normal, pull, slow
from tests.rows import OPS, check_row_op

INF = math.inf


def test_the_oracle_agrees_with_scipy():
    z = exact(normal((4, 5, 6)))
    for op in OPS:
        want = getattr(scipy.special, op)(z, axis=(0, 2))
        np.testing.assert_allclose(getattr(oracle, op)(z, (0, 2)), want, rtol=1e-13)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_accuracy_of_every_element(backend, dtype):
    rng = np.random.default_rng(0)
    shapes = [(2, width) for width in (1, 2, 7, 33, 64, 1000, 4099, 50257, 262144)]
    if backend == "gpu":  # enough rows not to be split
        shapes += [(16, 50257), (16, 262144)]
    for shape in shapes:
        x = mx.array(rng.uniform(-20, 20, shape).astype(np.float32)).astype(dtype)
        got, want = mlx_ops.softmax(x, -1), scipy.special.softmax(exact(x), -1)
        assert got.dtype == dtype
        if dtype in HALVES:
            assert oracle.ulps(got, want).max() <= 1
        else:
            np.testing.assert_allclose(exact(got), want, rtol=1e-5)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_scale_and_softcap(backend, op, dtype):
    for scale, cap in [(0.3, 5.0), (-2.0, 30.0), (1.0, 1e4), (0.0, 1.0)]:
        check_row_op(op, normal((5, 77), dtype), scale=scale, softcap=cap)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3, 4, 5), None),
        ((3, 4, 5), (0, 2)),
        ((3, 4, 5), [2, 1]),
        ((3, 4, 5), 0),
        ((3, 4, 5), ()),
        ((300, 40), 0),
        ((3, 70, 2, 44), -3),
        ((2, 5, 9, 160), (1, 2)),
        ((3, 2000), 0),
        ((1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 3, 5), -1),
        ((1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 40, 16), -2),
    ],
    ids=str,
)
def test_axes(backend, op, shape, axis):
    check_row_op(op, normal(shape), axis=axis, scale=0.5)


def test_a_leading_axis_in_a_half_type(backend):
    check_row_op("softmax", normal((2100, 72), mx.bfloat16), axis=0, softcap=4.0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    for dtype in (mx.float32, mx.float16):
        x, g = (
            LAYOUTS[layout](lambda shape, s=s, t=dtype: normal(shape, t, seed=s)) for s in (0, 1)
        )
        check_row_op("softmax", x, cotangent=g)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@given(
    offset=st.integers(0, 9),
    skew=st.integers(0, 9),
    rows=st.integers(1, 9),
    width=st.integers(1, 700),
)
def test_any_length_at_any_offset(backend, dtype, offset, skew, rows, width):
    x, g = (
        normal((at + rows * width,), dtype, seed=s)[at:].reshape(rows, width)
        for s, at in enumerate((offset, skew))
    )
    check_row_op("log_softmax", x, cotangent=g)


def test_a_misaligned_slice_of_three(backend):
    x = mx.array([[1.0, 2.0, 4.0]], mx.float16)
    assert mx.array_equal(
        mlx_ops.softmax(x[:, 1:3], -1), mlx_ops.softmax(mx.array([[2.0, 4.0]], mx.float16), -1)
    )


@pytest.mark.parametrize("op", OPS)
def test_tiny_and_empty_inputs(backend, op):
    check_row_op(op, mx.array(3.0), axis=None)
    for size in range(1, 9):
        check_row_op(op, normal((size,)))
    for shape in [(0,), (0, 4), (4, 0)]:
        check_row_op(op, mx.zeros(shape))


@pytest.mark.parametrize(
    ("width", "copies"), [(3, 1), (127, 1), (128, 1), (4097, 1), (70000, 1), slow(70000, 6)]
)
def test_special_values_at_every_width(backend, width, copies):
    x = np.full((6, width), -INF, np.float32)
    x[1, -1], x[2], x[3], x[4], x[5] = 0, 0, 1, 1, 1e8
    x[3, width // 2], x[4, width // 2] = math.nan, INF
    scores = mx.array(np.tile(x, (copies, 1)))  # few long rows and many take different kernels
    p, log_p, lse = (exact(getattr(mlx_ops, op)(scores, -1)[-6:]) for op in OPS)

    assert np.isnan(p[[0, 3, 4]]).all()
    assert np.isnan(log_p[[0, 3]]).all()
    np.testing.assert_array_equal(p[1], x[1] == 0)
    np.testing.assert_array_equal(log_p[1], x[1])
    np.testing.assert_allclose(p[[2, 5]], 1 / width, rtol=1e-6)
    np.testing.assert_allclose(log_p[[2, 5]], -math.log(width), rtol=1e-6)
    np.testing.assert_allclose(lse, [-INF, 0, math.log(width), math.nan, INF, 1e8], rtol=1e-6)


def test_extreme_magnitudes(backend):
    x = mx.array([[3e38, -3e38, 3e38], [-3.4028235e38, -3.4028235e38, -INF], [1e30, 1e30, 0]])
    want = [[0.5, 0, 0.5], [0.5, 0.5, 0], [0.5, 0.5, 0]]
    assert_close(mlx_ops.softmax(x, -1), want)
    assert_close(mlx_ops.softmax(x, -1, scale=0.3), want)


@pytest.mark.parametrize("order", [1, -1])
def test_the_running_maximum_moves_throughout(backend, order):
    check_row_op("softmax", mx.broadcast_to(mx.linspace(-300, 300, 40001)[::order], (2, 40001)))


def test_float32_log_probabilities_from_bfloat16_sum_to_one(backend):
    log_p = mlx_ops.log_softmax(normal((2, 256000), mx.bfloat16), dtype=mx.float32)
    assert log_p.dtype == mx.float32
    np.testing.assert_allclose(np.exp(exact(log_p)).sum(-1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("given_as", "wanted"), [(mx.bfloat16, mx.float32), (mx.float32, mx.float16)], ids=str
)
def test_result_dtype(backend, given_as, wanted):
    check_row_op("softmax", normal((3, 101), given_as), dtype=wanted)
    check_row_op("logsumexp", normal((3, 101), given_as), dtype=wanted)


@pytest.mark.parametrize("dtype", [mx.float32, mx.int32, mx.uint8, mx.bool_], ids=str)
def test_drop_in(backend, dtype):
    x = mx.abs(normal((3, 4, 5))).astype(dtype)
    calls = [
        (mlx_ops.softmax(x), mx.softmax(x.astype(mx.float32))),
        (mlx_ops.softmax(x, -1, precise=True), mx.softmax(x, -1, precise=True)),
        (mlx_ops.log_softmax(x=x), nn.log_softmax(x.astype(mx.float32))),
        (mlx_ops.logsumexp(x), mx.logsumexp(x.astype(mx.float32))),
        (mlx_ops.logsumexp(x, (0, 2), True), mx.logsumexp(x.astype(mx.float32), (0, 2), True)),
    ]
    for ours, stock in calls:
        assert ours.dtype == stock.dtype
        assert_close(ours, stock, 1e-4, 1e-6 * (stock.min().item() < 0))


def test_float64_and_complex_take_the_reference():
    with mx.stream(mx.cpu):
        check_row_op("log_softmax", normal((3, 9), mx.float64), scale=0.1, softcap=2.0)
        z = exact(normal((3, 9))) + 1j * exact(normal((3, 9), seed=1))
        got = np.array(mlx_ops.softmax(mx.array(z.astype(np.complex64)), -1))
    np.testing.assert_allclose(got, np.exp(z) / np.exp(z).sum(-1, keepdims=True), rtol=1e-4)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"axis": 2}, ValueError, "axis 2 is out of range"),
        ({"axis": (1, -1)}, ValueError, "must not repeat"),
        ({"axis": 1.0}, TypeError, "axis must be an int"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"scale": mx.array(1.0)}, TypeError, "scale must be a Python number"),
        ({"softcap": 0}, ValueError, "softcap must be finite and positive, got 0.0"),
        ({"softcap": INF}, ValueError, "softcap must be finite and positive"),
        ({"dtype": mx.int32}, TypeError, "dtype must be a float type"),
    ],
)
def test_bad_arguments(backend, op, arguments, error, message):
    with pytest.raises(error, match=rf"^\[{op}\] .*{message}"):
        getattr(mlx_ops, op)(mx.ones((2, 3)), **arguments)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_cap_tames_any_scale(backend, dtype):
    x = mx.array([0, 1, 2], dtype)
    for scale, cap in [(1e38, 0.5), (-3e38, 30.0), (1e9, 1e-35), (1e-37, 64.0)]:
        want = oracle.softmax(cap * np.tanh(np.clip(exact(x) * scale / cap, -99, 99)))
        got, gradient = pull(
            lambda x, s=scale, c=cap: mlx_ops.softmax(x, scale=s, softcap=c), [x], mx.zeros_like(x)
        )
        assert_close(got, want)
        assert not gradient.any()
    assert_close(mlx_ops.softmax(x, scale=1e38, softcap=0.5), [0.232697, 0.383652, 0.383652])


def test_a_score_overflows_as_a_float32_does(backend):
    x = mx.array([[0.0, 1.0, 4.0], [0.0, -1.0, -4.0]])
    assert_close(mlx_ops.softmax(x, -1, scale=1e38), [[math.nan] * 3, [1, 0, 0]])


def test_a_list_is_not_an_array():
    with pytest.raises(TypeError, match=r"\[softmax\] the input must be an mx.array, got list"):
        mlx_ops.softmax([1.0, 2.0])
