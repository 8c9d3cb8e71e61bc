"""Maps that users define."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_ops
from mlx_ops.testing.oracle import exact
from tests.helpers import FLOATS, assert_close, normal, pull

SOFTPLUS = {
    "msl": "max(x, 0) + log1p(exp(-fabs(x)))",
    "derivative": "sigmoid(x)",
    "reference": lambda x: mx.logaddexp(x, 0),
}
softplus = mlx_ops.define_map("softplus", **SOFTPLUS)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_value_and_gradient(backend, dtype):
    x = normal((5, 333), dtype).T
    got, gradient = pull(softplus, [x], mx.ones_like(x))
    assert_close(got, np.logaddexp(exact(x), 0))
    assert_close(gradient, 1 / (1 + np.exp(-exact(x))))


def test_integers_promote(backend):
    assert_close(softplus(mx.arange(-5, 5)), np.logaddexp(np.arange(-5, 5), 0))


@pytest.mark.kernels
def test_metal_spellings_work_on_every_gpu(backend):
    msl = (
        "metal::precise::tanh(x) + fast::exp2(-abs(x)) + metal::clamp(x, -1., .5)"
        " + select(0.0, 1e0, x > 0) + M_PI_F * saturate(x) + mix(1.0f, 3.0f, step(0.0, x))"
        " + pow(fabs(x), 1.5) + sign(x) // comment"
    )
    x = exact(given := normal((64,)))
    want = (
        np.tanh(x)
        + 2 ** -np.abs(x)
        + np.clip(x, -1, 0.5)
        + 3 * (x > 0)
        + np.pi * np.clip(x, 0, 1)
        + 1
    )
    op = mlx_ops.define_map("mixed", msl=msl, derivative="1", reference=mx.abs)
    assert_close(op(given), want + np.abs(x) ** 1.5 + np.sign(x), atol=1e-6)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("msl", "x", "want"),
    [
        ("fmod(x, 3.0)", 1e9, 1),
        ("powr(x, 9.0)", 9999.0, 9999.0**9),
        ("sinpi(x)", 100000.25, 0.5**0.5),
        ("cospi(x)", 100000.25, 0.5**0.5),
        ("tanpi(x)", 100000.25, 1),
        ("divide(x, 3e38)", 1.5e38, 0.5),
    ],
)
def test_an_unqualified_function_is_the_precise_one(backend, msl, x, want):
    op = mlx_ops.define_map("precise", msl=msl, derivative="1", reference=mx.abs)
    assert_close(op(mx.full((8,), x)), [want] * 8, 1e-6)


@pytest.mark.kernels
def test_a_name_can_be_defined_again(backend):
    x = mx.arange(9.0)
    for factor in (2, 3):
        op = mlx_ops.define_map(
            "times", msl=f"{factor} * x", derivative=f"{factor}", reference=mx.abs
        )
        assert mx.array_equal(op(x), factor * x)


def test_the_reference_may_be_a_module():
    op = mlx_ops.define_map("relu", msl="max(x, 0.0f)", derivative="x > 0", reference=nn.Identity())
    assert op(mx.ones(2), stream=mx.cpu).tolist() == [1, 1]
    assert op.__name__ == "relu"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"name": "soft plus"}, ValueError, "name must be an ASCII identifier"),
        ({"name": ""}, ValueError, "name must be an ASCII identifier"),
        ({"name": "\N{GREEK SMALL LETTER PI}"}, ValueError, "name must be an ASCII identifier"),
        ({"name": 3}, TypeError, "name must be a string"),
        ({"msl": " "}, ValueError, "msl must be an MSL expression"),
        ({"derivative": ""}, ValueError, "derivative must be an MSL expression"),
        ({"msl": "return x;"}, ValueError, "one ASCII expression"),
        ({"msl": "exp(x"}, ValueError, "balanced"),
        ({"derivative": None}, TypeError, "derivative must be a string"),
        ({"reference": "exp"}, TypeError, "reference must be callable"),
    ],
)
def test_bad_definitions(change, error, message):
    with pytest.raises(error, match=rf"^\[define_map\] .*{message}"):
        mlx_ops.define_map(**{"name": "softplus"} | SOFTPLUS | change)


def test_a_reference_must_be_elementwise():
    with pytest.raises(
        ValueError, match=r"\[total\] reference must return an array of shape \(3,\)"
    ):
        mlx_ops.define_map("total", msl="x", derivative="1", reference=mx.sum)(
            mx.ones(3), stream=mx.cpu
        )
