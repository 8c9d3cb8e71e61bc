"""How attention is tuned."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.families import oracle, trial
from mlx_ops.families.attention import oracle as attention_oracle
from mlx_ops.families.benchmark import normals
from mlx_ops.families.stock import with_backward
from mlx_ops.families.trial import TUNED_FLOATS, Run, Trial, judge_of
from mlx_ops.measure.accuracy import Floats
from mlx_ops.ops.attention import builtin
from mlx_ops.ops.attention import launch_configs as configs
from mlx_ops.ops.attention.launch_configs import Kind, Pass, Tiling
from mlx_ops.runtime import matrix
from mlx_ops.runtime.backends import KERNEL_FLOATS
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.matrix import SIMDGROUP_MATRIX, WGMMA, MatrixUnits
from mlx_ops.runtime.tuned import BUILTIN, KERNEL

WIDTHS = (64, 128, 256)
LENGTH = 2 * builtin.MIN_TUNED_LENGTH

_Timed = tuple[Callable[[], Arrays], Run, Any]  # the inputs, the function and the judge of a trial


def _tilings(units: MatrixUnits, kernel: Pass, width: int, itemsize: int) -> list[Tiling]:
    if units == SIMDGROUP_MATRIX:
        found = [Tiling(groups, block, 1) for groups in (2, 4, 8) for block in (8, 16, 32, 64)]
        found = [tiling for tiling in found if 1024 <= tiling.block * width <= 8192]
    elif units != WGMMA:
        found = [Tiling(groups, block) for groups in (4, 8) for block in (16, 32, 64)]
        found += [Tiling(4, 16, 1), Tiling(2, 16, 1)] * (itemsize == 4)
    elif kernel.endswith("decode"):
        found = [Tiling(4, *each) for each in ((64, 2, 1), (64, 2, 2), (32, 2, 2), (64, 1, 2))]
    else:
        found = [Tiling(groups, 64, resident=n) for groups in (4, 8) for n in (1, 2)]
        found += [Tiling(4, 64, resident=4)] * (kernel == "forward" and width <= 64)
        found.append(Tiling(16, 64) if kernel == "quantized" else Tiling(8, 48))
    words = partial(configs.memory_words, units, kernel, widths=(width, width), itemsize=itemsize)
    return [tiling for tiling in found if tiling.resident * words(tiling) <= units.memory_words]


def _judge(true: Callable[..., list[Floats]]) -> Any:
    """It checks the first sequence. Rows of a gradient may cancel, so sizes are those of a head."""
    return partial(judge_of, true, lambda x: x[:1], axes=(-2, -1))


def _causal(width: int, dtype: mx.Dtype, kind: Kind, own: bool, queries: int = 0) -> _Timed:
    """Causal sequences. With `own`, MLX's kernel is ruled out."""
    batch = 1 if kind == "unfused" else max(trial.large_size() // (4 * LENGTH * width), 1)
    options: Any = {"scale": width**-0.5, "mask": "causal"}
    options |= {"window_size": LENGTH // 4} if kind in ("windowed", "unfused") else {}
    backward = kind in ("training", "unfused")
    sizes = [(2, queries or LENGTH)] * (1 + backward) + [(1, LENGTH)] * 2

    def attend(*qkv: mx.array) -> Any:
        op: Any = partial(mlx_ops.attention, *qkv, **options)
        if kind == "masked":
            return op(mask=mx.tri(LENGTH, LENGTH, 0, mx.bool_))
        return op(return_logsumexp=True)[0] if own else op()

    def true(*arrays: Floats) -> list[Floats]:
        found = attention_oracle.Attention(*arrays[-3:], **options)
        gradients = found.gradients(arrays[0]).values() if backward else ()
        return [each.value for each in (found.output, *gradients)]

    inputs = partial(normals, dtype, *[(batch, *size, width) for size in sizes], std=1.0)
    function: Run = with_backward(attend, 3) if backward else lambda *qkv: [attend(*qkv)]
    return inputs, function, _judge(true)


def _quantized(width: int, dtype: mx.Dtype, queries: int) -> _Timed:
    """Causal sequences over a 4-bit cache, whose keys serve as its values too."""
    batch = max(trial.large_size() // (4 * LENGTH * width), 1)
    options: Any = {"scale": 0.3 * width**-0.5, "mask": "causal"}

    def inputs() -> Arrays:
        q, cache = normals(dtype, (batch, 2, queries, width), (batch, 1, LENGTH, width), std=1.0)
        return [q, *mx.quantize(cache, 64, 4)]

    def attend(q: mx.array, *cache: mx.array) -> Arrays:
        return [mlx_ops.quantized_attention(q, cache, cache, bits=4, **options)]

    def true(q: Floats, words: Floats, scales: Floats, biases: Floats) -> list[Floats]:
        codes = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(*scales.shape, 64)
        cache = (codes * scales[..., None] + biases[..., None]).reshape(1, 1, LENGTH, width)
        return [oracle.attention(q, cache, cache, **options)]

    return inputs, attend, _judge(true)


def _mask_gradient(width: int, dtype: mx.Dtype) -> _Timed:
    length = LENGTH // 2
    batch, scale = max(trial.large_size() // (8 * length * length), 1), width**-0.5
    shapes = [(batch, 2, length, width), (batch, 1, length, length)]
    shapes += [(batch, heads, length, width) for heads in (2, 1, 1)]

    def attend(mask: mx.array, *qkv: mx.array) -> Any:
        return mlx_ops.attention(*qkv, scale=scale, mask=mask)

    def true(g: Floats, mask: Floats, *qkv: Floats) -> list[Floats]:
        return [attention_oracle.Attention(*qkv, scale=scale, mask=mask).gradients(g)["mask"].value]

    inputs = partial(normals, dtype, *shapes, std=1.0)
    return inputs, lambda *arrays: with_backward(attend)(*arrays)[1:], _judge(true)


def _timed(kernel: Pass, width: int, dtype: mx.Dtype) -> _Timed:
    queries = 1 if kernel.endswith("decode") else LENGTH
    if kernel == "mask":
        return _mask_gradient(width, dtype)
    if kernel.startswith("quantized"):
        return _quantized(width, dtype, queries)
    return _causal(
        width, dtype, "plain" if kernel in configs.FORWARD else "training", True, queries
    )


def trials(backend: str) -> Iterator[Trial]:
    for dtype, width in itertools.product(TUNED_FLOATS, WIDTHS):
        if (units := matrix.units_for(backend, dtype)) is None:
            return
        sizes, backward = (width, width), ("queries", *configs.BY_KEYS)
        used = configs.backward_passes(units, sizes, dtype.size)
        for kernel, tunable in configs.TUNABLES.items():
            whole = configs.takes_whole_heads(units, (kernel,), sizes, dtype.size)
            if kernel in used if kernel in backward else whole:
                tilings = [each._asdict() for each in _tilings(units, kernel, width, dtype.size)]
                bucket = configs.width_bucket((width, width))
                yield Trial(tunable, dtype, bucket, tilings, *_timed(kernel, width, dtype))
    widths = sorted({*WIDTHS, builtin.MIN_WIDE_HEAD})
    calls: list[tuple[Kind, int]] = [
        (kind, width) for kind in configs.ROUTES if kind != "unfused" for width in widths
    ]
    if backend == "metal":
        calls += [("unfused", width) for width in (*WIDTHS, 512)]
    for dtype, (kind, width) in itertools.product(KERNEL_FLOATS[1:], calls):
        bucket, timed = configs.width_bucket((width, width)), _causal(width, dtype, kind, False)
        yield Trial(configs.ROUTES[kind], dtype, bucket, [KERNEL, BUILTIN], *timed)
