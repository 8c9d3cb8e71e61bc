"""Checks one call of a softmax-family op, value and gradients, against float64."""

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.families.oracle import numpy_options
from mlx_ops.measure.accuracy import exact
from tests.helpers import assert_close, normal, pull

OPS = ("softmax", "log_softmax", "logsumexp")


def sum_to(gradient, shape):
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(tuple(d for d, size in enumerate(shape) if size == 1), keepdims=True)


def score_error(z, logsumexp, dtype, softcap):
    """How far each of `z - logsumexp` may be off, as a result of float32 arithmetic."""
    sizes = np.nan_to_num(np.abs(z), posinf=0) + np.nan_to_num(np.abs(logsumexp), posinf=0)
    if dtype == mx.float64:
        return 1e-14 * (1 + sizes)
    return 1e-6 + 2.4e-7 * sizes + 4e-5 * (softcap is not None and dtype.size == 2)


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
    logsumexp = oracle.logsumexp(z, axes)
    kept = np.shape(z.sum(axes, keepdims=True))
    error = score_error(z, np.reshape(logsumexp, kept), x.dtype, options.get("softcap"))
    p = oracle.softmax(z, axes, **sinks)
    allowed = {"softmax": error * p, "log_softmax": error}.get(op)
    if op == "logsumexp":
        allowed = np.sum(error * p, axes)
    assert_close(got, want, atol=allowed)

    g = exact(g)
    if op == "log_softmax":  # hidden results are constants
        g = np.where(
            np.isinf(z).all(axes, keepdims=True) if "mask" in moving else np.isinf(z), 0, g
        )
    to_z = oracle.row_gradient(op, z, g, axes, **sinks)
    # A gradient may cancel, so its error is relative to the size of its terms.
    size = np.abs(g)
    if op == "softmax":
        terms = p * (size + np.sum(p * size, axes, keepdims=True))
    elif op == "log_softmax":
        terms = size + p * np.sum(size, axes, keepdims=True)
    else:
        terms = p * size.reshape(kept)
    allowed = 2 * error * terms + 1e-36  # A probability may be flushed before it is multiplied.
    assert_close(to_x, to_z * slope, atol=allowed * np.abs(slope))
    for (name, array), gradient in zip(moving.items(), to_rest, strict=True):
        assert gradient.dtype == array.dtype
        wanted, atol = (to_z, allowed) if name == "mask" else (-to_z.sum(-1), allowed.sum(-1))
        assert_close(gradient, sum_to(wanted, array.shape), atol=sum_to(atol, array.shape))
