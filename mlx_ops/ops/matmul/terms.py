"""The factors of a product, and the tiles and loaders that each one gets."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.matmul.weight import Quantization, Weight, matrix_text
from mlx_ops.runtime.launch import Named, after
from mlx_ops.runtime.matrix import MMA, SIMDGROUP_MATRIX, WGMMA, MatrixUnits
from mlx_ops.runtime.program import TYPE_NAMES

RANK_BLOCK = 16  # the fewest terms in one block of a sum over the rank


def block_depth(units: MatrixUnits, dtype: mx.Dtype) -> int:
    """The terms in one block of any other sum. On CUDA they fill one panel of a tile."""
    return 32 if units == SIMDGROUP_MATRIX else 128 // dtype.size


class Form(NamedTuple):
    """All of a `Factor` that its kernel's text depends on."""

    parts: tuple[str, ...]
    quantization: Quantization | None
    beside: int
    transposed: bool
    gathered: bool
    per_group: bool
    precise: bool


class Factor(NamedTuple):
    """One side of a product.

    Attributes:
        source: A `Weight`, or an array whose last axis is the columns.
        transposed: Whether the sum runs down its rows. Otherwise it runs along its columns.
        indices: Its rows, in the order in which they are taken.
        per_group: Whether its first axis counts the groups.
        scale: If given, the factor is float32, keeps its precision, and is multiplied by this.
        shift: With `scale`, how far the factor is moved across the sum, and along it.
        beside: With `scale`, more arrays like the source, whose columns follow its own. Each has a
            multiple of 8.
    """

    source: Weight | mx.array
    transposed: bool = False
    indices: mx.array | None = None
    per_group: bool = False
    scale: float | None = None
    shift: tuple[int, int] = (0, 0)
    beside: Sequence[mx.array] = ()

    @property
    def weight(self) -> Weight:
        return self.source if isinstance(self.source, Weight) else Weight({"weight": self.source})

    @property
    def stored(self) -> tuple[int, int]:
        """The rows and columns of one matrix, before any rows are gathered."""
        if isinstance(self.source, Weight) or self.per_group:
            return self.weight.shape
        return self.source.size // self.source.shape[-1], self.source.shape[-1]

    @property
    def shape(self) -> tuple[int, int]:
        """Its size across the sum, and along it."""
        rows, columns = self.stored
        rows = rows if self.indices is None else self.indices.size
        columns *= 1 + len(self.beside)
        return (columns, rows) if self.transposed else (rows, columns)

    def as_array(self) -> mx.array:
        """Its rows, for MLX's own ops, which do not gather."""
        rows = self.weight.arrays["weight"].reshape(self.stored)
        return rows if self.indices is None else rows[self.indices]

    def after(self, other: mx.array) -> "Factor":
        """The same factor. `mx.compile` then makes its array again, and keeps no earlier one."""
        return self._replace(source=after(self.weight.arrays["weight"], [other]))

    def form(self) -> Form:
        arrays, quantization = self.weight
        flags = self.transposed, self.indices is not None, self.per_group, self.scale is not None
        return Form(tuple(arrays), quantization, len(self.beside), *flags)

    def inputs(self, name: str) -> Named:
        arrays = self.weight.arrays | ({} if self.indices is None else {"indices": self.indices})
        arrays |= {f"beside{k}": array for k, array in enumerate(self.beside)}
        return {f"{name}_{part}": array for part, array in arrays.items()}

    def settings(self, name: str) -> dict[str, float]:
        values: dict[str, float] = dict(zip(("rows", "columns"), self.stored, strict=True))
        if self.scale is not None:
            values |= {"scale": float(self.scale), "across": self.shift[0], "along": self.shift[1]}
        return {f"{name}_{key}": value for key, value in values.items()}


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

    def _split_arguments(self, term: Forms, side: int) -> str:
        if not self._splits:
            return "1, 1, false"
        if term[0].precise:
            return f"3, {2 if side else 1}, {int(not term[side].transposed)}"
        return f"2, 1, {int(term[side].transposed)}"

    def text(self, term: Forms, side: int, name: str, sums_rows: bool) -> str:
        """The expression for a factor. `sums_rows` says that the sum runs over a group's rows."""
        form, rows = term[side], f"args.{name}_rows"
        index = "work.group" if form.per_group else "0"
        # A factor ends where its group does, so that the rest of its tile is zero.
        end = "work.end" if sums_rows else rows if side or form.transposed else "work.end_row"
        if form.gathered:
            whole = matrix_text(name, form.parts, None, index, rows)
            matrix = f"ops::gathered({whole}, args.{name}_indices, {end})"
        else:
            matrix = matrix_text(name, form.parts, form.quantization, index, end)
        first, start = "work.first_column" if side else "work.first_row", "work.start"
        if form.precise:
            others = "".join(f", args.{name}_beside{k}" for k in range(form.beside))
            matrix = f"ops::side_by_side({matrix}{others})"
            matrix = f"ops::split<{self._split_arguments(term, side)}>({matrix}, args.{name}_scale)"
            first, start = f"{first} - args.{name}_across", f"{start} - args.{name}_along"
        dtype, *shape = self._stored_tile(term, side)
        tile = f"ops::SharedTile<{TYPE_NAMES[dtype]}, {shape[0]}, {shape[1]}, {self.threads}>"
        where = f"{first}, {start}, {self.depth(term)}"
        return f"ops::factor<{tile}, {int(form.transposed)}>({matrix}, {where})"
