"""divergence."""

import math
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from scipy import spatial, special

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.families.check import LAYOUTS
from mlx_ops.families.stock import with_backward
from mlx_ops.measure.accuracy import exact
from mlx_ops.measure.timing import peak_bytes
from tests.helpers import assert_close, differences, normal, pull

KINDS = pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "js"])
SCORING = {"scale": 0.7, "softcap": 6.0}


def check(student, teacher, kind, beta=0.5, **scoring):
    g = normal(student.shape[:-1])
    value, *gradients = pull(
        partial(mlx_ops.divergence, kind=kind, beta=beta, **scoring), [student, teacher], g
    )
    want, *slopes = oracle.divergence(exact(student), exact(teacher), kind, beta, **scoring)
    assert [a.dtype for a in (value, *gradients)] == [mx.float32, student.dtype, teacher.dtype]
    assert_close(value, want, atol=2e-6)
    # Terms cancel where the two sides agree, so the error goes by the probabilities.
    p = sum(oracle.softmax(oracle.scores(exact(x), **scoring)[0]) for x in (student, teacher))
    for gradient, slope in zip(gradients, slopes, strict=True):
        assert_close(
            gradient, slope * exact(g)[..., None], atol=2e-5 * p * abs(exact(g))[..., None]
        )


@KINDS
def test_the_oracle_agrees_with_scipy(kind):
    sides = [exact(normal((3, 7), seed=seed)) for seed in (0, 1)]
    s, t = (special.softmax(side, -1) for side in sides)
    want = {
        "forward_kl": special.rel_entr(t, s).sum(-1),
        "reverse_kl": special.rel_entr(s, t).sum(-1),
        "js": spatial.distance.jensenshannon(s, t, axis=-1) ** 2,
    }
    assert np.allclose(oracle.divergence(*sides, kind)[0], want[kind])
    slopes = differences(lambda *x: oracle.divergence(*x, kind, **SCORING)[0].sum(), sides)
    assert np.allclose(oracle.divergence(*sides, kind, **SCORING)[1:], slopes, atol=1e-7)


@KINDS
@pytest.mark.parametrize("shape", [(1,), (9, 301), (40, 5001), (2, 70001)], ids=str)
def test_values_and_gradients(backend, kind, shape):
    check(normal(shape, mx.bfloat16), normal(shape, mx.bfloat16, seed=1), kind)


@KINDS
def test_a_scale_a_cap_and_two_types(backend, kind):
    check(normal((2, 3, 301), mx.float16), normal((2, 3, 301), seed=1), kind, **SCORING)


@pytest.mark.parametrize("beta", [0.02, 0.9])
def test_an_uneven_mixture(backend, beta):
    student, teacher = normal((9, 301)), normal((9, 301), seed=1)
    student[0, 5:] = teacher[1, 5:] = -math.inf
    s, t = (special.softmax(exact(side), -1) for side in (student, teacher))
    parts = [special.rel_entr(side, beta * t + (1 - beta) * s).sum(-1) for side in (t, s)]
    op = partial(mlx_ops.divergence, kind="js", beta=beta)
    assert_close(op(student, teacher), beta * parts[0] + (1 - beta) * parts[1], atol=2e-6)
    assert_close(op(student, student), np.zeros(9), atol=1e-15)
    check(student[2:], teacher[2:], "js", beta=beta)


@pytest.mark.parametrize("beta", [0, 1, -0.5, math.nan])
def test_a_share_outside_the_mixture(beta):
    with pytest.raises(ValueError, match=r"^\[divergence\] beta must lie strictly between"):
        mlx_ops.divergence(mx.ones(3), mx.ones(3), kind="js", beta=beta)


@KINDS
@pytest.mark.parametrize("columns", [5, 4099])
def test_hidden_classes_and_far_apart_logits(backend, kind, columns):
    student, teacher = normal((3, columns)), normal((3, columns), seed=1)
    student[0, :-2] = teacher[0, :-2] = -math.inf
    student[1] += 1e6
    teacher[2] -= 1e6
    check(student, teacher, kind)


def test_a_class_that_only_one_side_rules_out(backend):
    full, cut = mx.array([0.0, 0.0]), mx.array([0.0, -math.inf])
    assert_close(mlx_ops.divergence(full, cut), math.log(2))
    assert_close(mlx_ops.divergence(full, cut, kind="reverse_kl"), math.inf)
    check(cut, cut[::-1], "js")


@KINDS
def test_equal_sides_give_exactly_zero(backend, kind):
    x = normal((9, 301), mx.bfloat16)
    assert_close(mlx_ops.divergence(x, x, kind=kind), np.zeros(9))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    check(LAYOUTS[layout](normal), normal((24, 6), seed=1).T, "forward_kl")


def test_another_axis_and_no_rows(backend):
    x, y = normal((5, 3)), normal((5, 3), seed=1)
    assert_close(
        mlx_ops.divergence(x, y, 0), oracle.divergence(exact(x).T, exact(y).T)[0], atol=1e-6
    )
    assert mlx_ops.divergence(x[:0], y[:0], kind="js").shape == (0,)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["forward_kl", "js", None])
def test_nothing_is_held_beyond_the_gradient(backend, kind):
    x = mx.random.normal((256, 50000), mx.bfloat16)
    op = partial(mlx_ops.divergence, teacher=-x, kind=kind) if kind else mlx_ops.entropy
    mx.eval(op(x))
    assert peak_bytes(with_backward(op), [mx.ones(256), x]) < 1.02 * x.nbytes


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"teacher": mx.zeros(3)}, ValueError, r"one shape, got \(2, 3\) and \(3,\)"),
        ({"teacher": mx.ones((2, 3)) * 1j}, TypeError, "teacher must be real"),
        ({"kind": "kl"}, ValueError, "kind must be one of"),
        ({"scale": math.nan}, ValueError, "scale"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    with pytest.raises(error, match=rf"^\[divergence\] .*{message}"):
        mlx_ops.divergence(**{"student": mx.ones((2, 3)), "teacher": mx.ones((2, 3))} | change)
