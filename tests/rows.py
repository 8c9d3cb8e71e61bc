"""Checks one call of a softmax-family op, value and gradients, against float64."""

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops._selfcheck import oracle
from mlx_ops._selfcheck.oracle import exact, numpy_options
from tests.helpers import TOLERANCE, assert_close, normal, pull

OPS = ("softmax", "log_softmax", "logsumexp")


def sum_to(gradient, shape):
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(tuple(d for d, size in enumerate(shape) if size == 1), keepdims=True)


def assert_gradient(got, want, size):
    """A gradient may cancel, so float32 noise is relative to the `size` of its terms."""
    assert got.shape == want.shape
    np.testing.assert_allclose(
        exact(got),
        want,
        rtol=TOLERANCE[got.dtype],
        atol=1e-5 * size + 6e-8 * (got.dtype == mx.float16),
    )


def check_row_op(op, x, axis=-1, cotangent=None, dtype=None, **options):
    moving = {k: v for k, v in options.items() if isinstance(v, mx.array) and v.dtype != mx.bool_}
    scoring = numpy_options(options)
    sinks = {"sinks": scoring.pop("sinks")} if "sinks" in scoring else {}
    axes = tuple(axis) if isinstance(axis, list) else axis
    z, slope = oracle.scores(exact(x), **scoring)
    want = getattr(oracle, op)(z, axes, **sinks)

    def call(x, *rest):
        return getattr(mlx_ops, op)(
            x, axis, dtype=dtype, **options | dict(zip(moving, rest, strict=True))
        )

    g = normal(want.shape, dtype or x.dtype, 1.0, seed=9) if cotangent is None else cotangent
    got, to_x, *to_rest = pull(call, [x, *moving.values()], g)
    assert (got.dtype, to_x.dtype) == (dtype or x.dtype, x.dtype)
    assert_close(got, want)

    g = exact(g)
    if op == "log_softmax":  # hidden results are constants
        g = np.where(
            np.isinf(z).all(axes, keepdims=True) if "mask" in moving else np.isinf(z), 0, g
        )
    to_z = oracle.row_gradient(op, z, g, axes, **sinks)
    size = np.abs(oracle.softmax(z, axes) * g if op == "softmax" else g).max(initial=0)
    assert_gradient(to_x, to_z * slope, size * np.abs(slope).max(initial=0))
    for (name, array), gradient in zip(moving.items(), to_rest, strict=True):
        assert gradient.dtype == array.dtype
        assert_gradient(
            gradient, sum_to(to_z if name == "mask" else -to_z.sum(-1), array.shape), size
        )
