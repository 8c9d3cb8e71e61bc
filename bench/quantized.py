"""Attention over a 4-bit KV cache, against mlx-lm's. Needs mlx-lm."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import quantized_scaled_dot_product_attention

import mlx_ops
from mlx_ops.families.benchmark import Case, length_cut, normals
from mlx_ops.ops.checks import Mask

_SCALE = 128**-0.5
_QUANTIZATION: Any = {"group_size": 64, "bits": 4}


def _inputs(queries: int, keys: int) -> list[Any]:
    """The queries, two triples, and the same dequantized.

    On CUDA, mlx-lm's path raises for triples that are views into a longer cache, so these are not.
    """
    q, *cache = normals(mx.bfloat16, (1, 32, queries, 128), *[(1, 8, keys, 128)] * 2, std=1.0)
    triples: Any = [mx.quantize(array, **_QUANTIZATION) for array in cache]
    return [q, *triples, *(mx.dequantize(*triple, **_QUANTIZATION) for triple in triples)]


def _mask(q: mx.array) -> Mask:
    return "causal" if q.shape[2] > 1 else None


def _ours(q: mx.array, k: Any, v: Any, *_: mx.array) -> mx.array:
    return mlx_ops.quantized_attention(q, k, v, scale=_SCALE, mask=_mask(q), **_QUANTIZATION)


def _mlx_lm(q: mx.array, k: Any, v: Any, *_: mx.array) -> Any:
    own = mx.array(q)  # mlx-lm scales its argument in place.
    return quantized_scaled_dot_product_attention(own, k, v, _SCALE, _mask(q), **_QUANTIZATION)


def _unquantized(q: mx.array, _: Any, __: Any, k: mx.array, v: mx.array) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=_SCALE, mask=_mask(q))


def quantized_cases() -> Iterator[Case]:
    keys = 32768 // length_cut()
    for queries in (1, keys // 16):
        for name, stock in (("mlx-lm's", _mlx_lm), ("a bfloat16 cache", _unquantized)):
            yield Case(
                "decode",
                f"4 bits, against {name}",
                (queries, keys),
                mx.bfloat16,
                partial(_inputs, queries, keys),
                mx.compile(_ours),
                mx.compile(stock),
                batch=100 if queries == 1 else 2,
                memory=True,
                truth=_unquantized,
            )
    # A model's decode step is not compiled, and on a short cache the host's time decides.
    for keys in (256, 1024, 4096):
        inputs, name = partial(_inputs, 1, keys), "4 bits, against mlx-lm's, not compiled"
        options: Any = {"batch": 100, "repeats": 3, "memory": True, "truth": _unquantized}
        yield Case("decode", name, (1, keys), mx.bfloat16, inputs, _ours, _mlx_lm, **options)
