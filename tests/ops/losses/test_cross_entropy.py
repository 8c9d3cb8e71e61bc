"""cross_entropy."""

import itertools
import math
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.families.check import LAYOUTS
from mlx_ops.measure.accuracy import exact
from tests.helpers import (
    FLOATS,
    assert_close,
    assert_sums_close,
    differences,
    normal,
    on_two_ranks,
    pull,
)
from tests.rows import score_error

CHOICES = {"softcap": 4.0, "label_smoothing": 0.1, "z_loss": 0.01, "ignore_index": 2}
COMBINATIONS = [dict(some) for n in range(5) for some in itertools.combinations(CHOICES.items(), n)]


def labels(shape, classes, dtype=mx.int32):
    targets = np.random.default_rng(0).integers(0, classes, shape)
    targets.flat[:3] = [0, classes - 1, min(2, classes - 1)][: targets.size]
    return mx.array(targets).astype(dtype)


def assert_gradient(gradient, logits, targets, g, **options):
    """Each element is a probability less its target, so its error is the probability's."""
    x, g, cap = exact(logits), exact(g)[..., None], options.get("softcap")
    _, slope = oracle.cross_entropy(x, exact(targets), **options)
    z, derivative = oracle.scores(x, softcap=cap)
    error = score_error(z, oracle.logsumexp(z)[..., None], logits.dtype, cap)
    assert_close(gradient, slope * g, atol=2 * error * oracle.softmax(z) * np.abs(derivative * g))


def check(logits, targets, **options):
    g = normal(logits.shape[:-1], seed=4)
    loss, gradient = pull(lambda x: mlx_ops.cross_entropy(x, targets, **options), [logits], g)
    want, _ = oracle.cross_entropy(exact(logits), exact(targets), **options)
    assert (loss.dtype, gradient.dtype) == (mx.float32, logits.dtype)
    assert_close(loss, want, atol=2e-6)
    assert_gradient(gradient, logits, targets, g, **options)


def test_the_oracle_agrees_with_differences():
    x, targets = normal((4, 5)), exact(labels((4,), 5))
    (want,) = differences(lambda x: oracle.cross_entropy(x, targets, **CHOICES)[0].sum(), [x])
    np.testing.assert_allclose(
        oracle.cross_entropy(exact(x), targets, **CHOICES)[1], want, atol=1e-8
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_combination_of_options(backend, dtype):
    for options in COMBINATIONS:
        check(normal((3, 4, 101), dtype), labels((3, 4), 101), **options)


@pytest.mark.parametrize("shape", [(9, 5003), (3, 70001)], ids=str)
def test_large_vocabularies(backend, shape):
    check(normal(shape, mx.bfloat16), labels(shape[:1], shape[1]), **CHOICES)
    check(normal(shape), mx.softmax(normal(shape, seed=1), -1), label_smoothing=0.1)


def test_probabilities(backend):
    x, targets = normal((8, 21)), mx.softmax(normal((8, 21), seed=1), -1)
    for options in COMBINATIONS:
        if "ignore_index" not in options:
            check(x, targets, **options)
    got = mx.grad(
        lambda t: mlx_ops.cross_entropy(x, t, label_smoothing=0.1, softcap=4.0, reduction="sum")
    )(targets)
    assert_close(got, -0.9 * oracle.scores(exact(x), softcap=4.0)[0])


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("soft", [False, True])
def test_drop_in(backend, reduction, axis, soft):
    x = normal((4, 5, 6))
    rows = mx.sum(x, axis).shape
    targets = mx.softmax(normal(x.shape, seed=1), axis) if soft else labels(rows, x.shape[axis])
    arguments = (x, targets, mx.abs(normal(rows)), axis, 0.2, reduction)
    assert_close(mlx_ops.cross_entropy(*arguments), nn.losses.cross_entropy(*arguments))


@pytest.mark.parametrize("dtype", [mx.uint8, mx.int64, mx.uint32], ids=str)
def test_target_types(backend, dtype):
    check(normal((8, 40)), labels((8,), 40, dtype), ignore_index=-100)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    check(LAYOUTS[layout](normal), labels((12,), 24)[::-2])


def test_one_row_one_class_and_no_rows(backend):
    check(normal((5,)), mx.array(3))
    assert mlx_ops.cross_entropy(normal((8, 1)), mx.zeros(8, mx.int32)).tolist() == [0] * 8
    check(mx.zeros((0, 5)), mx.zeros((0,), mx.int32))
    assert (
        mlx_ops.cross_entropy(mx.zeros((0, 5)), mx.zeros((0,), mx.int32), reduction="mean").item()
        == 0
    )


def test_each_row_has_its_own_cotangent(backend):
    x, targets, weights = normal((3, 9)), labels((3,), 9), mx.array([0.0, 1.0, 2.0])
    got = mx.grad(lambda x: mlx_ops.cross_entropy(x, targets, weights, reduction="sum"))(x)
    assert_gradient(got, x, targets, weights)


def test_ignored_rows_are_exactly_zero_even_with_nan(backend):
    x, targets = normal((8, 50)), mx.array([1, -100, 2, -100, 3, 4, 5, 6])
    x[1], x[3, 4] = math.nan, math.inf
    options = CHOICES | {"ignore_index": -100}
    loss, gradient = pull(lambda x: mlx_ops.cross_entropy(x, targets, **options), [x], mx.ones(8))
    assert not loss[1:4:2].any()
    assert not gradient[1:4:2].any()
    assert_close(
        mlx_ops.cross_entropy(x, targets, reduction="mean", **options), exact(loss).sum() / 6
    )

    nothing = mx.full((8,), -100)
    mean, gradient = mx.value_and_grad(
        lambda x: mlx_ops.cross_entropy(x, nothing, reduction="mean", **options)
    )(x)
    assert mean.item() == 0
    assert not gradient.any()


def test_a_target_out_of_range_spoils_its_own_row(backend):
    targets = mx.array([-100, -1, 50, 2**40 + 1, -(2**63), 1, 2, 49], mx.int64)
    loss, gradient = pull(
        lambda x: mlx_ops.cross_entropy(x, targets), [normal((8, 50))], mx.ones(8)
    )
    assert (
        mx.isnan(loss).tolist() == mx.isnan(gradient).any(-1).tolist() == [True] * 5 + [False] * 3
    )


@pytest.mark.parametrize("ignored", [-100, -1, -2])
def test_a_huge_unsigned_target_is_out_of_range_and_never_ignored(backend, ignored):
    targets = mx.array(np.array([2**64 + ignored, 2**63, 2**64 - 3, 1], np.uint64))
    x, head = normal((4, 5)), normal((7, 5))
    for loss in (
        mlx_ops.cross_entropy(x, targets, ignore_index=ignored),
        mlx_ops.linear_cross_entropy(x, head, targets, ignore_index=ignored),
    ):
        assert mx.isnan(loss).tolist() == [True, True, True, False]


def test_extreme_logits(backend):
    x = mx.array([[1e8, 1e8, -math.inf], [0, 0, -math.inf]] * 4)
    assert_close(mlx_ops.cross_entropy(x, mx.array([0, 2] * 4)), [math.log(2), math.inf] * 4)
    assert_close(
        mlx_ops.cross_entropy(x[:, :2], mx.zeros(8, mx.int32), label_smoothing=0.1),
        [math.log(2)] * 8,
    )
    check(x[1::2], mx.array([[0.5, 0.5, 0]] * 4))


def test_integer_targets_that_depend_on_the_logits(backend):
    x = normal((8, 9))
    got = mx.grad(lambda x: mlx_ops.cross_entropy(x, mx.argmax(x, -1), reduction="sum"))(x)
    assert_gradient(got, x, mx.argmax(x, -1), mx.ones(8))


@pytest.mark.slow
def test_a_vocabulary_split_over_two_ranks(backend, request, tmp_path):
    port = {"reference": 32400, "emulator": 32410, "gpu": 32420}[backend]
    rank = [sys.executable, "-m", "tests.ops.losses.two_ranks", backend]
    done = on_two_ranks([*rank, request.config.cache.mkdir("emulator"), tmp_path], port)

    assert (tmp_path / "1.npz").exists(), done.stdout + done.stderr
    first, second = (mx.load(str(tmp_path / f"{rank}.npz")) for rank in (0, 1))
    for kind, options in [("indices", CHOICES), ("probabilities", {"softcap": 4.0})]:
        loss, _ = oracle.cross_entropy(exact(first["logits"]), exact(first[kind]), **options)
        assert_close(first[f"{kind} loss"], loss)
        assert_close(second[f"{kind} loss"], loss)
        gradient = mx.concatenate([found[f"{kind} gradient"] for found in (first, second)], -1)
        assert_gradient(gradient, first["logits"], first[kind], mx.arange(8.0), **options)

    hidden, head, targets = (exact(first[name]) for name in ("hidden", "head", "indices"))
    loss, slope = oracle.cross_entropy(hidden @ head.T, targets)
    pairs = np.stack([targets, 69 - targets], -1).astype(int)
    for rank, mine in ((first, slice(35)), (second, slice(35, None))):
        for training, (i, want) in itertools.product(
            (False, True), enumerate((loss.sum(), slope @ head, slope.T[mine] @ hidden))
        ):
            assert_sums_close(rank[f"{training} {i}"], want)
        logprobs = np.take_along_axis(oracle.log_softmax(hidden @ head.T), pairs, -1)
        assert_close(rank["logprobs"], logprobs)
        assert_close(rank["entropy"], oracle.entropy(hidden @ head.T)[0])


@pytest.mark.parametrize("scale", [0.25, -3.0, 0.0])
@pytest.mark.parametrize("options", [{}, CHOICES], ids=["plain", "all options"])
def test_a_scale_comes_before_the_cap(backend, scale, options):
    x, targets, g = normal((6, 300), std=1.0), labels((6,), 300), normal((6,))
    got = pull(lambda x: mlx_ops.cross_entropy(x, targets, scale=scale, **options), [x], g)
    loss, slope = oracle.cross_entropy(exact(x), exact(targets), scale=scale, **options)
    assert_close(got[0], loss)
    assert_close(got[1], slope * exact(g)[:, None], atol=1e-7)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"targets": mx.zeros(3, mx.int32)}, ValueError, r"shape \(2,\).* got \(3,\)"),
        (
            {"targets": mx.zeros((2, 1), mx.int32)},
            ValueError,
            r"\(2, 3\) for probabilities, got \(2, 1\)",
        ),
        ({"targets": mx.zeros(2)}, TypeError, "must be integers"),
        ({"targets": mx.zeros((2, 3)), "ignore_index": 0}, ValueError, "needs class indices"),
        ({"logits": mx.zeros((2, 0))}, ValueError, "at least one class"),
        ({"weights": mx.ones(3)}, ValueError, r"weights must have shape \(2,\)"),
        ({"weights": mx.array([1j, 1])}, TypeError, "weights must be real"),
        ({"axis": 2}, ValueError, "out of range"),
        ({"label_smoothing": 1.0}, ValueError, "label_smoothing"),
        ({"reduction": "avg"}, ValueError, "'none', 'mean', 'sum'"),
        ({"z_loss": -1}, ValueError, "z_loss"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index"),
        ({"group": 2}, TypeError, "group"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    with pytest.raises(error, match=rf"^\[cross_entropy\] .*{message}"):
        mlx_ops.cross_entropy(
            **{"logits": mx.ones((2, 3)), "targets": mx.zeros(2, mx.int32)} | change
        )
