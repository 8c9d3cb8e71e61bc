"""How the tiles of the linear losses are tuned."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx

import mlx_ops
from mlx_ops.families import oracle, trial
from mlx_ops.families.benchmark import normals
from mlx_ops.families.stock import with_backward
from mlx_ops.families.trial import TUNED_FLOATS, Run, Trial, judge_of, some_rows
from mlx_ops.measure.accuracy import Floats, exact
from mlx_ops.ops.linear_losses import launch_configs as configs
from mlx_ops.runtime.launch import Arrays


def _trial(dtype: mx.Dtype) -> Trial:
    """A frozen head, with the gradient made in the forward pass and then recomputed."""
    rows = math.isqrt(trial.large_size() // 2)
    features, classes = max(rows // 8, 8), 8 * rows
    limits = [
        configs.TileLimits(configs.TILE_ELEMENTS >> smaller, tallest, max(tallest // 2, 1))
        for smaller in (0, 1)
        for tallest in (configs.TILE_ROWS // 4, configs.TILE_ROWS // 2, configs.TILE_ROWS)
    ]

    def inputs() -> Arrays:
        (head,) = normals(dtype, (classes, features), std=features**-0.5)
        return [
            *normals(dtype, (rows, features), std=1.0),
            mx.random.randint(0, classes, (rows,)),
            head,
        ]

    def function(hidden: mx.array, targets: mx.array, head: mx.array) -> Arrays:
        loss = partial(mlx_ops.linear_cross_entropy, head=head, targets=targets)
        return [
            with_backward(partial(loss, training=t))(mx.ones(rows), hidden)[1]
            for t in (True, False)
        ]

    def judge(arrays: Arrays) -> Callable[[Run], float]:
        head = exact(arrays[2])

        def true(hidden: Floats, targets: Floats, _: Floats) -> list[Floats]:
            return [oracle.cross_entropy(hidden @ head.T, targets)[1] @ head] * 2

        return judge_of(true, some_rows, arrays)

    candidates = [each._asdict() for each in limits]
    return Trial(configs.TUNABLE, dtype, "any", candidates, inputs, function, judge)


def trials(backend: str) -> Iterator[Trial]:
    return map(_trial, TUNED_FLOATS)
