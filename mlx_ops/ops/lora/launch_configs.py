"""How the products of an adapter divide their work."""

from functools import partial
from typing import Any, Literal

import mlx.core as mx

from mlx_ops.ops.matmul import product
from mlx_ops.ops.matmul.factors import block_depth
from mlx_ops.ops.matmul.product import Tiling
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.matrix import TF32
from mlx_ops.runtime.tuned import Tunable, require

Kind = Literal["project_down", "project_up", "activation_gradient", "weight_gradient"]
NARROW = ("project_down", "weight_gradient")  # Their results are as wide as the rank.
BUCKETS = {"up to 16": 16, "over 16": 64}  # of the rank, with the rank at which each is tuned

# CUDA's are measured on an H100. Metal's loads are synchronous, so more stages would gain nothing.
_CUDA: dict[Kind, Tiling] = {
    "project_down": Tiling(8, 64, 3, 0, 2),
    "project_up": Tiling(8, 128, 1, 0, 2),
    "activation_gradient": Tiling(8, 128, 1, 0, 2),
    "weight_gradient": Tiling(8, 64, 3, 0, 2),
}
_METAL: dict[Kind, Tiling] = {
    "project_down": Tiling(4, 32, resident=4),
    "project_up": Tiling(4, 64),
    "activation_gradient": Tiling(4, 32),
    "weight_gradient": Tiling(8, 32, resident=4),
}


def fits(kind: Kind, backend: str, tiling: Tiling, dtype: mx.Dtype) -> bool:
    """Whether threadgroup memory holds the tiles, in whichever way the factors lie."""
    units = product.units_for(backend, dtype)
    assert units is not None
    words, rows = units.shared_words, tiling.rows(units)
    if kind not in NARROW:
        return 3 * words(rows, tiling.columns, dtype.size) <= units.memory_words
    # The products of float16 take the units of float32, which may have less memory.
    room = min(units.memory_words, TF32.memory_words)
    depth = block_depth(units, dtype)
    left = max(words(rows, depth, dtype.size), words(depth, rows, dtype.size))
    right = max(words(tiling.columns, depth, 4), words(depth, tiling.columns, 4))
    return tiling.stages * (left + right) <= room and tiling.columns <= 64


def _parse(kind: Kind, backend: str, dtype: mx.Dtype, bucket: str, choice: Any) -> Tiling:
    tiling = product.parse_tiling(backend, product.units_for(backend, dtype), choice)
    require(fits(kind, backend, tiling, dtype), "its tiles are too large")
    return tiling


TUNABLES = {
    kind: Tunable(
        f"lora {kind}",
        (product.FILE,),
        partial(_parse, kind),
        units=product.units_for,
    )
    for kind in _CUDA
}


def tiling_for(context: Context, kind: Kind, rank: int, dtype: mx.Dtype) -> Tiling:
    """The tuned tiling of a product, or else its default."""
    default = _METAL[kind] if context.backend == "metal" else _CUDA[kind]
    if not fits(kind, context.backend, default, dtype):  # as in float32, or on a smaller GPU
        default = default._replace(simdgroups=4, columns=64, stages=min(default.stages, 2))
    bucket = "up to 16" if rank <= 16 else "over 16"
    return TUNABLES[kind].choices(context, dtype).get(bucket, default)
