"""Multiplies many rows by a quantized weight: by dequantizing it first, where that is the faster.

The dequantized weight lives only for its one product. The backward pass makes it again.
"""

from typing import Any, cast

import mlx.core as mx

from mlx_ops.ops.matmul.weight import WEIGHT_FIELDS, Quantization, Weight
from mlx_ops.ops.quantized import launch_configs as configs
from mlx_ops.runtime import launch, matrix
from mlx_ops.runtime.autodiff import Pullback, one_by_one
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, ceil_div, settings_of
from mlx_ops.runtime.matrix import MatrixUnits
from mlx_ops.runtime.pacing import flushed, is_paced
from mlx_ops.runtime.passes import after, apply
from mlx_ops.runtime.plan import Op
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct
from mlx_ops.runtime.verification.examples import Maker
from mlx_ops.runtime.verification.kernels import Verification


def _kernel(units: MatrixUnits, dtype: mx.Dtype, quantization: Quantization) -> Kernel:
    rows, columns, threads = configs.TILE
    constants = {"ROWS": rows, "COLUMNS": columns, "THREADS": threads} | quantization.choices()
    return Kernel(
        "dequantize",
        (units.header, configs.FILE),
        struct("Config", {"T": TYPE_NAMES[dtype]}, constants),
        "ops::dequantize<ops::Config>(args, place, memory);\n",
        optional=WEIGHT_FIELDS,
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
        cached(_kernel, units, dtype, weight.quantization),
        weight.arrays,
        {"out": (weight.shape, dtype)},
        launch.split_grid(ceil_div(rows, tile_rows), ceil_div(columns, tile_columns), threads),
        settings_of(rows=rows, columns=columns),
    )["out"]


def dequantizes_first(context: Context, weight: Weight, dtype: mx.Dtype, rows: int) -> bool:
    """Whether `matmul` is the way to multiply this many rows."""
    return can_dequantize(context, weight, dtype) and configs.prefers_ours(context, dtype, rows)


def builtin(x: mx.array, weight: Weight, transpose: bool = True) -> mx.array:
    """MLX's product. It may be a step of a pass."""
    assert weight.quantization is not None
    call, options, names = (
        cast(Any, mx.quantized_matmul),
        weight.quantization._asdict(),
        [*weight.arrays][1:],
    )

    def product(x: mx.array, codes: mx.array, *others: mx.array) -> mx.array:
        named = dict(zip(names, others, strict=True))
        return cast(mx.array, call(x, codes, transpose=transpose, **named, **options))

    return apply(product, x, *weight.arrays.values())


def dequantized_for(context: Context, weight: Weight, x: mx.array) -> mx.array:
    """The weight in the type of `x`. It waits for `x`, or MLX could make it long before its use."""
    arrays = weight.arrays | {"scales": after(weight.arrays["scales"], [x])}
    return dequantize(context, weight._replace(arrays=arrays), x.dtype)


def freeing(context: Context, y: mx.array, floats: mx.array) -> mx.array:
    """`y`, a product with the dequantized weight `floats`, which MLX can free soon afterwards."""
    return flushed(context, y, floats) if is_paced(context, floats.size) else y


def _ours(context: Context, x: mx.array, weight: Weight, transpose: bool) -> mx.array:
    floats = dequantized_for(context, weight, x)
    return freeing(context, apply(lambda x, w: x @ (w.T if transpose else w), x, floats), floats)


def _op(
    context: Context, names: tuple[str, ...], quantization: Quantization, transpose: bool
) -> Op:
    def weight_in(arrays: Arrays) -> Weight:
        return Weight(dict(zip(names, arrays[1:], strict=True)), quantization)

    def forward(arrays: Arrays) -> Arrays:
        return [_ours(context, arrays[0], weight_in(arrays), transpose)]

    def definition(arrays: Arrays) -> Arrays:
        return [builtin(arrays[0], weight_in(arrays), transpose)]

    def backward(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        return [_ours(context, cotangents[0], weight_in(arrays), not transpose)]

    def of_scales_and_biases(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        return affine_gradients(arrays[0], weight_in(arrays), cotangents[0], transpose)

    def example(arrays: Arrays, make: Maker) -> Arrays:
        x, (rows, columns) = arrays[0], map(make.width, (weight := weight_in(arrays)).shape)
        own = weight.example(make, rows, columns)
        shape = *make.rows(x.shape[:-1]), columns if transpose else rows
        return [make.normal(shape, x.dtype), *(own[name] for name in names)]

    def oracle(arrays: Arrays) -> Arrays:
        floats = weight_in(arrays).dequantized(mx.float32)
        return [arrays[0] @ (floats.T if transpose else floats)]

    pullbacks = [Pullback((0,), backward, unread=(0,))]
    if "biases" in names:
        of = 1 + names.index("scales"), 1 + names.index("biases")
        pullbacks.append(Pullback(of, of_scales_and_biases, plain=True))
    how = Verification(example, oracle=oracle)
    return Op(context, forward, definition, pullbacks, batching=one_by_one, verification=how)


def affine_gradients(x: mx.array, weight: Weight, g: mx.array, transpose: bool = True) -> Arrays:
    """The gradients of the scales and the biases, by MLX's own rule."""

    def product(x: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
        arrays = weight.arrays | {"scales": scales, "biases": biases}
        return builtin(x, weight._replace(arrays=arrays), transpose)

    # If `x` were not an argument, MLX would walk the whole graph behind it.
    return mx.vjp(product, [x, weight.arrays["scales"], weight.arrays["biases"]], [g])[1][1:]


def matmul(context: Context, x: mx.array, weight: Weight, transpose: bool = True) -> mx.array:
    """As `mx.quantized_matmul`, by dequantizing first. `can_dequantize` must hold."""
    op = cached(_op, context, tuple(weight.arrays), weight.quantization, transpose)
    return op([x, *weight.arrays.values()])[0]
