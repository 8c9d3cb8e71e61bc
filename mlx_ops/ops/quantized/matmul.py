"""Multiplies many rows by a quantized weight: by dequantizing it first, where that is the faster.

The dequantized weight lives only for its one product. The backward pass makes it again.
"""

from typing import Any, cast

import mlx.core as mx

from mlx_ops.ops.matmul.weight import Quantization, Weight, matrix_text
from mlx_ops.ops.quantized import launch_configs as configs
from mlx_ops.runtime import launch, matrix
from mlx_ops.runtime.autodiff import Pullback, differentiable, one_by_one, pull_back
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.internals import MIN_PACED_ELEMENTS, end_buffer
from mlx_ops.runtime.launch import Arrays, Function, after, ceil_div, settings_of
from mlx_ops.runtime.matrix import MatrixUnits
from mlx_ops.runtime.program import TYPE_NAMES, Kernel


def _kernel(
    units: MatrixUnits, dtype: mx.Dtype, parts: tuple[str, ...], quantization: Quantization
) -> Kernel:
    rows, columns, threads = configs.TILE
    tile = f"ops::SharedTile<{TYPE_NAMES[dtype]}, {rows}, {columns}, {threads}>"
    source = matrix_text("w", parts, quantization, "0", "args.w_rows")
    return Kernel(
        "dequantize",
        (units.header, configs.FILE),
        "",
        f"ops::dequantize<{tile}>({source}, args.out, place, memory);\n",
        contiguous=True,
        memory_words=units.shared_words(rows, columns, dtype.size),
        threads=threads,
    )


def can_dequantize(context: Context, weight: Weight, dtype: mx.Dtype) -> bool:
    return (
        context.has_kernels(dtype)
        and matrix.units_for(context.backend, dtype) is not None
        and weight.arrays["weight"].ndim == 2
        and weight.arrays["weight"].size > 0
        and weight.supports(dtype)
    )


def dequantize(context: Context, weight: Weight, dtype: mx.Dtype) -> mx.array:
    """The weight as floats, each rounded once. It has no derivative rules."""
    units, (rows, columns) = matrix.units_for(context.backend, dtype), weight.shape
    assert units is not None
    tile_rows, tile_columns, threads = configs.TILE
    return launch.launch(
        context,
        cached(_kernel, units, dtype, tuple(weight.arrays), weight.quantization),
        {f"w_{part}": array for part, array in weight.arrays.items()},
        {"out": (weight.shape, dtype)},
        launch.split_grid(ceil_div(rows, tile_rows), ceil_div(columns, tile_columns), threads),
        settings_of(w_rows=rows, w_columns=columns),
    )["out"]


def dequantizes_first(context: Context, weight: Weight, dtype: mx.Dtype, rows: int) -> bool:
    """Whether `matmul` is the way to multiply this many rows."""
    return can_dequantize(context, weight, dtype) and configs.prefers_ours(context, dtype, rows)


def builtin(x: mx.array, weight: Weight, transpose: bool = True) -> mx.array:
    call = cast(Any, mx.quantized_matmul)
    return cast(
        mx.array, call(x, weight.arrays["weight"], transpose=transpose, **weight.arguments())
    )


def dequantized_for(context: Context, weight: Weight, x: mx.array) -> mx.array:
    """The weight in the type of `x`, without a gradient.

    It waits for `x`, or else MLX could make it long before it is needed.
    """
    arrays = {name: mx.stop_gradient(array) for name, array in weight.arrays.items()}
    arrays["scales"] = after(arrays["scales"], [x])
    return dequantize(context, weight._replace(arrays=arrays), x.dtype)


def _ours(context: Context, x: mx.array, weight: Weight, transpose: bool) -> mx.array:
    floats = dequantized_for(context, weight, x)
    y = x @ (floats.T if transpose else floats)
    if context.backend != "cuda" or floats.size < MIN_PACED_ELEMENTS:
        return y
    # The buffers that the host encodes ahead would keep the weights of ten layers. See `Pacer`.
    return after(y, end_buffer(context, after(floats, [y])))


def _with_rules(
    context: Context, parts: tuple[str, ...], quantization: Quantization, transpose: bool
) -> Function:
    def weight_in(arrays: Arrays) -> Weight:
        return Weight(dict(zip(parts, arrays[1:], strict=True)), quantization)

    def forward(arrays: Arrays) -> Arrays:
        with mx.stream(context.stream):
            return [_ours(context, arrays[0], weight_in(arrays), transpose)]

    def definition(arrays: Arrays) -> Arrays:
        return [builtin(arrays[0], weight_in(arrays), transpose)]

    def backward(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        return [_ours(context, cotangents[0], weight_in(arrays), not transpose)]

    pullbacks = [Pullback((0,), backward, unread=(0,))]
    if "biases" in parts:
        of = 1 + parts.index("scales"), 1 + parts.index("biases")
        pullbacks.append(Pullback(of, lambda a, g, _: pull_back(definition, a, g, of)))
    return differentiable(context.stream, forward, definition, pullbacks, batching=one_by_one)


def matmul(context: Context, x: mx.array, weight: Weight, transpose: bool = True) -> mx.array:
    """As `mx.quantized_matmul`, by dequantizing first. `can_dequantize` must hold."""
    function = cached(_with_rules, context, tuple(weight.arrays), weight.quantization, transpose)
    return function([x, *weight.arrays.values()])[0]
