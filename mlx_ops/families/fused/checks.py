"""Fused functions whose results are known."""

from collections.abc import Iterator
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_ops.families.check import Call, Check, Example, offset
from mlx_ops.families.fused.functions import FUNCTIONS, gated_norm, with_gradients
from mlx_ops.ops.fused.fuse import fuse

# Each function takes another schedule: lanes, a threadgroup, a loop, splits, and odd lengths.
_CASES = (
    ((3, 50, 128), mx.bfloat16),
    ((2, 9, 2048), mx.float32),
    ((1, 3, 40000), mx.bfloat16),
    ((2, 3, 20000), mx.float32),
    ((2, 5, 1001), mx.float32),
    ((2, 33, 37), mx.float16),
)


def checks(backend: str) -> Iterator[Check]:
    for (name, each), (shape, dtype) in zip(FUNCTIONS.items(), _CASES, strict=True):
        ours, stock = (partial(with_gradients, f) for f in (each.fused, each.plain))
        yield Check(f"fuse: {name}", each.arrays(shape, dtype), ours, stock, each.true)


_gated_norm = fuse(partial(gated_norm, mx))

EXAMPLES = {
    "fuse": Example(
        lambda x, y: _gated_norm(x, y, y.mean(0))[0],
        lambda x, y: gated_norm(np, x, y, y.mean(0))[0],
    )
}


def awkward_calls() -> Iterator[Call]:
    for each in FUNCTIONS.values():
        for shape in ((2, 35, 24), (3, 3, 1003), (2, 2, 40008)):
            arrays = [offset(x.shape, x.dtype, 1) for x in each.arrays(shape, mx.bfloat16)]
            yield partial(with_gradients, each.fused), arrays
