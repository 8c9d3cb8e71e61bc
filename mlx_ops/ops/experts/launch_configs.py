"""Whose kernels make the experts' large products, and how ours divide their work."""

from typing import Any

import mlx.core as mx

from mlx_ops.ops.matmul import product
from mlx_ops.ops.matmul.factors import block_depth
from mlx_ops.ops.matmul.product import Tiling
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.matrix import SIMDGROUP_MATRIX, WGMMA, MatrixUnits
from mlx_ops.runtime.tuned import BUILTIN, KERNEL, Route, Tunable, require

KINDS = ("dense", "quantized")
LOADS = {"few rows": 128, "many rows": 512}  # the rows of an expert at which each is tuned
FEW_ROWS = 224

PRODUCTS = ("other products", "gate and up")

# These are measured on an H100.
_HOPPER, _HOPPER_DEQUANTIZING_TWO = Tiling(8, 128, 3, 0, 2), Tiling(8, 256, 4, 1)
_OTHER_CUDA = Tiling(4, 128, 3)
_METAL = Tiling(8, 64)


def fits(units: MatrixUnits, tiling: Tiling, dtype: mx.Dtype) -> bool:
    """Whether threadgroup memory holds the stages, and then the three tiles of an epilogue."""
    words, rows = units.shared_words, tiling.rows(units)
    stages = tiling.stages * words(rows + tiling.columns, block_depth(units, dtype), dtype.size)
    return max(stages, 3 * words(rows, tiling.columns, dtype.size)) <= units.memory_words


def _parse(backend: str, dtype: mx.Dtype, bucket: str, choice: Any) -> Tiling:
    tiling = product.parse_tiling(backend, units := product.units_for(backend, dtype), choice)
    require(units and fits(units, tiling, dtype), "its tiles are too large")
    require(tiling.columns >= 64, "a tile needs 64 columns")
    return tiling


TILINGS = Tunable("experts", (product.FILE,), _parse, units=product.units_for)
ROUTE = Route("experts matmul", (product.FILE,), units=product.units_for)


def multiplies(context: Context, dtype: mx.Dtype, quantized: bool) -> bool:
    """Whether our kernels make the large products. By default they do where we have measured."""
    measured = quantized or product.units_for(context.backend, dtype) == WGMMA
    default = KERNEL if context.backend == "cuda" and measured else BUILTIN
    return ROUTE.choices(context, dtype).get(KINDS[quantized], default) == KERNEL


def tiling_for(
    context: Context, dtype: mx.Dtype, quantized: bool, rows_each: float, first: bool
) -> Tiling:
    """`first` is for the product that makes `gate` and `up`."""
    load = "few rows" if rows_each <= FEW_ROWS else "many rows"
    units = product.units_for(context.backend, dtype)
    if units == SIMDGROUP_MATRIX:
        default = _METAL._replace(simdgroups=16 // dtype.size)
    elif units == WGMMA:
        default = _HOPPER_DEQUANTIZING_TWO if quantized and first else _HOPPER
    else:
        default = _OTHER_CUDA
    bucket = f"{KINDS[quantized]}, {load}, {PRODUCTS[first]}"
    return TILINGS.choices(context, dtype).get(bucket, default)
