"""Which heads are taken in slices, and the launch configs of those kernels."""

from typing import Literal, NamedTuple

import mlx.core as mx

from mlx_ops.runtime import matrix
from mlx_ops.runtime.launch import ceil_div
from mlx_ops.runtime.matrix import MMA, SIMDGROUP_MATRIX, TF32, WGMMA, MatrixUnits

LARGEST_KEY, LARGEST_VALUE = 576, 512

# The first two are the forward kernel. Then come the backward pass's first step, and its products.
# The last makes the gradient of an operand of `score_mod`, at every head size.
Pass = Literal[
    "sliced_forward",
    "sliced_decode",
    "sliced_scores",
    "sliced_queries",
    "sliced_keys",
    "sliced_values",
    "sliced_operand",
]
FORWARD: tuple[Pass, ...] = ("sliced_forward", "sliced_decode")
PRODUCTS: tuple[Pass, ...] = ("sliced_queries", "sliced_keys", "sliced_values")

# The backward pass stores scores for as many queries as take this many times the memory of all the
# queries, or else this many bytes.
WORKSPACE_RATIO, MIN_WORKSPACE_BYTES = 4, 1 << 26


def has_kernels(key_size: int, value_size: int) -> bool:
    """Whether any kernel takes heads of these sizes."""
    return key_size <= LARGEST_KEY and value_size <= LARGEST_VALUE


class Slicing(NamedTuple):
    """The launch config of one kernel. It starts as `Tiling` does, with any number of stages.

    Attributes:
        depth: The features in one slice of a sum over them.
        columns: The most features of a result that a threadgroup makes.
        terms: The rows of a block that it takes at once, in a sum over those.
    """

    simdgroups: int
    block: int
    stages: int
    resident: int
    depth: int
    columns: int
    terms: int

    def column_tiles(self, size: int) -> tuple[int, int]:
        """How many threadgroups share a result of this size, and the columns of each."""
        width = matrix.padded_width(max(ceil_div(size, ceil_div(size, self.columns)), 32))
        width = ceil_div(width, 32) * 32  # Quantized values come in runs of 32.
        return ceil_div(size, width), width


# In the backward pass a block is as long as a tile.
_ALL = {
    WGMMA: Slicing(8, 128, 4, 1, 64, 256, 64),
    MMA: Slicing(4, 64, 3, 1, 64, 256, 32),
    TF32: Slicing(4, 64, 3, 1, 32, 128, 32),
    SIMDGROUP_MATRIX: Slicing(4, 32, 1, 1, 64, 256, 16),
}
HOPPER: dict[Pass, Slicing] = {
    "sliced_forward": Slicing(8, 64, 4, 1, 128, 256, 64),
    "sliced_decode": Slicing(4, 64, 3, 2, 128, 256, 64),
    "sliced_scores": _ALL[WGMMA]._replace(stages=5),
    "sliced_operand": Slicing(4, 64, 4, 2, 64, 256, 64),
}


def slicing_for(units: MatrixUnits, kernel: Pass) -> Slicing:
    return HOPPER.get(kernel, _ALL[units]) if units == WGMMA else _ALL[units]


def stored_type(units: MatrixUnits, dtype: mx.Dtype) -> mx.Dtype:
    """The type of the backward pass's stored scores. The units for half types round them anyway."""
    return dtype if units in (WGMMA, MMA) else mx.float32


def result_size(kernel: Pass, sizes: tuple[int, int]) -> int:
    return sizes[kernel not in ("sliced_queries", "sliced_keys")]


def memory_words(
    units: MatrixUnits, kernel: Pass, s: Slicing, sizes: tuple[int, int], dtype: mx.Dtype
) -> int:
    """The threadgroup memory that a kernel takes."""
    rows, stored, words = (
        s.simdgroups * units.rows,
        stored_type(units, dtype).size,
        units.shared_words,
    )
    pair = words(rows, s.depth, dtype.size) + words(s.block, s.depth, dtype.size)
    factor = words(s.terms, s.column_tiles(result_size(kernel, sizes))[1], dtype.size)
    if kernel in FORWARD:
        return s.stages * max(pair, factor)
    if kernel == "sliced_operand":
        return s.stages * pair
    if kernel == "sliced_scores":
        return s.stages * pair + 2 * words(rows, s.block, stored)
    weights = (rows, s.terms) if kernel == "sliced_queries" else (s.terms, rows)
    return s.stages * (words(*weights, stored) + factor)


def live_words(kernel: Pass, s: Slicing, sizes: tuple[int, int]) -> int:
    """The 32-bit words of the fragments that a thread holds at once on Metal."""
    if kernel == "sliced_operand":
        return 3 * s.block // 4
    result = s.column_tiles(result_size(kernel, sizes))[1]
    scores = s.block * (2 if kernel == "sliced_scores" else kernel in FORWARD)
    return (scores + result * (kernel != "sliced_scores")) // 4
