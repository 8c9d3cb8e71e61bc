"""Inputs for attention, and the comparison of all its results and gradients with float64."""

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.families.attention.oracle import Attention
from mlx_ops.families.oracle import numpy_options
from mlx_ops.measure.accuracy import exact
from tests.helpers import assert_close, normal

# The error of one term. In float32 that of its score counts, and in a half type its own rounding.
ROUNDING = {mx.float32: 2e-6, mx.bfloat16: 2**-8, mx.float16: 2**-11}


def qkv(queries, keys, heads=4, kv_heads=2, size=16, dtype=mx.float32, batch=2, value_size=None):
    shapes = [(heads, queries, size), (kv_heads, keys, size), (kv_heads, keys, value_size or size)]
    return [normal((batch, *shape), dtype, 1.0, seed) for seed, shape in enumerate(shapes)]


def assert_sum_close(got, want, dtype):
    """Errors of independent terms seldom add up to more than a few times their root square sum."""
    underflow = 2.0**-21 if dtype == mx.float16 else 0  # of the terms
    assert_close(got, want.value, ROUNDING[dtype], 4 * ROUNDING[dtype] * want.terms + underflow)


def check(arrays, cotangent=None, attention=mlx_ops.attention, **options):
    """Compare every result and gradient of a call. Returns them, by name."""
    q, _, v = arrays
    options = {"scale": q.shape[3] ** -0.5} | options
    inputs = dict(zip("qkv", arrays, strict=True))
    for name in ("sinks", "mask"):
        if isinstance(options.get(name), mx.array) and options[name].dtype != mx.bool_:
            inputs[name] = options.pop(name)
    cotangents = [
        normal((*q.shape[:3], v.shape[3]), q.dtype, 1.0, 7) if cotangent is None else cotangent
    ]
    with_logsumexp = options.pop("return_logsumexp", False)
    cotangents += [normal(q.shape[:3], std=1.0, seed=8)] * with_logsumexp

    def ours(*values):
        named = dict(zip(inputs, values, strict=True))
        return attention(**named, **options, return_logsumexp=with_logsumexp)

    results, gradients = mx.vjp(ours, list(inputs.values()), cotangents)
    true = Attention(**numpy_options(inputs | options))
    assert results[0].dtype == q.dtype
    assert_sum_close(results[0], true.output, q.dtype)
    if with_logsumexp:
        assert results[1].dtype == mx.float32
        assert_close(results[1], true.logsumexp, 1e-6, 3e-5 if q.itemsize == 2 else 3e-6)
    wanted = true.gradients(*map(exact, cotangents))
    for (name, array), gradient in zip(inputs.items(), gradients, strict=True):
        assert gradient.dtype == array.dtype
        assert_sum_close(gradient, wanted[name], min(q.dtype, array.dtype, key=lambda t: t.size))
    return dict(zip(["output", "logsumexp"], results, strict=False)) | dict(
        zip(inputs, gradients, strict=True)
    )


def documents(*lengths, ids=None):
    return mx.array(np.repeat(np.arange(len(lengths)) if ids is None else ids, lengths))
