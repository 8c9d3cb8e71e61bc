"""Plants faults that spare an array's largest values, and sees the suite's checks fail."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families.experts import layers
from mlx_ops.ops.linear_losses import gradients
from tests.helpers import normal
from tests.ops.experts import test_experts
from tests.ops.linear_losses import test_cross_entropy as test_linear_cross_entropy
from tests.ops.losses import test_cross_entropy
from tests.ops.recurrent import test_gated_delta
from tests.rows import OPS, check_row_op


def losing_small_gradients(op, fraction):
    """`op`, with the smallest `fraction` of its first gradient set to zero."""
    identity = mx.custom_function(lambda x: x)

    @identity.vjp
    def lose(_, gradient, __):
        size = mx.abs(gradient).astype(mx.float32)
        return mx.where(size > float(np.quantile(np.array(size), fraction)), gradient, 0)

    return lambda x, *arguments, **options: op(identity(x), *arguments, **options)


@pytest.mark.parametrize("fraction", [0.989, 0.01])
def test_a_cross_entropy_gradient_without_its_small_elements(monkeypatch, fraction):
    problem = normal((4, 70001), mx.bfloat16), test_cross_entropy.labels((4,), 70001)
    test_cross_entropy.check(*problem)
    faulty = losing_small_gradients(mlx_ops.cross_entropy, fraction)
    monkeypatch.setattr(mlx_ops, "cross_entropy", faulty)
    with pytest.raises(AssertionError, match="of 280004 are wrong"):
        test_cross_entropy.check(*problem)


@pytest.mark.parametrize("op", OPS)
def test_a_softmax_gradient_without_its_small_elements(monkeypatch, op):
    monkeypatch.setattr(mlx_ops, op, losing_small_gradients(getattr(mlx_ops, op), 0.01))
    with pytest.raises(AssertionError, match="are wrong"):
        check_row_op(op, normal((4, 5000), mx.bfloat16))


@pytest.mark.parametrize("along", test_linear_cross_entropy.MANY_TILES)
def test_tiles_that_add_up_in_a_half_type(monkeypatch, along):
    def accumulate(total, part, only=False):
        return part if total is None else total + part

    monkeypatch.setattr(gradients, "accumulate", accumulate)
    with pytest.raises(AssertionError, match="are wrong"):
        test_linear_cross_entropy.check_many_tiles(
            monkeypatch, *test_linear_cross_entropy.MANY_TILES[along]
        )


def with_gradient(x, change):
    identity = mx.custom_function(lambda x: x)
    identity.vjp(lambda _, gradient, __: change(gradient).astype(x.dtype))
    return identity(x)


# Each changes the gradient of the first input, whose second axis counts tokens.
SMALL_FAULTS = {
    "a hundredth too large": lambda g: g.astype(mx.float32) * 1.01,
    "one token a fifth too small": lambda g: g.astype(mx.float32).at[:, 17].multiply(0.8),
}


@pytest.mark.parametrize("fault", SMALL_FAULTS)
def test_a_small_fault_of_the_recurrence_in_bfloat16(fault):
    def faulty(q, *others):
        return mlx_ops.gated_delta_update(with_gradient(q, SMALL_FAULTS[fault]), *others)

    with pytest.raises(AssertionError, match=r"are wrong|biased"):
        test_gated_delta.check(test_gated_delta.made(70, dtype=mx.bfloat16), faulty)


@pytest.mark.kernels
@pytest.mark.parametrize("fault", SMALL_FAULTS)
def test_a_small_fault_of_the_experts_in_bfloat16(backend, monkeypatch, fault):
    sizes, ours = test_experts.SIZES, layers.ours
    problem = layers.random_projections(sizes, mx.bfloat16), layers.random_choices(20, sizes)[None]
    test_experts.check(*problem, mx.bfloat16)
    monkeypatch.setattr(
        layers,
        "ours",
        lambda x, *rest, **k: ours(with_gradient(x, SMALL_FAULTS[fault]), *rest, **k),
    )
    with pytest.raises(AssertionError, match=r"are wrong|biased"):
        test_experts.check(*problem, mx.bfloat16)
