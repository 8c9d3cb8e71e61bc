"""The summaries of segments and of masks, by which the kernels skip blocks.

`kernels/attention/segments.h` and `cells.h` describe them. They do not depend on any kernel's
tiling, so they are made once for both passes.
"""

import math
from functools import cache

import mlx.core as mx

from mlx_ops.ops.attention import visibility
from mlx_ops.ops.attention.arguments import Options, type_of_ids
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import (
    SIMD,
    Arrays,
    Grid,
    Named,
    Shape,
    ceil_div,
    launch,
    linear_grid,
    settings_of,
)
from mlx_ops.runtime.matrix import MatrixUnits
from mlx_ops.runtime.passes import concatenated
from mlx_ops.runtime.program import TYPE_NAMES, Kernel

SUMMARIZED_IDS, CELL = 16, 64
SHOWS, CHANGES = 1, 2  # the flags of a cell
MAX_SCORES = 1 << 33  # that one launch summarizes, since macOS ends a long one
_THREADS = 256  # in a threadgroup of the kernels that multiply no tiles


def threads(count: int) -> Grid:
    """At least this many threads, for a kernel that multiplies no tiles."""
    return linear_grid(ceil_div(count, _THREADS), _THREADS)


def cells(length: int) -> int:
    return ceil_div(length, CELL)


def covering(ids: slice) -> slice:
    """The summaries of these ids, which start where a summary does."""
    return slice(ids.start // SUMMARIZED_IDS, ceil_div(ids.stop, SUMMARIZED_IDS))


def of_segments(ids: mx.array) -> mx.array:
    """The summaries of ids of shape `(B, length)` in plain MLX, for a caller who reuses them."""
    count, length = ceil_div(ids.shape[1], SUMMARIZED_IDS), ids.shape[1]
    places = mx.minimum(mx.arange(count * SUMMARIZED_IDS), length - 1).reshape(count, -1)
    runs, bits = mx.stop_gradient(ids).astype(type_of_ids(ids.dtype))[:, places], mx.arange(32)
    present = ((runs[..., None] & 31 == bits.astype(runs.dtype)) & (runs[..., None] >= 0)).any(2)
    residues = (present.astype(mx.uint32) << bits.astype(mx.uint32)).sum(-1).astype(runs.dtype)
    return mx.stack([runs.min(-1), runs.max(-1), residues], -1)


@cache
def _segments_kernel(header: str, ids: mx.Dtype) -> Kernel:
    body = f"ops::summarize_segments<{TYPE_NAMES[ids]}>(args, place);\n"
    return Kernel(
        "summarize_segments",
        (header, "attention/segments.h"),
        "",
        body,
        shapes=("ids",),
        strides=("ids",),
    )


def _by_the_kernel(context: Context, units: MatrixUnits, ids: mx.array) -> mx.array:
    shape = len(ids), ceil_div(ids.shape[1], SUMMARIZED_IDS)
    outputs = {"summaries": ((*shape, 3), ids.dtype)}
    kernel, grid = _segments_kernel(units.header, ids.dtype), threads(math.prod(shape))
    return launch(context, kernel, {"ids": ids}, outputs, grid)["summaries"]


def sizes_of(shape: Shape) -> dict[str, int]:
    """The settings of the kernels in `cells.h`, for a mask of this shape."""
    return dict(zip(("batches", "heads", "queries", "keys"), shape, strict=True))


def cells_of(
    context: Context, kernel: Kernel, inputs: Named, shape: Shape, **numbers: float
) -> mx.array:
    """The table of a mask of this shape, by a kernel that calls `summarize_cells`."""
    (batch, heads, queries, keys), parts = shape, []
    step = max(MAX_SCORES // (batch * heads * keys * CELL), 1) * CELL
    for first in range(0, queries, step):
        count = min(step, queries - first)
        table = batch, heads, cells(count), cells(keys)
        settings = settings_of(
            **sizes_of((batch, heads, count, keys)), first_query=first, **numbers
        )
        outputs, grid = {"cells": (table, mx.uint8)}, threads(math.prod(table) * SIMD)
        parts.append(launch(context, kernel, inputs, outputs, grid, settings)["cells"])
    return concatenated(parts, 2)


@cache
def _mask_kernel(header: str) -> Kernel:
    body = "ops::summarize_cells<ops::MaskArray>(args, place);\n"
    return Kernel("summarize_mask", (header, "attention/cells.h"), "", body, strides=("mask",))


def names_made_for(options: Options) -> tuple[str, ...]:
    """The arrays that `added` gives a call."""
    has_ids = "segments" in options.names and options.lookback is None
    wanted = ("summaries", "query_summaries") * has_ids + ("cells",) * ("mask" in options.names)
    return tuple(name for name in wanted if name not in options.names)


def added(context: Context, units: MatrixUnits, options: Options, arrays: Arrays) -> Named:
    """The arrays of a call by name, with the summaries that it did not bring."""
    a, wanted = options.named(arrays), names_made_for(options)
    if "summaries" in wanted:
        a["summaries"] = _by_the_kernel(context, units, a["segments"])
    if "query_summaries" in wanted:
        is_shared = "query_segments" not in a and a["q"].shape[2] == a["k"].shape[2]
        a["query_summaries"] = (
            a["summaries"] if is_shared else _by_the_kernel(context, units, visibility.query_ids(a))
        )
    if "cells" in wanted:
        mask = a["mask"]
        a["cells"] = cells_of(context, _mask_kernel(units.header), {"mask": mask}, mask.shape)
    return a
