"""linear_logprobs."""

import math
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.measure.accuracy import exact
from tests.helpers import assert_close, assert_sums_close, normal
from tests.ops.linear_losses.linear import CLASSES, FEATURES, ROWS, TRAINING, matmuls, problem
from tests.ops.losses.test_cross_entropy import labels

SCORING = {"scale": 0.7, "softcap": 4.0}


def expected(hidden, weight, targets, g, to_entropy):
    """The two results and the two gradients, where -100 is ignored."""
    hidden, weight = exact(hidden).reshape(-1, FEATURES), exact(weight)
    logits, columns = hidden @ weight.T, exact(targets).reshape(len(hidden), -1).T
    each = [oracle.cross_entropy(logits, c, ignore_index=-100, **SCORING) for c in columns]
    kept, (entropy, slope) = (columns != -100).any(0), oracle.entropy(logits, **SCORING)
    slope = slope * (kept * exact(to_entropy).ravel())[:, None]
    for (_, part), cotangent in zip(each, exact(g).reshape(len(hidden), -1).T, strict=True):
        slope = slope - part * cotangent[:, None]
    logprobs = -np.stack([loss for loss, _ in each], -1).reshape(targets.shape)
    return (
        logprobs,
        (entropy * kept).reshape(ROWS),
        (slope @ weight).reshape(*ROWS, -1),
        slope.T @ hidden,
    )


@TRAINING
@pytest.mark.parametrize("each", [(), (1,), (5,)], ids=str)
@pytest.mark.parametrize("entropy", ["absent", "only reported", "differentiated"])
def test_values_and_gradients(backend, tiling, training, each, entropy):
    hidden, weight, _, _ = problem()
    targets, g = labels((*ROWS, *each), CLASSES), normal((*ROWS, *each))
    targets[1, 3] = -100
    if each == (5,):
        targets[0, 0, :2], targets[0, 1, 4] = 7, -100  # A class twice, and one ignored of five.
    to_entropy = normal(ROWS, seed=1) * (entropy == "differentiated")
    wanted = expected(hidden, weight, targets, g, to_entropy)
    hidden[1, 3] = math.nan

    def loss(hidden, weight):
        op = partial(mlx_ops.linear_logprobs, ignore_index=-100, training=training, **SCORING)
        found = op(hidden, weight, targets, return_entropy=entropy != "absent")
        found = [found] if entropy == "absent" else found
        total = (found[0] * g).sum()
        return total + (
            found[1] * to_entropy
        ).sum() if entropy == "differentiated" else total, found

    (_, results), gradients = mx.value_and_grad(loss, (0, 1))(hidden, weight)
    for have, want in zip(results, wanted, strict=False):
        assert_close(have, want)
    for have, want in zip(gradients, wanted[2:], strict=True):
        assert_sums_close(have, want, 2e-5)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_several_targets_in_half_types(backend, dtype):
    hidden, weight, _, _ = problem(dtype)
    targets, g = labels((*ROWS, 3), CLASSES), normal((*ROWS, 3), std=1e-3)
    op = partial(mlx_ops.linear_logprobs, head=weight, targets=targets, **SCORING)
    got = [each[0] for each in mx.vjp(op, [hidden], [g])]
    for have, want in zip(
        got, expected(hidden, weight, targets, g, mx.zeros(ROWS))[::2], strict=True
    ):
        assert_sums_close(have, want, 8 * mx.finfo(dtype).eps)


@pytest.mark.parametrize("each", [(), (2,)], ids=str)
def test_a_target_that_is_no_class_gives_nan(backend, each):
    hidden, weight, _, _ = problem()
    targets = labels((*ROWS, *each), CLASSES)
    targets[(0, 5, 1)[: targets.ndim]] = CLASSES
    got = mlx_ops.linear_logprobs(hidden, weight, targets)
    assert mx.array_equal(mx.isnan(got), targets == CLASSES)


@pytest.mark.lazy
def test_reporting_the_entropy_costs_no_matmul(backend):
    hidden, weight, targets, _ = problem()

    def loss(hidden):
        op = partial(mlx_ops.linear_logprobs, return_entropy=True, training=True)
        logprobs, entropy = op(hidden, weight, targets)
        return mx.exp(logprobs).sum(), entropy

    assert matmuls(mx.value_and_grad(loss)(hidden)) == 2


def test_no_rows(backend):
    found = mlx_ops.linear_logprobs(mx.zeros((0, 3)), mx.ones((5, 3)), mx.zeros((0, 2), mx.int32))
    assert found.shape == (0, 2)


@pytest.mark.parametrize(
    ("targets", "error", "message"),
    [
        (mx.zeros(3, mx.int32), ValueError, r"shape \(2,\)"),
        (mx.zeros((3, 4), mx.int32), ValueError, r"shape \(2, 4\)"),
        (mx.zeros(2), TypeError, "integers"),
    ],
)
def test_bad_targets(backend, targets, error, message):
    with pytest.raises(error, match=rf"^\[linear_logprobs\] .*{message}"):
        mlx_ops.linear_logprobs(mx.ones((2, 3)), mx.ones((5, 3)), targets)
