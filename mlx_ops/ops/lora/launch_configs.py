"""How the three LoRA kernels divide their work."""

from functools import partial
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from mlx_ops.runtime import matrix
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import SIMD, pieces
from mlx_ops.runtime.matrix import SIMDGROUP_MATRIX, MatrixUnits
from mlx_ops.runtime.tuned import Tunable, most_threads, require, require_counts

FILE = "lora/low_rank.h"
Product = Literal["project_down", "project_up", "weight_gradient"]


class Tiling(NamedTuple):
    """The launch config of one kernel.

    Attributes:
        simdgroups: The simdgroups of a threadgroup.
        block: The columns of a tile or, for `weight_gradient`, its rows.
        stages: The blocks that a pipeline keeps in threadgroup memory: 1 or 2.
        split_blocks: For `weight_gradient`, the blocks that each partial sum covers.
    """

    simdgroups: int
    block: int
    stages: int = 1
    split_blocks: int = 1


# The defaults for each padded rank. CUDA's are measured on an H100. Metal's loads are synchronous,
# so a second stage would gain nothing there.
_CUDA: dict[Product, dict[int, Tiling]] = {
    "project_down": {8: Tiling(4, 64, 2), 16: Tiling(4, 64, 2)},
    "project_up": {8: Tiling(4, 128), 16: Tiling(8, 64)},
    "weight_gradient": {8: Tiling(4, 64, 2, 4), 16: Tiling(4, 64, 2, 4)},
}
_METAL: dict[Product, Tiling] = {
    "project_down": Tiling(4, 64),
    "project_up": Tiling(4, 64),
    "weight_gradient": Tiling(8, 32, 1, 8),
}


def units_for(backend: str) -> MatrixUnits | None:
    """The adapters are float32, so whatever the model's type, the products are those of float32."""
    return matrix.units_for(backend, mx.float32)


def padded_rank(rank: int) -> int:
    """The rank in a tile, which is also its bucket."""
    return pieces(rank, 8) * 8


def memory_words(
    units: MatrixUnits, product: Product, tiling: Tiling, rank: int, itemsize: int
) -> int:
    """The threadgroup memory that a kernel takes, for a padded rank."""
    words, block, rows = units.shared_words, tiling.block, tiling.simdgroups * units.rows
    if product == "project_down":
        stage = words(units.rows, block, itemsize) + words(rank, block, 4)
        return tiling.simdgroups * tiling.stages * stage
    if product == "project_up":
        return words(rows, block, itemsize) + words(rows, rank, 4) + words(rank, block, 4)
    return tiling.stages * (words(block, rows, itemsize) + words(block, rank, 4))


def _parse(product: Product, backend: str, dtype: mx.Dtype, bucket: str, choice: Any) -> Tiling:
    tiling, units = Tiling(**choice), units_for(backend)
    if units is None:
        raise ValueError("this GPU has no LoRA kernels")
    require_counts(*tiling)
    require(tiling.simdgroups * SIMD <= most_threads(backend), "it has too many threads")
    require(tiling.block in (32, 64, 128), "a block must be 32, 64 or 128")
    require(tiling.stages <= 2, "there are at most 2 stages")
    words = memory_words(units, product, tiling, int(bucket), dtype.size)
    require(words <= units.memory_words, "it needs too much threadgroup memory")
    return tiling


TUNABLES = {
    product: Tunable(
        f"lora {product}",
        (FILE,),
        partial(_parse, product),
        units=lambda backend, _: units_for(backend),
    )
    for product in _CUDA
}


def tiling_for(
    context: Context, units: MatrixUnits, product: Product, rank: int, dtype: mx.Dtype
) -> Tiling:
    """The tuned tiling of a kernel for a padded rank, or else its default."""
    default = _METAL[product] if units == SIMDGROUP_MATRIX else _CUDA[product][rank]
    return TUNABLES[product].choices(context, dtype).get(str(rank), default)
