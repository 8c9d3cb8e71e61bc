"""How the two ways to multiply by a quantized weight are compared."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx

from mlx_ops.families import trial
from mlx_ops.families.lora.checks import has_kernels
from mlx_ops.families.oracle import relative_error
from mlx_ops.families.quantized import benchmarks, checks
from mlx_ops.families.trial import Run, Trial
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.matmul.weight import Weight
from mlx_ops.ops.quantized import launch_configs as configs
from mlx_ops.ops.quantized import matmul
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.tuned import BUILTIN, KERNEL


def _routed(rows: int, weight: Weight, x: mx.array) -> mx.array:
    first = matmul.dequantizes_first(context_of(None), weight, x.dtype, rows)
    return (checks.ours if first else checks.builtin)(weight, x)


def _judge(arrays: Arrays) -> Callable[[Run], float]:
    parts = dict(zip(("weight", "scales", "biases"), arrays[2:], strict=True))
    g, x = (exact(trial.some_rows(array)) for array in arrays[:2])
    wanted = checks.true(Weight(parts, benchmarks.FOUR_BITS), g, x)
    return lambda run: max(map(relative_error, map(trial.some_rows, run(*arrays)), wanted))


def trials(backend: str) -> Iterator[Trial]:
    if not has_kernels(backend):
        return
    width = max(math.isqrt(trial.large_size() >> 3) // 64, 1) * 64
    for (bucket, rows), dtype in itertools.product(
        configs.BUCKETS.items(), (mx.bfloat16, mx.float16)
    ):
        inputs = partial(benchmarks.inputs, rows, width, width, dtype)
        function = partial(benchmarks.step, partial(_routed, rows))
        yield Trial(configs.ROUTE, dtype, bucket, [BUILTIN, KERNEL], inputs, function, _judge)
