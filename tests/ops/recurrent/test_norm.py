"""The norm of each head, against its formula in float64."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_ops.families.recurrent import oracle
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.recurrent import norm
from mlx_ops.runtime.backends import context_of
from tests.helpers import assert_close, differences, normal, pull


def test_the_oracles_gradients_are_those_of_its_formula():
    g, *inputs = (exact(normal(s, seed=k)) for k, s in enumerate([(3, 4)] * 3 + [(4,)]))
    wanted = differences(lambda *a: np.vdot(oracle.head_norm(g, *a, 0.1, 2.0)[0], g), inputs)
    for have, want in zip(oracle.head_norm(g, *inputs, 0.1, 2.0)[1:], wanted, strict=True):
        np.testing.assert_allclose(have, want, atol=1e-6)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("shape", "dtype", "gated"),
    [
        ((2, 5, 3, 128), mx.bfloat16, True),
        ((2, 5, 3, 128), mx.bfloat16, False),
        ((37, 192), mx.float16, True),
        ((3, 2, 20), mx.float32, True),
        ((7, 576), mx.bfloat16, False),
        ((3, 2, 2560), mx.float32, True),
    ],
)
def test_values_and_gradients_on_views(backend, shape, dtype, gated):
    g, gate = (normal(shape, dtype, seed=k) for k in (1, 2))
    x, weight = normal((*shape[:-1], shape[-1] + 9), dtype)[..., 1:-8], normal(shape[-1:], dtype)
    a = {"x": x} | ({"gate": mx.contiguous(gate.T).T, "weight": weight[::-1]} if gated else {})
    context = context_of(None)
    assert norm.supports(context, a)
    got = pull(
        lambda *x: norm.head_norm(context, dict(zip(a, x, strict=True)), 0.1, 0.5), a.values(), g
    )
    wanted = oracle.head_norm(*map(exact, (g, *a.values())), *[None] * (3 - len(a)), 0.1, 0.5)
    for have, want in zip(got, wanted, strict=True):
        assert_close(have, want, atol=2e-5)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "arrays",
    [
        {"x": mx.zeros((2, 8200), mx.bfloat16)},
        {"x": mx.zeros((2, 6))},
        {"x": mx.zeros((2, 8)), "gate": mx.zeros((1, 8))},
        {"x": mx.zeros((2, 8), mx.bfloat16), "weight": mx.zeros(8)},
    ],
)
def test_what_the_kernel_does_not_take(backend, arrays):
    assert not norm.supports(context_of(None), arrays)
