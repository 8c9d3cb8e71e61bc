"""entropy."""

import math
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from scipy import special, stats

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.families.check import LAYOUTS
from mlx_ops.measure.accuracy import exact
from tests.helpers import FLOATS, assert_close, differences, normal, pull

SCORING = {"scale": 0.7, "softcap": 6.0}


def check(x, **scoring):
    g = normal(x.shape[:-1])
    value, gradient = pull(partial(mlx_ops.entropy, **scoring), [x], g)
    want, slope = oracle.entropy(exact(x), **scoring)
    assert (value.dtype, gradient.dtype) == (mx.float32, x.dtype)
    assert_close(value, want, atol=1e-6)
    # A score near the mean cancels against it, so the error goes by the probability.
    p = oracle.softmax(oracle.scores(exact(x), **scoring)[0])
    assert_close(gradient, slope * exact(g)[..., None], atol=2e-5 * p * abs(exact(g))[..., None])


def test_the_oracle_agrees_with_scipy():
    x = exact(normal((3, 7)))
    assert np.allclose(oracle.entropy(x)[0], stats.entropy(special.softmax(x, -1), axis=-1))
    (slope,) = differences(lambda x: oracle.entropy(x, **SCORING)[0].sum(), [x])
    assert np.allclose(oracle.entropy(x, **SCORING)[1], slope, atol=1e-7)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(1,), (5, 3), (9, 301), (40, 5001), (2, 70001)], ids=str)
def test_values_and_gradients(backend, dtype, shape):
    check(normal(shape, dtype))


def test_a_scale_and_a_cap(backend):
    check(normal((2, 3, 301), mx.bfloat16), **SCORING)


@pytest.mark.parametrize("columns", [5, 4099])
def test_hidden_classes_and_extreme_logits(backend, columns):
    x = normal((4, columns))
    x[0, :-1] = -math.inf
    x[1, ::2] = -math.inf
    x[2] += 1e6
    x[3, 1] = 1e35
    check(x)
    assert mlx_ops.entropy(x)[::3].tolist() == [0, 0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    check(LAYOUTS[layout](normal))


def test_another_axis_integers_and_no_rows(backend):
    x = normal((5, 3, 2))
    assert_close(mlx_ops.entropy(x, 0), oracle.entropy(np.moveaxis(exact(x), 0, -1))[0], atol=1e-6)
    assert_close(mlx_ops.entropy(mx.zeros(7, mx.int32)), math.log(7))
    assert mlx_ops.entropy(mx.zeros((0, 7))).shape == (0,)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": mx.zeros((2, 0))}, ValueError, "at least one class"),
        ({"logits": mx.array([1j])}, TypeError, "must be real"),
        ({"axis": 2}, ValueError, "axis 2"),
        ({"softcap": 0.0}, ValueError, "softcap"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    with pytest.raises(error, match=rf"^\[entropy\] .*{message}"):
        mlx_ops.entropy(**{"logits": mx.ones((2, 3))} | change)
