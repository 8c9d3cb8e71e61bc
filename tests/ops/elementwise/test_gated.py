"""swiglu and geglu."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families.oracle import MAPS
from mlx_ops.measure.accuracy import exact
from tests.helpers import FLOATS, assert_close, normal, pull
from tests.rows import sum_to

GATED = {"swiglu": "silu", "geglu": "gelu_approx"}
TINY = 1e-33  # Below this an activation may have been a denormal on the way.


def check(op, gate, x):
    value, slope = (f(exact(gate)) for f in MAPS[GATED[op]])
    want = value * exact(x)
    g = normal(want.shape, mx.result_type(gate, x), seed=5)
    got, to_gate, to_x = pull(getattr(mlx_ops, op), [gate, x], g)
    assert (got.dtype, to_gate.dtype, to_x.dtype) == (g.dtype, gate.dtype, x.dtype)
    assert_close(got, want, atol=TINY)
    # The activation's derivative crosses zero near -1, and a broadcast adds terms of either sign.
    terms = np.abs(exact(g) * exact(x)) * (np.abs(slope) + (np.abs(exact(gate)) < 4))
    want_gate, want_x = exact(g) * exact(x) * slope, exact(g) * value
    assert_close(
        to_gate, sum_to(want_gate, gate.shape), atol=TINY + 1e-6 * sum_to(terms, gate.shape)
    )
    assert_close(to_x, sum_to(want_x, x.shape), atol=TINY + 1e-6 * sum_to(np.abs(want_x), x.shape))


@pytest.mark.parametrize("op", GATED)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_values_and_gradients(backend, op, dtype):
    check(op, normal((7, 1301), dtype), normal((7, 1301), dtype, seed=1))
    check(op, *mx.split(normal((7, 96), dtype, 20.0), 2, -1))


@pytest.mark.parametrize(
    "shapes", [((5, 16), (16,)), ((5, 1), (1, 13)), ((), (3, 8)), ((0, 3), (3,))], ids=str
)
def test_broadcasting(backend, shapes):
    check("swiglu", normal(shapes[0]), normal(shapes[1], seed=1))


def test_types_promote(backend):
    check("geglu", normal((40,), mx.bfloat16), normal((40,)))
    assert mlx_ops.swiglu(mx.ones(9, mx.float16), 2.0).dtype == mx.float16
    assert mlx_ops.swiglu(mx.arange(9), mx.arange(9)).dtype == mx.float32


@pytest.mark.kernels
def test_one_kernel_gives_both_gradients(programs):
    check("swiglu", normal((40,)), normal((40,), seed=1))
    assert [program.name for program in programs] == ["swiglu", "swiglu_backward"]


def test_shapes_must_broadcast(backend):
    with pytest.raises(ValueError, match=r"\[geglu\] gate of shape \(2, 3\) and x of shape \(4,\)"):
        mlx_ops.geglu(mx.ones((2, 3)), mx.ones(4))
