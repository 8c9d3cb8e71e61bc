"""How the LoRA kernels are tuned."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import mlx.core as mx

from mlx_ops.ops.lora import launch_configs as configs
from mlx_ops.ops.lora.launch_configs import Product, Tiling
from mlx_ops.ops.lora.low_rank import Products
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import Arrays
from mlx_ops.testing.families import trial
from mlx_ops.testing.families.benchmark import normals
from mlx_ops.testing.families.lora.checks import has_kernels
from mlx_ops.testing.families.trial import TUNED_FLOATS, Trial, judge_of
from mlx_ops.testing.oracle import Floats


def _tilings(backend: str, product: Product) -> list[Tiling]:
    stages = 2 if backend == "cuda" else 1
    if product == "project_down":
        return [Tiling(groups, block, stages) for groups in (2, 4, 8) for block in (32, 64)]
    if product == "project_up":
        return [Tiling(groups, block) for groups in (4, 8) for block in (32, 64, 128)]
    blocks = ((32, 8), (64, 2), (64, 4))
    return [Tiling(groups, block, stages, n) for groups in (4, 8) for block, n in blocks]


def _trial(backend: str, product: Product, rank: int, dtype: mx.Dtype) -> Trial:
    rows, units = math.isqrt(trial.large_size() // 8) * 2, configs.units_for(backend)
    assert units is not None
    columns = max(rows // 32, 1) * 8
    words = partial(configs.memory_words, units, product, rank=rank, itemsize=dtype.size)
    tilings = [t._asdict() for t in _tilings(backend, product) if words(t) <= units.memory_words]

    def inputs() -> Arrays:
        return normals(mx.float32, (rows, rank), (rank, columns)) + normals(dtype, (rows, columns))

    def function(low: mx.array, weight: mx.array, x: mx.array) -> Arrays:
        products = Products(context_of(None), dtype, rank, 1.0)
        if product == "project_down":
            return [products.project_down(x, weight)]
        if product == "project_up":
            return [products.project_up(x, low, weight)]
        return [products.weight_gradient(low, x)]

    def true(low: Floats, weight: Floats, x: Floats) -> list[Floats]:
        if product == "project_down":
            return [x @ weight.T]
        return [x + low @ weight if product == "project_up" else low.T @ x]

    judge = partial(judge_of, true, lambda x: x)
    return Trial(configs.TUNABLES[product], dtype, str(rank), tilings, inputs, function, judge)


def trials(backend: str) -> Iterator[Trial]:
    if has_kernels(backend):
        for product, dtype, rank in itertools.product(configs.TUNABLES, TUNED_FLOATS, (8, 16)):
            yield _trial(backend, product, rank, dtype)
