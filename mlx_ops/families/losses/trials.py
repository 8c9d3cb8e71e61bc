"""How the losses are tuned. Those of one array share the tiers of logsumexp."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.families import oracle, row_trials
from mlx_ops.families.benchmark import normals
from mlx_ops.families.stock import with_backward
from mlx_ops.families.trial import TUNED_FLOATS, Trial, judge_of, some_rows
from mlx_ops.measure.accuracy import Floats
from mlx_ops.ops.losses.cross_entropy import ROUTE
from mlx_ops.ops.rows.launch_configs import TUNABLES
from mlx_ops.runtime.backends import KERNEL_FLOATS
from mlx_ops.runtime.launch import Arrays, Shape
from mlx_ops.runtime.tuned import BUILTIN


def _divergence(kind: str, dtype: mx.Dtype, bucket: str, shape: Shape, tiers: list[Any]) -> Trial:
    backward = kind == "map of two"

    def function(*logits: mx.array) -> Arrays:
        both = with_backward(mlx_ops.divergence)(mx.ones(shape[0]), *logits)
        return both[backward : backward + 1]

    def true(*logits: Floats) -> Sequence[Floats]:
        return oracle.divergence(logits[0], logits[1])[backward : backward + 1]

    inputs, judge = partial(normals, dtype, shape, shape), partial(judge_of, true, some_rows)
    return Trial(TUNABLES[kind], dtype, bucket, tiers, inputs, function, judge)


def _cross_entropy(dtype: mx.Dtype, shape: Shape, bucket: str) -> Trial:
    def inputs() -> Arrays:
        return [mx.random.randint(0, shape[1], shape[:1]), *normals(dtype, shape)]

    def function(targets: mx.array, x: mx.array) -> Arrays:
        return with_backward(mlx_ops.cross_entropy)(mx.ones(len(x)), x, targets)

    def true(targets: Floats, x: Floats) -> Sequence[Floats]:
        return oracle.cross_entropy(x, targets)

    return Trial(
        ROUTE, dtype, bucket, [BUILTIN], inputs, function, partial(judge_of, true, some_rows)
    )


def trials(backend: str) -> Iterator[Trial]:
    for kind, dtype in itertools.product(("reduce of two", "map of two"), TUNED_FLOATS):
        yield from (
            _divergence(kind, dtype, *each) for each in row_trials.buckets(backend, kind, dtype)
        )
    for dtype in KERNEL_FLOATS:
        for bucket, shape in row_trials.compared_shapes().items():
            yield _cross_entropy(dtype, shape, bucket)
