"""swiglu and geglu."""

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops._selfcheck.oracle import MAPS, exact
from tests.helpers import FLOATS, assert_close, normal, pull
from tests.rows import sum_to

GATED = {"swiglu": "silu", "geglu": "gelu_approx"}


def check(op, gate, x):
    value, slope = (f(exact(gate)) for f in MAPS[GATED[op]])
    want = value * exact(x)
    g = normal(want.shape, mx.result_type(gate, x), seed=5)
    got, to_gate, to_x = pull(getattr(mlx_ops, op), [gate, x], g)
    assert (got.dtype, to_gate.dtype, to_x.dtype) == (g.dtype, gate.dtype, x.dtype)
    assert_close(got, want)
    assert_close(to_gate, sum_to(exact(g) * exact(x) * slope, gate.shape))
    assert_close(to_x, sum_to(exact(g) * value, x.shape))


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
