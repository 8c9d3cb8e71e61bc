"""The matrix units of each kind of GPU, as `kernels/matrix/` uses them."""

from typing import NamedTuple

import mlx.core as mx

from mlx_ops.runtime import backends

# A tile is padded to one of these widths, for which every GPU has instructions.
WIDTHS = (16, 32, 64, 80, 96, 128, 192, 256)


class MatrixUnits(NamedTuple):
    """One way to multiply tiles.

    Attributes:
        header: Its file in `kernels/`.
        rows: The rows of a product that one simdgroup holds.
        memory_words: The most threadgroup memory that a kernel may take.
    """

    header: str
    rows: int
    memory_words: int

    @property
    def backend(self) -> str:
        return "metal" if self == SIMDGROUP_MATRIX else "cuda"

    def shared_words(self, rows: int, columns: int, itemsize: int) -> int:
        """The threadgroup memory of a `SharedTile`."""
        if self == SIMDGROUP_MATRIX:
            return rows * (columns * itemsize + 16) // 4
        return rows * -(-columns * itemsize // 128) * 32

    def resident_words(self, rows: int, columns: int, itemsize: int) -> int:
        """The threadgroup memory of a `ResidentTile`."""
        return 0 if self == SIMDGROUP_MATRIX else self.shared_words(rows, columns, itemsize)


_KIB = 256  # words
SIMDGROUP_MATRIX = MatrixUnits("matrix/metal.h", 8, 32 * _KIB)
MMA = MatrixUnits("matrix/cuda/mma.h", 16, 99 * _KIB)
TF32 = MatrixUnits("matrix/cuda/tf32.h", 16, 99 * _KIB)
WGMMA = MatrixUnits("matrix/cuda/wgmma.h", 16, 227 * _KIB)


def units_for(backend: str, dtype: mx.Dtype) -> MatrixUnits | None:
    """The fastest units for operands of one type. Those for float32 also take mixed types.

    NVIDIA GPUs before compute capability 8 have none that we can use.
    """
    if backend == "metal":
        return SIMDGROUP_MATRIX
    capability = backends.compute_capability()[0]
    if capability < 8:
        return None
    return TF32 if dtype == mx.float32 else WGMMA if capability == 9 else MMA


def padded_width(size: int) -> int:
    return next(width for width in WIDTHS if size <= width)
