"""Calls of attention whose results are known."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.families import oracle, stock
from mlx_ops.families.attention import oracle as attention_oracle
from mlx_ops.families.check import SCORING, Call, Check, Example, listed, normal
from mlx_ops.families.stock import with_backward
from mlx_ops.measure.accuracy import Floats, exact


def _attention() -> Check:
    options: Any = {"scale": 0.125, "softcap": 5.0, "mask": "causal"}

    def true(g: Floats, *arrays: Floats) -> list[Floats]:
        found = attention_oracle.Attention(*arrays, **options)
        return [each.value for each in (found.output, *found.gradients(g).values())]

    return Check(
        "attention capped, causal",
        [normal((1, heads, 300, 64), mx.float16, 1.0) for heads in (2, 2, 1, 1)],
        with_backward(partial(mlx_ops.attention, **options), 3),
        with_backward(partial(stock.attention, scale=0.125, cap=5.0, mask="causal"), 3),
        true,
        2**-9,  # The weights and the gradients of the scores are rounded too.
    )


def _decoding() -> Check:
    """Few queries, in the last of two documents."""
    segments = mx.arange(600) >= 150
    return Check(
        "attention decoding, packed",
        [normal((1, *shape, 256), mx.bfloat16, 1.0) for shape in ((2, 3), (1, 600), (1, 600))],
        listed(partial(mlx_ops.attention, scale=0.1, segments=segments.astype(mx.int32))),
        listed(partial(stock.attention, scale=0.1, cap=None, mask=segments)),
        listed(partial(oracle.attention, scale=0.1, mask=exact(segments))),
        2**-7,
    )


def _quantized_attention() -> Check:
    triples = [mx.quantize(normal((1, 1, 600, 64), mx.float32, 1.0), 32, 4) for _ in "kv"]
    k, v = (mx.dequantize(*triple, 32, 4) for triple in triples)
    return Check(
        "quantized_attention",
        [normal((1, 4, 1, 64), mx.float32, 1.0)],
        lambda q: [mlx_ops.quantized_attention(q, *triples, scale=0.2, group_size=32, bits=4)],
        lambda q: [mx.fast.scaled_dot_product_attention(q, k, v, scale=0.2)],
        lambda q: [oracle.attention(q, exact(k), exact(v), scale=0.2)],
    )


def _variant() -> Check:
    """A learned bias for each distance, under a block mask."""
    i, j = np.ogrid[:150, :150]
    shown, buckets = (j <= i) | (j < 70), np.minimum(abs(i - j), 15)

    def ours(q: mx.array, k: mx.array, v: mx.array, table: mx.array) -> mx.array:
        mask = mlx_ops.block_mask(_has_prefix, (1, 1, 150, 150))
        return mlx_ops.attention(q, k, v, scale=0.2, mask=mask, score_mod=_biased, operands=[table])

    def builtin(q: mx.array, k: mx.array, v: mx.array, table: mx.array) -> mx.array:
        bias = mx.where(mx.array(shown.tolist()), table[mx.array(buckets)], -mx.inf)
        return mx.softmax(0.2 * q @ k.swapaxes(2, 3) + bias, -1) @ v

    def true(g: Floats, q: Floats, k: Floats, v: Floats, table: Floats) -> list[Floats]:
        bias = np.where(shown, table[buckets], -np.inf)
        found = attention_oracle.Attention(q, k, v, scale=0.2, mask=bias)
        *wanted, of_bias = (each.value for each in (found.output, *found.gradients(g).values()))
        return [*wanted, np.bincount(buckets.ravel(), of_bias.ravel())]

    inputs = [normal(shape, mx.float32, 1.0) for shape in [*[(1, 1, 150, 16)] * 4, (16,)]]
    return Check(
        "attention variant", inputs, with_backward(ours, 4), with_backward(builtin, 4), true
    )


def _has_prefix(b: mx.array, h: mx.array, i: mx.array, j: mx.array) -> mx.array:
    return (j <= i) | (j < 70)


def _biased(score: mx.array, b: mx.array, h: mx.array, i: mx.array, j: mx.array, table: Any) -> Any:
    return score + table[mx.minimum(mx.abs(i - j), 15)]


def checks(backend: str) -> Iterator[Check]:
    yield from (_attention(), _decoding(), _variant(), _quantized_attention())


def _self_attention(attention: Any, x: Any, y: Any) -> Any:
    return attention(x[None, None], y[None, None], y[None, None], mask="causal", **SCORING)


EXAMPLES = {
    "attention": Example(
        partial(_self_attention, mlx_ops.attention), partial(_self_attention, oracle.attention)
    )
}


def awkward_calls() -> Iterator[Call]:
    """Ragged tiles under every option, for each kind of product and loader."""
    segments = mx.arange(150) // 70

    def attention(q: mx.array, k: mx.array, v: mx.array, bias: mx.array) -> mx.array:
        return mlx_ops.attention(q, k, v, scale=0.1, mask=bias, segments=segments, window_size=99)

    for dtype, size in [(mx.bfloat16, 80), (mx.bfloat16, 256), (mx.float32, 20)]:
        q, k = normal((1, 2, 141, size), dtype), normal((1, 1, 150, size + 1), dtype)
        yield with_backward(attention, 4), (q, q, k[..., 1:], k[..., 1:] + 0, normal((150,)))

    def variant(q: mx.array, k: mx.array, table: mx.array) -> mx.array:
        mask = mlx_ops.block_mask(_has_prefix, (1, 1, 141, 150))
        return mlx_ops.attention(q, k, k, scale=0.1, mask=mask, score_mod=_biased, operands=[table])

    q, k = normal((1, 2, 141, 80), mx.bfloat16), normal((1, 1, 150, 80), mx.bfloat16)
    yield with_backward(variant, 3), (q, q, k, normal((9,)))
    for queries, bits in [(1, 3), (70, 4)]:
        q, cache = (normal((1, 1, n, 128), mx.bfloat16) for n in (queries, 601))
        triple = mx.quantize(cache, 64, bits)
        yield partial(mlx_ops.quantized_attention, scale=0.1, bits=bits), (q, triple, triple)
