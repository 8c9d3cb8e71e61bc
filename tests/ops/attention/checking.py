"""Inputs for attention, and the comparison of all its results and gradients with float64."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.families.attention.oracle import Attention, Sum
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


class Bias(NamedTuple):
    """A term of the scores: the elements `index` of an operand, times `factor`."""

    operand: int
    index: tuple
    factor: Any = 1.0


def _operand_gradients(operands, biases, to_scores):
    found = {}
    for k in {bias.operand for bias in biases}:
        value, squares = np.zeros((2, *(operands[k].shape or (1,))))
        for _, index, factor in (bias for bias in biases if bias.operand == k):
            index = tuple(np.broadcast_to(each, to_scores.value.shape) for each in index)
            np.add.at(value, index, to_scores.value * factor)
            np.add.at(squares, index, (to_scores.terms * factor) ** 2)
        found[k] = Sum(*(x.reshape(operands[k].shape) for x in (value, np.sqrt(squares))))
    return found


def check(
    arrays, cotangent=None, attention=mlx_ops.attention, dense=None, backward=True, **options
):
    """Compare every result and gradient of a call. Returns them, by name.

    `dense` is what stands for the call's functions in NumPy: a `mask`, a list of `biases`, a
    `curve` that gives new scores and their derivatives, and `to_scalar`, which gives their
    derivatives by a first operand that is a scalar.
    """
    q, _, v = arrays
    options, dense = {"scale": q.shape[3] ** -0.5} | options, dict(dense or {})
    inputs = dict(zip("qkv", arrays, strict=True))
    for name in ("sinks", "mask"):
        if isinstance(options.get(name), mx.array) and options[name].dtype != mx.bool_:
            inputs[name] = options.pop(name)
    cotangents = [
        normal((*q.shape[:3], v.shape[3]), q.dtype, 1.0, 7) if cotangent is None else cotangent
    ]
    with_logsumexp = options.pop("return_logsumexp", False)
    cotangents += [normal(q.shape[:3], std=1.0, seed=8)] * with_logsumexp

    operands, biases = options.pop("operands", ()), dense.pop("biases", [])
    curve, to_scalar = dense.pop("curve", lambda z: (z, 1.0)), dense.pop("to_scalar", None)
    added = sum(exact(operands[k])[index] * factor for k, index, factor in biases)
    dense["score_mod"] = lambda z: (curve(z)[0] + added, curve(z)[1])
    true = Attention(**numpy_options(inputs | options) | dense)
    biases += [Bias(0, (0,), to_scalar(true.capped_scores))] if to_scalar else []
    inputs |= {bias.operand: operands[bias.operand] for bias in biases}

    def ours(*values):
        named = dict(zip(inputs, values, strict=True))
        own = {"operands": [named.pop(k, x) for k, x in enumerate(operands)]} if operands else {}
        return attention(**named, **options, **own, return_logsumexp=with_logsumexp)

    results, gradients = mx.vjp(ours, list(inputs.values()), cotangents) if backward else (None, [])
    if not backward:
        results = list(ours(*inputs.values())) if with_logsumexp else [ours(*inputs.values())]
    assert results[0].dtype == q.dtype
    assert_sum_close(results[0], true.output, q.dtype)
    if with_logsumexp:
        assert results[1].dtype == mx.float32
        assert_close(results[1], true.logsumexp, 1e-6, 3e-5 if q.itemsize == 2 else 3e-6)
    wanted = true.gradients(*map(exact, cotangents), of_scores=True)
    wanted |= _operand_gradients(operands, biases, wanted["scores"])
    for (name, array), gradient in zip(inputs.items(), gradients, strict=backward):
        assert gradient.dtype == array.dtype
        assert_sum_close(gradient, wanted[name], min(q.dtype, array.dtype, key=lambda t: t.size))
    return dict(zip(["output", "logsumexp"], results, strict=False)) | dict(
        zip(inputs, gradients, strict=backward)
    )


def documents(*lengths, ids=None):
    return mx.array(np.repeat(np.arange(len(lengths)) if ids is None else ids, lengths))
