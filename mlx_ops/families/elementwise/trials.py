"""How the maps are tuned."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.families import oracle, trial
from mlx_ops.families.trial import TUNED_FLOATS, Run, Trial
from mlx_ops.ops.elementwise.launch_configs import TUNABLE
from mlx_ops.ops.elementwise.map import route
from mlx_ops.runtime.backends import KERNEL_FLOATS
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.tuned import BUILTIN, Tunable

WITH_BUILTINS = [name for name in oracle.MAPS if hasattr(mx, name)]


def map_trial(
    tunable: Tunable[Any], name: str, dtype: mx.Dtype, size: int, bucket: str, choices: list[Any]
) -> Trial:
    """A map is judged on every value of a half type, or on a sweep of float32."""

    def inputs() -> Arrays:
        return [mx.random.uniform(0.1, 0.9, (size,)).astype(dtype)]

    def judge(_: Arrays) -> Callable[[Run], float]:
        sweep = oracle.float32_sweep()[::-31] if dtype == mx.float32 else oracle.every_value(dtype)

        def error_of(run: Run) -> float:
            def padded(x: mx.array) -> mx.array:
                return mx.array(run(mx.pad(x, (0, max(size - x.size, 0))))[0][: x.size])

            return float(oracle.map_errors(name, padded, sweep)[0].max()) * mx.finfo(dtype).eps

        return error_of

    return Trial(
        tunable, dtype, bucket, choices, inputs, lambda x: [getattr(mlx_ops, name)(x)], judge
    )


def trials(backend: str) -> Iterator[Trial]:
    configs = [[threads, loads] for threads in (128, 256) for loads in (1, 2, 4, 8)]
    for dtype in TUNED_FLOATS:
        yield map_trial(TUNABLE, "silu", dtype, trial.large_size(), "any", configs)
    for name, dtype in itertools.product(WITH_BUILTINS, KERNEL_FLOATS):
        for bucket, size in trial.compared_sizes().items():
            yield map_trial(route(name), name, dtype, size, bucket, [BUILTIN])
