"""linear_divergence."""

import math
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.measure.accuracy import exact
from tests.helpers import assert_close, assert_sums_close, normal, pull
from tests.ops.linear_losses.linear import CLASSES, ROWS, TRAINING, matmuls, problem
from tests.ops.losses.test_divergence import KINDS, SCORING


def teacher(dtype=mx.float32):
    """One that is wider than the student."""
    return normal((*ROWS, 96), dtype, 1.0), normal((CLASSES, 96), dtype, 0.3)


def expected(arrays, g, bias=0, **options):
    """The divergence, and the gradients of its four arrays."""
    hidden, weight, other, other_weight = (exact(a).reshape(-1, a.shape[-1]) for a in arrays)
    value, *slopes = oracle.divergence(
        hidden @ weight.T + bias, other @ other_weight.T + bias, **options
    )
    found = [value.reshape(ROWS)]
    for slope, (h, w) in zip(slopes, ((hidden, weight), (other, other_weight)), strict=True):
        slope = slope * exact(g).reshape(-1, 1)
        found += [(slope @ w).reshape(*ROWS, -1), slope.T @ h]
    return found


@TRAINING
@KINDS
def test_every_gradient(backend, tiling, kind, training):
    hidden, weight, _, g = problem()
    arrays, options = [hidden, weight, *teacher()], {"kind": kind, **SCORING}
    got = pull(partial(mlx_ops.linear_divergence, training=training, **options), arrays, g)
    for have, want in zip(got, expected(arrays, g, **options), strict=True):
        assert_sums_close(have, want, 3e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "js", "beta": 0.8, "softcap": 6.0, "teacher_scale": 0.3, "teacher_softcap": None},
        {"kind": "reverse_kl", "scale": 0.5, "teacher_softcap": 2.0},
    ],
    ids=lambda options: options["kind"],
)
def test_each_side_has_its_own_scale_and_cap(backend, options):
    hidden, weight, _, g = problem()
    arrays = [hidden, weight, *teacher()]
    got = pull(partial(mlx_ops.linear_divergence, training=True, **options), arrays, g)
    for have, want in zip(got, expected(arrays, g, **options), strict=True):
        assert_sums_close(have, want, 3e-5)


@TRAINING
def test_float16_with_a_quantized_teacher(backend, training):
    hidden, weight, _, g = problem(mx.float16)
    other, head = teacher()[0], nn.Linear(96, CLASSES, bias=False)
    head.weight = teacher()[1]
    head = head.to_quantized(32, 4)
    arrays = [hidden, weight, other, mx.dequantize(head.weight, head.scales, head.biases, 32, 4)]
    op = partial(mlx_ops.linear_divergence, training=training)
    got = pull(lambda h: op(h, weight, other, head), [hidden], g / 256)
    for have, want in zip(got, expected(arrays, g / 256), strict=False):
        assert_sums_close(have, want, 2**-7)


@KINDS
def test_whole_tiles_of_classes_may_be_ruled_out(backend, tiling, kind):
    hidden, weight, _, g = problem()
    arrays, bias = [hidden, weight, *teacher()], mx.where(mx.arange(CLASSES) < 200, -math.inf, 0)
    heads = [nn.Linear(1, 1), nn.Linear(1, 1)]
    for head, each in zip(heads, arrays[1::2], strict=True):
        head.weight, head.bias = each, bias
    op = partial(mlx_ops.linear_divergence, kind=kind, training=True)
    got = pull(lambda h: op(h, heads[0], arrays[2], heads[1]), [hidden], g)
    wanted = expected(arrays, g, exact(bias), kind=kind)
    assert_close(got[0], wanted[0])
    assert_sums_close(got[1], wanted[1], 3e-5)


@pytest.mark.lazy
@KINDS
def test_training_makes_each_side_once(backend, kind):
    hidden, weight, _, _ = problem()
    op = partial(mlx_ops.linear_divergence, kind=kind, training=True)
    assert matmuls(mx.value_and_grad(lambda *a: op(*a).sum())(hidden, weight, *teacher())) == 3


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((3, 4), (5, 4)), r"same rows, got \(2, 3\) and \(3, 4\)"),
        (((2, 4), (6, 4)), "same classes, got 5 and 6"),
        (((2, 4), (5, 3)), r"teacher_hidden of shape \(2, 4\) does not match a teacher_head"),
    ],
)
def test_a_teacher_that_does_not_match(backend, shapes, message):
    with pytest.raises(ValueError, match=rf"^\[linear_divergence\] .*{message}"):
        mlx_ops.linear_divergence(mx.ones((2, 3)), mx.ones((5, 3)), *map(mx.ones, shapes))
