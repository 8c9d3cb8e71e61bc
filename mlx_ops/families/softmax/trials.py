"""How the row engine is tuned: each kind of row op on the simplest op of that kind."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.families import oracle, row_trials
from mlx_ops.families.benchmark import normals
from mlx_ops.families.stock import with_backward
from mlx_ops.families.trial import TUNED_FLOATS, Run, Trial, judge_of, some_rows
from mlx_ops.measure.accuracy import Floats
from mlx_ops.ops.rows.launch_configs import TUNABLES
from mlx_ops.ops.softmax.softmax import ROUTES
from mlx_ops.runtime.backends import KERNEL_FLOATS
from mlx_ops.runtime.launch import Arrays, Shape
from mlx_ops.runtime.tuned import BUILTIN

# For each kind: the op, whether its gradient is timed, and any cap.
_OPS = {
    "forward": ("softmax", False, None),
    "backward": ("softmax", True, None),
    "masked backward": ("softmax", True, 5.0),
    "reduce": ("logsumexp", False, None),
    "map": ("logsumexp", True, None),
    "strided": ("softmax", False, None),
    "strided backward": ("softmax", True, None),
    "strided reduce": ("logsumexp", False, None),
    "split": ("softmax", False, None),
    "narrow": ("softmax", False, None),
}


def _hard_rows(dtype: mx.Dtype, shape: Shape) -> Arrays:
    """Random rows. The first is hidden but for its end, the next far from 0, the third hidden."""
    (x,) = normals(dtype, shape)
    x[0, :-1] = -math.inf
    x[1] += 1000
    x[2] = -math.inf
    return [x]


def _timed(kind: str, dtype: mx.Dtype, shape: Shape) -> tuple[Callable[[], Arrays], Run, Any]:
    """The inputs, the function and the judge of a trial on `shape`, which is rows by columns."""
    (op, backward, cap), strided = _OPS[kind], kind.startswith("strided")
    axis, stored = (0, shape[::-1]) if strided else (-1, shape)
    ours = partial(getattr(mlx_ops, op), axis=axis, softcap=cap)

    def sample(x: mx.array) -> mx.array:
        return some_rows(x.T if strided else x)

    def true(x: Floats) -> list[Floats]:
        hidden = op == "softmax" and np.isneginf(x).all(-1, keepdims=True)  # Such a row gives NaN.
        return [np.where(hidden, math.nan, getattr(oracle, op)(x))]

    def true_gradient(g: Floats, x: Floats) -> list[Floats]:
        z, derivative = oracle.scores(x, softcap=cap)
        return [oracle.row_gradient(op, z, g) * derivative]

    if not backward:
        inputs = partial(normals, dtype, stored) if strided else partial(_hard_rows, dtype, shape)
        return inputs, lambda x: [ours(x)], partial(judge_of, true, sample)
    return (
        partial(normals, dtype, shape[:1] if op == "logsumexp" else stored, stored),
        lambda g, x: with_backward(ours)(g, x)[1:],
        partial(judge_of, true_gradient, sample),
    )


def trials(backend: str) -> Iterator[Trial]:
    for kind, dtype in itertools.product(_OPS, TUNED_FLOATS):
        for bucket, shape, tiers in row_trials.buckets(backend, kind, dtype):
            yield Trial(TUNABLES[kind], dtype, bucket, tiers, *_timed(kind, dtype, shape))
    for dtype in KERNEL_FLOATS:
        for op, kind in (("softmax", "forward"), ("logsumexp", "reduce")):
            for bucket, shape in row_trials.compared_shapes().items():
                yield Trial(ROUTES[op], dtype, bucket, [BUILTIN], *_timed(kind, dtype, shape))
