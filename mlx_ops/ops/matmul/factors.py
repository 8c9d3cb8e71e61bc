"""The factors of a product, and the tiles and loaders that each one gets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.matmul.weight import WEIGHT_FIELDS, Quantization, Weight
from mlx_ops.runtime.launch import Named, Shape
from mlx_ops.runtime.matrix import MMA, SIMDGROUP_MATRIX, WGMMA, MatrixUnits
from mlx_ops.runtime.passes import after, apply
from mlx_ops.runtime.program import TYPE_NAMES

RANK_BLOCK = 16  # the fewest terms in one block of a sum over the rank
_CONCATENATED = ("second", "third", "fourth")
MAX_CONCATENATED = 1 + len(_CONCATENATED)
OPTIONAL_FIELDS = (*WEIGHT_FIELDS, "indices", *_CONCATENATED, "sum")
_ONE_PARTIAL = {"splits": 1, "step": 0, "offset": 0}


def block_depth(units: MatrixUnits, dtype: mx.Dtype) -> int:
    """The terms in one block of any other sum. On CUDA they fill one panel of a tile."""
    return 32 if units == SIMDGROUP_MATRIX else 128 // dtype.size


class Partials(NamedTuple):
    """A float32 array of this `shape`, as a sum that has yet to be made.

    Attributes:
        array: `(splits, matrices, size)`. If the first two would be 1, it is the sum itself.
        matrix: Which of the matrices is meant.
    """

    array: mx.array
    shape: Shape
    splits: int = 1
    matrices: int = 1
    matrix: int = 0

    @property
    def is_summed(self) -> bool:
        return self.splits == self.matrices == 1

    def settings(self) -> dict[str, int]:
        size = math.prod(self.shape)
        return {"splits": self.splits, "step": self.matrices * size, "offset": self.matrix * size}


class Form(NamedTuple):
    """All of a `Factor` that is fixed when its kernel is compiled."""

    quantization: Quantization | None
    arrays: int
    transposed: bool
    per_group: bool
    precise: bool
    sums: bool


class Factor(NamedTuple):
    """One side of a product. `kernels/matmul/factors.h` reads its arrays and settings.

    Attributes:
        source: A `Weight`, or an array whose last axis is the columns. A left factor with a `scale`
            may also be `Partials`, which the kernel sums as it loads them.
        transposed: Whether the sum runs down its rows. Otherwise it runs along its columns.
        indices: Its rows, in the order in which they are taken.
        per_group: Whether its first axis counts the groups.
        scale: If given, the factor is float32, keeps its precision, and is multiplied by this.
        shift: With `scale`, how far the factor is moved across the sum, and along it.
        concatenated: With `scale`, up to three more arrays like the source, whose columns follow
            its own. Each has a multiple of 8.
    """

    source: Weight | Partials | mx.array
    transposed: bool = False
    indices: mx.array | None = None
    per_group: bool = False
    scale: float | None = None
    shift: tuple[int, int] = (0, 0)
    concatenated: Sequence[mx.array] = ()

    @property
    def weight(self) -> Weight:
        if isinstance(self.source, Weight):
            return self.source
        return Weight(
            {"weight": self.source.array if isinstance(self.source, Partials) else self.source}
        )

    @property
    def partials(self) -> Partials | None:
        """The source, if the kernel must sum it."""
        return (
            self.source if isinstance(self.source, Partials) and not self.source.is_summed else None
        )

    @property
    def stored(self) -> tuple[int, int]:
        """The rows and columns of one matrix, before any rows are gathered."""
        if isinstance(self.source, Weight) or self.per_group:
            return self.weight.shape
        return math.prod(self.source.shape[:-1]), self.source.shape[-1]

    @property
    def shape(self) -> tuple[int, int]:
        """The factor's size across the sum, and along it."""
        rows, columns = self.stored
        rows = rows if self.indices is None else self.indices.size
        columns *= 1 + len(self.concatenated)
        return (columns, rows) if self.transposed else (rows, columns)

    def as_array(self) -> mx.array:
        """The factor's rows, for MLX's own ops, which do not gather."""
        rows = self.weight.arrays["weight"].reshape(self.stored)
        return rows if self.indices is None else apply(lambda x, i: x[i], rows, self.indices)

    def after(self, other: mx.array) -> "Factor":
        """An equal factor, whose array `mx.compile` makes again and does not keep from earlier."""
        return self._replace(source=after(self.weight.arrays["weight"], [other]))

    def form(self) -> Form:
        flags = self.transposed, self.per_group, self.scale is not None, self.partials is not None
        return Form(self.weight.quantization, 1 + len(self.concatenated), *flags)

    def inputs(self) -> Named:
        arrays = self.weight.arrays | ({} if self.indices is None else {"indices": self.indices})
        return arrays | dict(zip(_CONCATENATED, self.concatenated, strict=False))

    def settings(self) -> dict[str, float]:
        values: dict[str, float] = dict(zip(("rows", "columns"), self.stored, strict=True))
        if self.scale is not None:
            values |= {"scale": float(self.scale), "across": self.shift[0], "along": self.shift[1]}
            values |= self.partials.settings() if self.partials else _ONE_PARTIAL
        return values


# A left factor, and then one right factor or two. Two make the two halves of the result's columns.
Term = tuple[Factor, ...]
Forms = tuple[Form, ...]


class Blocking(NamedTuple):
    """How a kernel cuts its terms into blocks. `width` is that of one right factor."""

    units: MatrixUnits
    dtype: mx.Dtype
    threads: int
    rows: int
    width: int
    rank_block: int

    @property
    def _splits(self) -> bool:
        """Whether precise factors are split in two, as `kernels/matrix/split.h` describes."""
        return self.units in (WGMMA, MMA)

    def depth(self, term: Forms) -> int:
        """The terms of the sum in one block."""
        return self.rank_block if term[0].precise else block_depth(self.units, self.dtype)

    def columns(self, term: Forms) -> int:
        """The columns of the accumulator."""
        return (len(term) - 1) * self._tile(term, 1)[1]

    def _tile(self, term: Forms, side: int) -> tuple[mx.Dtype, int, int]:
        """The type of a factor's tile, and its size across the sum and along it."""
        across, along = self.width if side else self.rows, self.depth(term)
        if not term[side].precise:
            return self.dtype, across, along
        if not self._splits:
            return mx.float32, across, along
        return (
            (mx.bfloat16, across, 3 * along)
            if term[0].precise
            else (mx.bfloat16, 2 * across, along)
        )

    def _stored_tile(self, term: Forms, side: int) -> tuple[mx.Dtype, int, int]:
        dtype, across, along = self._tile(term, side)
        return (dtype, along, across) if term[side].transposed else (dtype, across, along)

    def stage_words(self, term: Forms) -> int:
        tiles = (self._stored_tile(term, side) for side in range(len(term)))
        return sum(self.units.shared_words(rows, columns, t.size) for t, rows, columns in tiles)

    def _copies(self, term: Forms, side: int) -> tuple[int, int, bool]:
        """How many copies of a precise factor a tile holds, which has the low parts, and whether
        they lie in a row.
        """
        if not self._splits:
            return 1, 1, False
        if term[0].precise:
            return 3, 2 if side else 1, not term[side].transposed
        return 2, 1, term[side].transposed

    def choices(self, term: Forms, side: int) -> tuple[dict[str, str], dict[str, int]]:
        """The types and the constants of one factor, which is `F` in the kernel."""
        form, (dtype, rows, columns) = term[side], self._stored_tile(term, side)
        constants = {
            "TILE_ROWS": rows,
            "TILE_COLUMNS": columns,
            "DEPTH": self.depth(term),
            "IS_RIGHT": side > 0,
            "TRANSPOSED": form.transposed,
            "PER_GROUP": form.per_group,
            "PRECISE": form.precise,
        }
        if form.precise:
            constants |= zip(
                ("COPIES", "LOW_COPY", "COPIES_IN_A_ROW"), self._copies(term, side), strict=True
            )
            constants |= {"ARRAYS": form.arrays, "SUMS": form.sums}
        if form.quantization:
            constants |= form.quantization.choices()
        return {"Element": TYPE_NAMES[dtype]}, constants
