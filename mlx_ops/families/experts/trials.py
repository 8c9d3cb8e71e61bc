"""How a layer of experts is tuned."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_ops.families import trial
from mlx_ops.families.experts import layers, oracle
from mlx_ops.families.experts.benchmarks import FOUR_BITS, Setting
from mlx_ops.families.experts.layers import SWIGLU, Sizes
from mlx_ops.families.oracle import relative_error
from mlx_ops.families.trial import Run, Trial
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.experts import launch_configs as configs
from mlx_ops.ops.matmul.product import Tiling, units_for
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.tuned import BUILTIN, KERNEL, Tunable, trying

_CUDA = [Tiling(8, 128, 3, 0, 2), Tiling(8, 256, 4, 1), Tiling(16, 128, 4, 1), Tiling(4, 128, 3)]
_METAL = [Tiling(groups, columns) for groups in (4, 8) for columns in (64, 128)]
_CHOICES = 4


def _trial(
    tunable: Tunable[Any], dtype: mx.Dtype, bucket: str, candidates: list[Any], rows: int
) -> Trial:
    """`rows` is the average load of an expert."""
    width = max(math.isqrt(trial.large_size() >> 6) // 128, 1) * 128
    sizes = Sizes(max(width // 32, _CHOICES), _CHOICES, width, width // 2)
    quantization = FOUR_BITS if "quantized" in bucket else None
    setting = Setting(sizes, rows * sizes.experts // _CHOICES, 0.5, quantization)
    like = setting.projections

    def inputs() -> Arrays:
        g, x, indices, scores, _ = setting.inputs()
        weights = layers.random_projections(sizes, dtype, quantization)
        floats = [array.astype(dtype) for array in (g, x, scores)]
        return [*floats, indices, *(a for each in weights for a in each.arrays.values())]

    def projections(arrays: Any) -> Any:
        rest = iter(arrays)
        return [each._replace(arrays={name: next(rest) for name in each.arrays}) for each in like()]

    def function(g: Any, x: Any, scores: Any, indices: Any, *arrays: Any) -> Arrays:
        given = projections(arrays)
        run = layers.with_gradients(layers.ours, given)
        ours = {configs.ROUTE.key(dtype): dict.fromkeys(configs.KINDS, KERNEL)}
        with trying(ours) if tunable is configs.TILINGS else nullcontext():
            return list(run(g, x, indices, scores, [each.arrays for each in given]).values())

    def judge(arrays: Arrays) -> Callable[[Run], float]:
        g, x, scores, indices = (exact(trial.some_rows(array)) for array in arrays[:4])
        used, indices = np.unique(indices, return_inverse=True)
        few = projections([array[mx.array(used)] for array in arrays[4:]])
        found = oracle.experts(g, x, indices.reshape(scores.shape), scores, few, SWIGLU)
        return lambda run: max(
            relative_error(trial.some_rows(got), found[key])
            for got, key in zip(run(*arrays), ("out", "x", "scores"), strict=True)
        )

    return Trial(tunable, dtype, bucket, candidates, inputs, function, judge)


def trials(backend: str) -> Iterator[Trial]:
    if backend == "reference" or (units := units_for(backend, mx.bfloat16)) is None:
        return
    tilings = _METAL if backend == "metal" else _CUDA
    candidates = [each._asdict() for each in tilings if configs.fits(units, each, mx.bfloat16)]
    for bucket in itertools.product(configs.KINDS, configs.LOADS, configs.PRODUCTS):
        rows = configs.LOADS[bucket[1]]
        yield _trial(configs.TILINGS, mx.bfloat16, ", ".join(bucket), candidates, rows)
    for kind, dtype in itertools.product(configs.KINDS, (mx.bfloat16, mx.float16)):
        yield _trial(configs.ROUTE, dtype, kind, [BUILTIN, KERNEL], configs.FEW_ROWS)
