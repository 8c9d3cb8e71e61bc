"""The benchmark cases of a product with a 4-bit weight, with its backward pass."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_ops.families.benchmark import BF16, Case, length_cut, normals
from mlx_ops.families.quantized.checks import FORMATS, builtin, ours, random_weight
from mlx_ops.families.stock import with_backward
from mlx_ops.ops.matmul.weight import Weight

FOUR_BITS = FORMATS["4 bits"]


def inputs(rows: int, outputs: int, width: int, dtype: mx.Dtype = BF16) -> list[mx.array]:
    weight = random_weight((outputs, width), dtype, FOUR_BITS)
    return [*normals(dtype, (rows, outputs), (rows, width)), *weight.arrays.values()]


def step(product: Callable[[Weight, mx.array], mx.array], g: mx.array, x: Any, *parts: Any) -> Any:
    weight = Weight(dict(zip(("weight", "scales", "biases"), parts, strict=True)), FOUR_BITS)
    return with_backward(partial(product, weight))(g, x)


def cases() -> Iterator[Case]:
    for rows in (256, 512, 4096):
        shape = rows // length_cut(), 8192 // length_cut(), 4096 // length_cut()
        one, other = (mx.compile(partial(step, side)) for side in (ours, builtin))
        made = partial(inputs, *shape)
        yield Case("quantized", "4 bits", shape, BF16, made, one, other, batch=10, memory=True)
