"""The benchmark cases of the LoRA update, with its backward pass."""

import itertools
from collections.abc import Iterator
from functools import partial

import mlx.core as mx

from mlx_ops.families.benchmark import (
    BF16,
    Case,
    fit,
    normals,
    trained,
)
from mlx_ops.families.lora.checks import builtin, ours
from mlx_ops.runtime.launch import Arrays, Shape


def _inputs(shape: Shape, rank: int) -> Arrays:
    weights = normals(mx.float32, (shape[1], rank), (rank, shape[1]), std=0.02)
    return [*normals(BF16, shape, shape), *weights, *normals(BF16, shape)]


def cases() -> Iterator[Case]:
    for rank, shape in itertools.product((8, 16, 64), (fit(4096, 2048), fit(4096, 6144))):
        inputs, sides = partial(_inputs, shape, rank), (trained(ours, 4), trained(builtin, 4))
        yield Case("adapters", f"rank {rank}", shape, BF16, inputs, *sides, batch=10, memory=True)
