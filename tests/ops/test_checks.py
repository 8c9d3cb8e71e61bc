"""Arguments that are not MLX arrays."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families import oracle
from tests.helpers import assert_close, assert_sums_close

X = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
KEEP, TARGETS = np.tri(8, dtype=bool), np.arange(8, dtype=np.int32)
VIEWS = {
    "plain": lambda a: a,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "column-major": np.asfortranarray,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_numpy_arrays_are_taken_everywhere(backend, view):
    x, keep, targets, wide = view(X), view(KEEP), view(TARGETS), X.astype(float)
    assert_close(mlx_ops.exp(x), np.exp(wide))
    assert_close(mlx_ops.exp(view(X[0, :1])), np.exp(wide[0, :1]))
    assert_close(mlx_ops.swiglu(x, x), oracle.MAPS["silu"][0](wide) * wide)
    z = np.where(KEEP, wide, -np.inf)
    assert_close(mlx_ops.softmax(x, -1, mask=keep), oracle.softmax(z))
    assert_close(mlx_ops.softmax(x, -1, mask=x), oracle.softmax(2 * wide))
    state = mlx_ops.SoftmaxState(x[0], view(np.zeros(8, np.float32)))
    assert_close(mlx_ops.softmax_step(x, state, mask=keep)[2].max, z.max(-1))
    q = x[None, None]
    want = oracle.attention(*[wide[None, None]] * 3, scale=0.5, mask=KEEP)
    assert_sums_close(mlx_ops.attention(q, q, q, scale=0.5, mask=keep), want)
    want = oracle.cross_entropy(wide, TARGETS)[0]
    assert_close(mlx_ops.cross_entropy(x, targets, x[0]), want * wide[0])
    want = oracle.cross_entropy(wide @ wide.T, TARGETS)[0]
    assert_close(mlx_ops.linear_cross_entropy(x, x, targets), want, atol=1e-5)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.array(["a"]), TypeError, "must hold numbers"),
        (np.array([None]), TypeError, "must hold numbers"),
        (np.array([1], "timedelta64[s]"), TypeError, "must hold numbers"),
        (2**70, ValueError, "must fit in int64"),
    ],
    ids=["strings", "objects", "durations", "a huge int"],
)
def test_what_mlx_cannot_hold_is_refused_by_name(value, error, message):
    with pytest.raises(error, match=rf"^\[exp\] the input {message}"):
        mlx_ops.exp(value)


def test_a_cotangent_of_another_type(backend):
    x = mx.array(X).astype(mx.bfloat16)
    for op in (mlx_ops.exp, mlx_ops.log_softmax):
        gradients = [mx.vjp(op, [x], [mx.ones((8, 8), t)])[1][0] for t in (mx.float32, x.dtype)]
        assert mx.array_equal(*gradients)
