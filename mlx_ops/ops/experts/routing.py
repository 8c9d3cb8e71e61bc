"""Sorts the tokens' choices of experts into rows, and sums the rows for each token again.

A slot is one token's choice of one expert. The kernels are in `kernels/experts/routing.h`.
"""

import math
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.runtime import launch
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import SIMD, ceil_div, settings_of
from mlx_ops.runtime.program import TYPE_NAMES, Kernel

_FILES = ("experts/routing.h",)
_THREADS = 256
_SORT = Kernel(
    "sort_slots",
    _FILES,
    "",
    f"ops::sort_slots<{_THREADS}>(args, place, memory);\n",
    contiguous=True,
    memory_words=2 * _THREADS,
    threads=_THREADS,
)


class Routing(NamedTuple):
    """The slots in the order of their experts. All are int32.

    Attributes:
        offsets: Each expert's first row, and then the end of the last one's.
        slots: The slot of each row.
        tokens: The token of each row.
        experts: The expert of each row.
        rows: The row of each slot.
    """

    offsets: mx.array
    slots: mx.array
    tokens: mx.array
    experts: mx.array
    rows: mx.array


def sort_slots(context: Context, indices: mx.array, experts: int) -> Routing:
    """`indices` has a token's choices along its last axis."""
    outputs = dict.fromkeys(Routing._fields, ((indices.size,), mx.int32))
    outputs["offsets"] = (experts + 1,), mx.int32
    settings = settings_of(count=indices.size, groups=experts, choices=indices.shape[-1])
    grid = launch.linear_grid(experts, _THREADS)
    return Routing(**launch.launch(context, _SORT, {"indices": indices}, outputs, grid, settings))


def sum_slots(
    context: Context, x: mx.array, routing: Routing, shape: tuple[int, ...], dtype: mx.Dtype
) -> mx.array:
    """An array of this shape, in which each row is the sum of those of some adjacent slots."""
    width, columns, tokens = 16 // x.dtype.size, shape[-1], math.prod(shape[:-1])
    body = f"ops::sum_slots<{TYPE_NAMES[x.dtype]}, {width}>(args, place);\n"
    threads = min(ceil_div(columns, width * SIMD) * SIMD, _THREADS // 2)
    return launch.launch(
        context,
        Kernel("sum_slots", _FILES, "", body, contiguous=True),
        {"x": x, "rows": routing.rows},
        {"out": (shape, dtype)},
        launch.split_grid(tokens, ceil_div(columns, width * threads), threads),
        settings_of(tokens=tokens, choices=len(x) // tokens, columns=columns),
    )["out"]
