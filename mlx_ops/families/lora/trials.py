"""How the products of an adapter are tuned."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import mlx.core as mx

from mlx_ops.families import trial
from mlx_ops.families.benchmark import normals
from mlx_ops.families.experts.oracle import slopes
from mlx_ops.families.lora.checks import has_kernels
from mlx_ops.families.trial import TUNED_FLOATS, Trial, judge_of
from mlx_ops.measure.accuracy import Floats
from mlx_ops.ops.lora import launch_configs as configs
from mlx_ops.ops.lora import products
from mlx_ops.ops.lora.launch_configs import Kind
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.factors import Factor
from mlx_ops.ops.matmul.product import Tiling
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import Arrays

_SWIGLU = Activation("silu")


def _tilings(backend: str, kind: Kind) -> list[Tiling]:
    shapes = ((4, 4), (8, 2))  # simdgroups, and threadgroups to a core
    if kind not in configs.NARROW:
        return [Tiling(s, columns, 1, 0, n) for s, n in shapes for columns in (32, 64, 128)]
    if backend == "metal":
        return [Tiling(s, columns, 1, 0, n) for s, n in shapes for columns in (32, 64)]
    return [Tiling(s, 64, stages, 0, n) for s, n in shapes for stages in (2, 3, 4)]


def function(kind: Kind, low: mx.array, weight: mx.array, x: mx.array) -> Arrays:
    """One product, of arrays of shape (rows, rank), (rank, columns) and (rows, columns)."""
    context, wide = context_of(None), (Factor(low, scale=1.0), Factor(weight, True, scale=1.0))
    if kind == "project_up":
        return [products.project_up(context, wide, x, addend=x)["out"]]
    if kind == "activation_gradient":
        return [
            products.activation_gradients(
                context, wide, _SWIGLU, dict.fromkeys(("addend", "gate", "up"), x)
            )["dgate"]
        ]
    term = Factor(x), Factor(weight, scale=1.0)
    if kind == "weight_gradient":
        term = Factor(x, transposed=True), Factor(low, transposed=True, scale=1.0)
    shape = term[0].shape[0], len(weight)
    return products.summed(
        context, [products.narrow_product(context, kind, [term], len(weight), shape)]
    )


def _true(kind: Kind, low: Floats, weight: Floats, x: Floats) -> list[Floats]:
    if kind in configs.NARROW:
        return [x @ weight.T if kind == "project_down" else x.T @ low]
    return [(x + low @ weight) * (1 if kind == "project_up" else slopes(_SWIGLU, x, x)[0])]


def _trial(backend: str, kind: Kind, bucket: str, dtype: mx.Dtype) -> Trial:
    rows, rank = math.isqrt(trial.large_size() // 8) * 2, configs.BUCKETS[bucket]
    columns = max(rows // 32, 1) * 8
    tilings = [
        t._asdict() for t in _tilings(backend, kind) if configs.fits(kind, backend, t, dtype)
    ]

    def inputs() -> Arrays:
        return normals(mx.float32, (rows, rank), (rank, columns)) + normals(dtype, (rows, columns))

    run, judge = partial(function, kind), partial(judge_of, partial(_true, kind), lambda x: x)
    return Trial(configs.TUNABLES[kind], dtype, bucket, tilings, inputs, run, judge)


def trials(backend: str) -> Iterator[Trial]:
    if has_kernels(backend):
        for each in itertools.product(configs.TUNABLES, configs.BUCKETS, TUNED_FLOATS):
            yield _trial(backend, *each)
