"""What DoRA adds to LoRA: each output is scaled by a magnitude over its merged weight's norm."""

import mlx.core as mx

from mlx_ops.ops.lora import low_rank, products
from mlx_ops.runtime import launch
from mlx_ops.runtime.autodiff import Pullback, differentiable, one_by_one
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, Function, ceil_div, settings_of
from mlx_ops.runtime.program import TYPE_NAMES, Kernel

_THREADS, _SPAN = 64, 64  # of the kernel that sums columns, and the rows of one partial sum
_TINY = 2.0**-60


def merged_norms(
    context: Context, weight: mx.array, a: mx.array, b: mx.array, scale: float
) -> mx.array:
    """The norm of each row of `weight + scale * (a @ b).T`, in float32 and without a gradient."""
    with mx.stream(context.stream):
        arrays = [weight, a.astype(mx.float32), b.astype(mx.float32)]
        squares = cached(_norms, context, float(scale))([mx.stop_gradient(x) for x in arrays])
        return mx.sqrt(squares[0])


def project_up(
    context: Context, y: mx.array, low: mx.array, b: mx.array, scale: float, factors: mx.array
) -> mx.array:
    """`factors * (y + scale * low @ b)`, rounded once. There is a factor for each column.

    The factors' gradient comes from the result, so the unscaled sum is never stored. For that, a
    factor of 0 counts as a tiny one.
    """
    with mx.stream(context.stream):
        factors = factors.astype(mx.float32) + (factors == 0) * _TINY
        out = low_rank.project_up(context, y, low, b, scale, mx.stop_gradient(factors))
        return cached(_as_scaled_by, context)([out, factors])[0]


def _norms(context: Context, scale: float) -> Function:
    def forward(arrays: Arrays) -> Arrays:
        weight, a, b = arrays
        return [products.squared_norms(context, weight, a, b, scale)]

    def definition(arrays: Arrays) -> Arrays:
        weight, a, b = arrays
        return [mx.sum(mx.square(weight + scale * (a @ b).T), 1)]

    return differentiable(context.stream, forward, definition, batching=one_by_one)


def _as_scaled_by(context: Context) -> Function:
    """Gives back an array that has been multiplied by some factors, with their gradient."""

    def definition(arrays: Arrays) -> Arrays:
        out, factors = arrays
        return [(out * (factors / mx.stop_gradient(factors))).astype(out.dtype)]

    def backward(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        (out, factors), (g,) = arrays, cotangents
        return [g, _sum_columns(context, g, out) / factors]

    pullbacks = [Pullback((0, 1), backward)]
    return differentiable(
        context.stream, lambda arrays: arrays[:1], definition, pullbacks, batching=one_by_one
    )


def _sum_columns(context: Context, x: mx.array, y: mx.array) -> mx.array:
    """The float32 sum of `x * y` over all axes but the last."""
    columns, pack = x.shape[-1], 16 // x.dtype.size
    rows, width = x.size // columns, 1 if columns % pack else pack
    body = f"ops::sum_columns<{TYPE_NAMES[x.dtype]}, {width}>(args, place);\n"
    partials = launch.launch(
        context,
        Kernel("dora_sum_columns", ("lora/sums.h",), "", body, contiguous=True),
        {"x": x, "y": y},
        {"partials": ((ceil_div(rows, _SPAN), columns), mx.float32)},
        launch.split_grid(ceil_div(rows, _SPAN), ceil_div(columns, width * _THREADS), _THREADS),
        settings_of(rows=rows, columns=columns, span=_SPAN),
    )
    return products.sum_partials(context, partials["partials"], (columns,))[0]
