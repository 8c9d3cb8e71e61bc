"""The built-in maps, softcap and round."""

import math
from fractions import Fraction

import mlx.core as mx
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.families.check import LAYOUTS
from mlx_ops.families.oracle import ACTIVATIONS, MAPS
from mlx_ops.measure.accuracy import exact
from mlx_ops.measure.timing import type_name
from tests.helpers import (
    FLOATS,
    HALVES,
    INTEGERS,
    TOLERANCE,
    assert_close,
    differences,
    normal,
    pull,
)


def test_the_oracle_agrees_with_scipy_and_with_differences():
    x = np.linspace(-9, 9, 50)
    np.testing.assert_allclose(MAPS["gelu"][0](x), x * scipy.special.ndtr(x), rtol=1e-13)
    np.testing.assert_allclose(MAPS["sigmoid"][0](x), scipy.special.expit(x), rtol=1e-13)
    for name, (value, slope) in MAPS.items():
        at = np.array([0.3, 0.8]) + (name == "arccosh")
        np.testing.assert_allclose(
            slope(at), differences(lambda x, f=value: f(x).sum(), [at])[0], rtol=1e-7
        )


def allowed_ulps(name):
    """4, or more for a map that calls a function for which Metal's specification allows more."""
    on_metal = {"arctan": 5, "arctanh": 5, "tan": 6}
    return on_metal.get(name, 4) if mlx_ops.backend() == "metal" else 4


def worst(x, errors):
    return f"{errors.max()} at {x[int(errors.argmax())].item()!r}"


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_value(backend, name, dtype):
    x = oracle.every_value(dtype)
    errors, _ = oracle.map_errors(name, getattr(mlx_ops, name), x)
    assert errors.max() <= 1, worst(x, errors)


@pytest.mark.parametrize("name", MAPS)
def test_float32_sweep(backend, name):
    x, op = oracle.float32_sweep(), getattr(mlx_ops, name)
    errors, want = oracle.map_errors(name, op, x)
    if name in ACTIVATIONS:  # 1e-5 relative down to 1e-30, and still close below that
        limit = 1e-5 * np.where(np.abs(want) >= 1e-30, 1, 2) * np.abs(np.frexp(want)[0]) * 2**24
        errors = (
            errors
            / np.where(np.isfinite(limit), np.maximum(limit, 4), 4)
            / np.where(np.abs(want) < 2.0**-126, 50, 1)
        )
    assert errors.max() <= (1 if name in ACTIVATIONS else allowed_ulps(name)), worst(x, errors)


@pytest.mark.parametrize("name", MAPS)
def test_gradient(backend, name):
    x = oracle.float32_sweep()[::-16]
    with np.errstate(all="ignore"):
        values = exact(x)
        defined, want = ~np.isnan(MAPS[name][0](values)), MAPS[name][1](values)
    got = exact(pull(getattr(mlx_ops, name), [x], mx.full(x.shape, -0.5))[1]) * -2
    judged = defined & (np.abs(want) < 1e38) & (np.abs(values) > 2.0**-126)
    assert np.isfinite(got[judged]).all()
    # Where a derivative crosses zero, its terms cancel.
    crossing = 3e-7 * (np.abs(values) < 4) * (name in ACTIVATIONS)
    bad = judged & (
        np.abs(got - np.where(judged, want, 0)) > 2e-5 * np.abs(want) + crossing + 1e-35
    )
    assert not bad.any(), (values[bad], got[bad], want[bad])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_gradients_round_once(backend, dtype):
    x, g = normal((999,), dtype), normal((999,), dtype, seed=1)
    want = MAPS["tanh"][1](exact(x)) * exact(g)
    assert oracle.ulps(pull(mlx_ops.tanh, [x], g)[1], want).max() <= 1


@pytest.mark.parametrize(
    ("name", "x", "derivative"),
    [
        ("abs", 0.0, 0),
        ("hardswish", -3.0, 0),
        ("hardswish", 3.0, 1),
        ("sign", 0.0, 0),
        ("round", 0.5, 0),
        ("floor", 1.0, 0),
        ("sqrt", 0.0, math.inf),
        ("sigmoid", 0.0, 0.25),
        ("silu", 0.0, 0.5),
        ("gelu", 0.0, 0.5),
    ],
)
def test_kinks_have_the_derivative_that_mlx_gives_them(backend, name, x, derivative):
    assert_close(pull(getattr(mlx_ops, name), [mx.full((8,), x)], mx.ones(8))[1], [derivative] * 8)


@pytest.mark.parametrize(
    ("name", "x", "want"),
    [
        ("tanh", 46.0, 1.0),
        ("gelu_approx", 12.0, 12.0),
        ("log1p", math.inf, math.inf),
        ("sigmoid", -20.0, 2.0611537e-9),
        ("erf", 1e-8, 1.1283792e-8),
        ("square", -3.0, 9.0),
        ("gelu", -6.5, -2.6104004e-10),
    ],
)
def test_hard_cases(backend, name, x, want):
    value, gradient = mx.value_and_grad(getattr(mlx_ops, name))(mx.array(x))
    assert value.item() == pytest.approx(want, rel=3e-6, abs=0)
    assert math.isfinite(gradient.item())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softcap(backend, dtype):
    x = oracle.float32_sweep()[::-16] if dtype == mx.float32 else oracle.every_value(dtype)
    x = mx.where(mx.abs(x) < 1e-30, 0, x)
    for cap in (30, 0.01, 1e6):
        got, gradient = pull(lambda x, cap=cap: mlx_ops.softcap(x, cap), [x], mx.ones_like(x))
        with np.errstate(all="ignore"):
            want, slope = oracle.scores(exact(x), softcap=cap)
        assert oracle.ulps(got, want).max() <= (4 if dtype == mx.float32 else 1)
        np.testing.assert_allclose(exact(gradient), slope, rtol=TOLERANCE[dtype], atol=1e-7)


def test_softcap_saturates(backend):
    assert [
        a.item() for a in mx.value_and_grad(mlx_ops.softcap)(mx.array(1500.0), 30)
    ] == pytest.approx([30, 0])
    assert mlx_ops.softcap(mx.array(2.0), 1e300).item() == 2


@pytest.mark.parametrize("cap", [0.0, -1.0, math.inf, math.nan])
def test_softcap_refuses(backend, cap):
    with pytest.raises(
        ValueError, match=rf"^\[softcap\] cap must be finite and positive, got {cap}\.$"
    ):
        mlx_ops.softcap(mx.ones(3), cap)


def extremes(dtype):
    limits = mx.iinfo(dtype)
    near = [limits.min, limits.max, limits.max // 2, 0, 15, 25, -15, -25, 50, 2**24 + 1, 2**53 + 1]
    values = [v + d for v in near for d in (-1, 0, 1) if limits.min <= v + d <= limits.max] * 3
    return values, mx.array(np.array(values, type_name(dtype)))


def wrapped(value, dtype):
    limits = mx.iinfo(dtype)
    return (value - limits.min) % 2 ** (8 * dtype.size) + limits.min


ON_INTEGERS = {
    "abs": abs,
    "negative": lambda v: -v,
    "sign": lambda v: (v > 0) - (v < 0),
    "square": lambda v: v * v,
    "bitwise_invert": lambda v: ~v,
    **dict.fromkeys(["ceil", "floor", "round", "round_half_away"], lambda v: v),
}


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_exact(backend, dtype):
    values, x = extremes(dtype)
    for name, function in ON_INTEGERS.items():
        got = getattr(mlx_ops, name)(x)
        assert got.dtype == dtype
        assert got.tolist() == [wrapped(function(v), dtype) for v in values], name
    for decimals in (2, -1, -2, -9, -18, -19, -20, -400):
        want = [wrapped(round(v, decimals), dtype) for v in values]
        assert mlx_ops.round(x, decimals).tolist() == want, decimals


def test_bools(backend):
    x = mx.array([True, False, False] * 11)
    assert mlx_ops.bitwise_invert(x).tolist() == (~x).tolist()
    for name in ("abs", "sign", "square", "ceil", "floor", "round", "exp"):
        ours, stock = getattr(mlx_ops, name)(x), getattr(mx, name)(x)
        assert ours.dtype == stock.dtype
        assert_close(ours.astype(mx.float32), stock)


def test_a_result_is_never_its_input(backend):
    x = mx.arange(4)
    y = mlx_ops.floor(x)
    y[0] = 9
    assert x.tolist() == [0, 1, 2, 3]


def test_round_to_decimals(backend):
    values = [0.125, 0.375, -2.5, 1234.5678, 250.0, 350.0, 1e-3, 3e38, -7.77, 0.0]
    x = mx.array([*values, math.inf, math.nan])
    for decimals in (2, 1, -2, 30, 400, -400):
        want = [float(round(Fraction(v), decimals)) for v in x.tolist()[:-2]] + [math.inf, math.nan]
        np.testing.assert_allclose(exact(mlx_ops.round(x, decimals)), want, rtol=2e-7)
    assert not mx.grad(lambda x: mlx_ops.round(x, 1).sum())(x).any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    for dtype in (mx.float32, mx.float16):
        x, g = (
            LAYOUTS[layout](lambda shape, s=s, t=dtype: normal(shape, t, seed=s)) for s in (0, 1)
        )
        for view in (lambda a: a, lambda a: a[:, 1:22]):
            got, gradient = pull(mlx_ops.tanh, [view(x)], view(g))
            assert_close(got, np.tanh(exact(view(x))))
            assert_close(gradient, MAPS["tanh"][1](exact(view(x))) * exact(view(g)))


@given(
    offset=st.integers(0, 17),
    size=st.integers(0, 9000),
    dtype=st.sampled_from([mx.int8, mx.bfloat16, mx.float32, mx.int64]),
)
def test_any_size_at_any_offset(backend, offset, size, dtype):
    x = normal((offset + size,), dtype, 30.0)[offset:]
    assert mx.array_equal(mlx_ops.negative(x), -x)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (0,), (2, 0, 3), (2, 1) * 6], ids=str)
def test_ranks(backend, shape):
    x = normal(shape)
    assert_close(mlx_ops.tanh(x), np.tanh(exact(x)))


def test_scalars_float64_and_complex():
    assert mlx_ops.exp(1).item() == pytest.approx(math.e)
    with mx.stream(mx.cpu):
        x, z = mx.array([-7.0, -3.0, 0.1], mx.float64), mx.array([1 + 2j])
        for name in ("gelu", "gelu_approx", "sin", "round_half_away"):
            np.testing.assert_allclose(
                exact(getattr(mlx_ops, name)(x)), MAPS[name][0](exact(x)), rtol=1e-11
            )
        for name in ("exp", "abs", "square", "tanh"):
            assert getattr(mlx_ops, name)(z).item() == pytest.approx(getattr(np, name)(1 + 2j))


@pytest.mark.parametrize("name", ["ceil", "floor", "erf", "expm1", "sigmoid", "gelu"])
@pytest.mark.parametrize("error", [ValueError, TypeError])
def test_complex_input_is_refused_with_both_kinds_of_error(backend, name, error):
    with pytest.raises(error, match=rf"^\[{name}\] the input must be real"):
        getattr(mlx_ops, name)(mx.array([1j]))


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("negative", [mx.array([True])], ValueError, "bool"),
        ("bitwise_invert", [mx.array([1.0])], ValueError, "integer or bool"),
        ("exp", ["1"], TypeError, "mx.array"),
        ("round", [mx.array([1.0]), 0.5], TypeError, "decimals must be an int"),
    ],
)
def test_bad_arguments(backend, name, arguments, error, message):
    with pytest.raises(error, match=rf"^\[{name}\] .*{message}"):
        getattr(mlx_ops, name)(*arguments)
