"""What DoRA adds to LoRA: each output is scaled by a magnitude over its merged weight's norm.

The norms come from the product back up, with the weight as its addend and an epilogue that sums
squares. The magnitudes' gradient comes from the scaled output, so the unscaled one is never stored.
"""

import mlx.core as mx

from mlx_ops.ops.matmul.factors import Partials
from mlx_ops.runtime import launch
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import Arrays, ceil_div, settings_of
from mlx_ops.runtime.program import TYPE_NAMES, Kernel

_THREADS, _SPAN = 64, 64  # of the kernel that sums columns, and the rows of one partial sum
_TINY = 2.0**-60


def inverse_norms(squares: mx.array) -> mx.array:
    """From the squared norms of the merged weight's rows. A row of zeros gives an output of 0."""
    return mx.where(squares == 0, 0, 1 / mx.sqrt(squares))


def factors_and_slopes(magnitudes: mx.array, squares: mx.array) -> Arrays:
    """What scales each output, and what turns `column_sums` into the magnitudes' gradient.

    That gradient comes from the scaled result, so the unscaled one is never stored. For that, a
    factor of 0 counts as a tiny one.
    """
    inverses = inverse_norms(squares)
    factors = magnitudes.astype(mx.float32) * inverses
    factors = factors + (factors == 0) * _TINY
    return [factors, inverses / factors]


def column_sums(context: Context, x: mx.array, y: mx.array) -> Partials:
    """The float32 sum of `x * y` over all axes but the last."""
    columns, pack = x.shape[-1], 16 // x.dtype.size
    rows, width = x.size // columns, 1 if columns % pack else pack
    splits = ceil_div(rows, _SPAN)
    body = f"ops::sum_columns<{TYPE_NAMES[x.dtype]}, {width}>(args, place);\n"
    results = launch.launch(
        context,
        Kernel("dora_sum_columns", ("lora/sums.h",), "", body, contiguous=True),
        {"x": x, "y": y},
        {"partials": ((columns,) if splits == 1 else (splits, 1, columns), mx.float32)},
        launch.split_grid(splits, ceil_div(columns, width * _THREADS), _THREADS),
        settings_of(rows=rows, columns=columns, span=_SPAN),
    )
    return Partials(results["partials"], (columns,), splits)
