"""Whose kernels make the experts' large products, and how ours divide their work."""

from typing import Any

import mlx.core as mx

from mlx_ops.ops.grouped import product
from mlx_ops.ops.grouped.product import Tiling
from mlx_ops.ops.grouped.terms import block_depth
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.matrix import SIMDGROUP_MATRIX, WGMMA, MatrixUnits
from mlx_ops.runtime.tuned import BUILTIN, KERNEL, Route, Tunable, require

KINDS = ("dense", "quantized")
LOADS = {"few rows": 128, "many rows": 512}  # the rows of an expert at which each is tuned
FEW_ROWS = 224

_HOPPER = {
    "dense, few rows": Tiling(8, 128, 3, 0, 2),
    "dense, many rows": Tiling(8, 128, 3, 0, 2),
    "quantized, few rows": Tiling(8, 128, 3, 0, 2),
    "quantized, many rows": Tiling(8, 128, 3, 0, 2),
}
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


def tiling_for(context: Context, dtype: mx.Dtype, quantized: bool, rows_each: float) -> Tiling:
    bucket = f"{KINDS[quantized]}, {'few rows' if rows_each <= FEW_ROWS else 'many rows'}"
    units = product.units_for(context.backend, dtype)
    if units == SIMDGROUP_MATRIX:
        default = _METAL._replace(simdgroups=16 // dtype.size)
    else:
        default = _HOPPER[bucket] if units == WGMMA else _OTHER_CUDA
    return TILINGS.choices(context, dtype).get(bucket, default)
