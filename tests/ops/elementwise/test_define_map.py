"""Maps that users define."""

import inspect

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_ops
from mlx_ops.measure.accuracy import exact
from tests.helpers import FLOATS, assert_close, normal, pull
from tests.rows import sum_to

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


BLEND = {
    "inputs": ("a", "b", "t"),
    "parameters": ("gain", "shift"),
    "msl": "gain * mix(a, b, t) + shift",
    "reference": lambda a, b, t, gain, shift: gain * (a + (b - a) * t) + shift,
}
blend = mlx_ops.define_map(
    "blend", derivative=("gain * (1 - t)", "gain * t", "gain * (b - a)"), **BLEND
)


@pytest.mark.parametrize("shapes", [[(5, 40)] * 3, [(5, 1), (40,), ()]], ids=["alike", "broadcast"])
@pytest.mark.parametrize("derived", [False, True], ids=["written", "derived"])
def test_several_inputs_and_parameters(backend, programs, shapes, derived):
    op = mlx_ops.define_map("derived", **BLEND) if derived else blend
    arrays, g = [normal(shape, seed=i) for i, shape in enumerate(shapes)], normal((5, 40), seed=3)
    got, *gradients = pull(lambda *x: op(*x, gain=2, shift=-0.5), arrays, g)
    a, b, t = map(exact, arrays)
    assert_close(got, 2 * (a + (b - a) * t) - 0.5, atol=1e-5)
    for gradient, slope, shape in zip(gradients, (1 - t, t, b - a), shapes, strict=True):
        assert_close(gradient, sum_to(2 * slope * exact(g), shape), atol=1e-4)
    assert len(programs) == (backend != "reference") * (2 + (shapes[0] != shapes[1]))
    rows = mx.vmap(lambda a: mx.grad(lambda t: op(a, a + 1, t, gain=2, shift=0).sum())(arrays[2]))
    assert_close(rows(g)[0], sum_to(np.full(np.broadcast_shapes((40,), shapes[2]), 2.0), shapes[2]))


def test_inputs_may_be_named_and_promote(backend):
    got = blend(t=0.25, b=mx.array([4, 8]), a=mx.zeros(2, mx.float16), gain=1, shift=0)
    assert (got.dtype, got.tolist()) == (mx.float16, [1, 2])
    assert str(inspect.signature(blend)) == "(a, b, t, *, gain, shift, stream=None)"


@pytest.mark.kernels
def test_a_new_parameter_value_compiles_nothing(programs):
    x = mx.ones(8)
    assert [blend(x, x, x, gain=g, shift=1.0)[0].item() for g in (2, 0.5, -1.0)] == [3, 1.5, 0]
    assert len(set(programs)) == 1


def test_the_most_inputs_fit_the_buffers_of_metal(backend):
    names = tuple("abcdefgh")
    op = mlx_ops.define_map(
        "total",
        inputs=names,
        parameters=("k",),
        msl=f"k * ({' + '.join(names)})",
        derivative=("k",) * 8,
        reference=lambda *x, k: k * sum(x),
    )
    got = pull(lambda *x: op(*x, k=2), [mx.full(9, float(i)) for i in range(8)], mx.ones(9))
    assert [array[8].item() for array in got] == [56] + [2] * 8


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((1, 2), {"gain": 1, "shift": 1}, TypeError, "missing a required argument: 't'"),
        ((1, 2, 3), {"gain": 1}, TypeError, "missing a required .*'shift'"),
        ((1, 2, 3), {"gain": 1, "shift": 1, "bias": 1}, TypeError, "unexpected keyword"),
        ((1, 2, 3), {"gain": mx.array(1), "shift": 1}, TypeError, "gain must be a Python number"),
        ((mx.ones(2), mx.ones(3), 3), {"gain": 1, "shift": 1}, ValueError, "do not broadcast"),
    ],
)
def test_bad_calls(backend, arguments, options, error, message):
    with pytest.raises(error, match=rf"^\[blend\] .*{message}"):
        blend(*arguments, **options)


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
        ({"derivative": 1}, TypeError, "derivative must be a string"),
        ({"derivative": None, "reference": mx.erfinv}, ValueError, "needs a derivative: .* erfinv"),
        ({"inputs": "xy"}, TypeError, "inputs must be a tuple of names"),
        ({"inputs": ()}, ValueError, "1 to 8 inputs"),
        ({"inputs": ("x", "y")}, ValueError, "one expression for each"),
        ({"parameters": ("x",)}, ValueError, "must not repeat"),
        ({"parameters": ("stream",)}, ValueError, "reserved name 'stream'"),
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
