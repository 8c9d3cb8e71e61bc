"""Launches a sum of matrix products with an epilogue. The kernels are in `kernels/matmul/`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops.matmul.terms import RANK_BLOCK, Blocking, Forms, Term
from mlx_ops.runtime import launch, matrix
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import SIMD, Named, Outputs, Shape, ceil_div, settings_of
from mlx_ops.runtime.matrix import WGMMA, MatrixUnits
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct
from mlx_ops.runtime.tuned import max_threads, require, require_counts

FILE = "matmul/activation.h"  # It includes all the others.
WHOLE_SUM = 1 << 30


class Tiling(NamedTuple):
    """The launch config of a product.

    Attributes:
        simdgroups: The simdgroups of a threadgroup, which each take 8 or 16 rows of its tile.
        columns: The most columns of a tile.
        stages: The blocks in threadgroup memory at once.
        lag: 1 if the product of one block may still run while the next one starts, or else 0.
        resident: The threadgroups that are meant to share a core.
    """

    simdgroups: int
    columns: int
    stages: int = 1
    lag: int = 0
    resident: int = 1

    def rows(self, units: MatrixUnits) -> int:
        return self.simdgroups * units.rows


def parse_tiling(backend: str, units: MatrixUnits | None, choice: Any) -> Tiling:
    """A stored tiling, checked in all but its memory."""
    tiling = Tiling(**choice)
    require(units is not None, "this GPU has no matrix units for it")
    require_counts(tiling.simdgroups, tiling.columns, tiling.stages, tiling.resident)
    require(tiling.simdgroups * SIMD <= max_threads(backend), "it has too many threads")
    require(tiling.simdgroups * tiling.resident <= 32, "too many threads would share a core")
    require(units != WGMMA or tiling.simdgroups % 4 == 0, "simdgroups must come in fours")
    require(tiling.columns in (32, 64, 128, 256), "the columns must be 32, 64, 128 or 256")
    require(tiling.lag == 0 or (tiling.lag == 1 and tiling.stages > 2), "a lag needs 3 stages")
    return tiling


def units_for(backend: str, dtype: mx.Dtype, mixed: bool = False) -> MatrixUnits | None:
    """`mixed` is for a product of `dtype` with a precise factor, for which float16 has no range."""
    return matrix.units_for(backend, mx.float32 if mixed and dtype == mx.float16 else dtype)


class Epilogue(NamedTuple):
    """What becomes of the sum.

    Attributes:
        name: Its struct in `kernels/matmul/`.
        tiles: The tiles of the result's type that it keeps in threadgroup memory.
        optional: The arrays that a launch may leave out.
        constants: Its compile-time choices.
        loads_early: Whether it loads its tiles while the products run, if there is room for that.
    """

    name: str
    tiles: int = 0
    optional: tuple[str, ...] = ()
    constants: tuple[tuple[str, int], ...] = ()
    loads_early: bool = False


def _name(term: int, side: int) -> str:
    return f"{('left', 'right', 'other')[side]}{term}"


def _kernel(
    name: str,
    backend: str,
    blocking: Blocking,
    tiling: Tiling,
    terms: tuple[Forms, ...],
    epilogue: Epilogue,
    division: str,
) -> Kernel:
    units, lines, ring = blocking.units, [], 0
    for number, term in enumerate(terms):
        # A sum over the rank is too short for more stages.
        stages, lag = (1, 0) if term[0].precise else (tiling.stages, tiling.lag)
        ring = max(ring, stages * blocking.stage_words(term))
        left, *rights = (
            blocking.text(term, side, _name(number, side), division == "sum_over_a_group")
            for side in range(len(term))
        )
        right = rights[0] if len(rights) == 1 else f"ops::stacked({', '.join(rights)})"
        blocks = f"work.blocks(args.depth{number}, {blocking.depth(term)})"
        lines.append(
            f"ops::add_product<{stages}, {lag}, {int(term[0].precise)}>(c, {left},\n{right},\n"
            f"{blocks}, wanted, place, memory);\n"
        )
    tiles = epilogue.tiles * units.shared_words(blocking.rows, blocking.width, blocking.dtype.size)
    early = epilogue.loads_early and (ring + tiles) * tiling.resident <= units.memory_words
    last = f"ops::{epilogue.name}<ops::Config>"
    where = f"args, work, place, memory + {ring * early}"
    lines.insert(0 if early else len(lines), f"{last}::load({where});\n")
    columns = blocking.columns(terms[0]) if terms else blocking.width
    sizes = {"ROWS": blocking.rows, "WIDTH": blocking.width, "THREADS": blocking.threads}
    return Kernel(
        name,
        (*("elementwise/cuda_math.h",) * (backend == "cuda"), units.header, FILE),
        struct("Config", {"T": TYPE_NAMES[blocking.dtype]}, sizes | dict(epilogue.constants)),
        f"const ops::Work work = ops::{division}<ops::Config>(args, place);\n"
        "if (work.first_row >= work.end_row) return;\n"
        "const bool wanted = ops::has_wanted_rows(work.end_row - work.first_row, place);\n"
        f"ops::Accumulator<{columns}> c;\nc.clear();\n{''.join(lines)}"
        + "ops::wait_for_tiles();\n" * bool(epilogue.tiles)
        + f"{last}::finish(c, {where});\n",
        optional=epilogue.optional,
        contiguous=True,
        memory_words=ring + tiles if early else max(ring, tiles),
        threads=blocking.threads,
        resident_groups=tiling.resident,
    )


class Product(NamedTuple):
    """A sum of terms, each the product of a left factor and a right one.

    Attributes:
        context: Where it runs.
        dtype: The type of all factors that are not precise.
        size: The rows and columns of the result.
        terms: There may be none, if the epilogue has an addend.
        offsets: For groups, the first row of each and then the end of the last. If the left factors
            are transposed, each group's rows are summed into a result of its own. Otherwise each
            group's rows are multiplied by that group's right factors.
    """

    context: Context
    dtype: mx.Dtype
    size: tuple[int, int]
    terms: Sequence[Term]
    offsets: mx.array | None = None

    @property
    def units(self) -> MatrixUnits:
        mixed = any(
            left.scale is None and right.scale is not None for left, right, *_ in self.terms
        )
        units = units_for(self.context.backend, self.dtype, mixed)
        assert units is not None
        return units

    def _rank_block(self, epilogue: Epilogue) -> int:
        """Each block of a sum over the rank waits for memory, so a large rank takes deeper ones."""
        if self.units != WGMMA or epilogue.tiles > 1 or [len(term) for term in self.terms] != [2]:
            return RANK_BLOCK  # There is no room for them.
        return RANK_BLOCK * (2 if self.terms[0][0].shape[1] > RANK_BLOCK else 1)

    def width(self, tiling: Tiling) -> int:
        """The columns of the result that a threadgroup takes."""
        return tiling.columns // (len(self.terms[0]) - 1 if self.terms else 1)

    def run(
        self,
        name: str,
        tiling: Tiling,
        epilogue: Epilogue,
        inputs: Named,
        outputs: Outputs,
        settings: Mapping[str, float] = {},
        span: int = WHOLE_SUM,
    ) -> Named:
        """Launch it. Without groups, each `span` terms of the sum make a result of their own."""
        (rows, columns), units, inputs = self.size, self.units, dict(inputs)
        values: dict[str, float] = {"rows": rows, "columns": columns, **settings}
        for number, term in enumerate(self.terms):
            values[f"depth{number}"] = term[0].shape[1]
            for side, factor in enumerate(term):
                inputs |= factor.inputs(_name(number, side))
                values |= factor.settings(_name(number, side))

        tile_rows, width = tiling.rows(units), self.width(tiling)
        if self.offsets is None:
            results = ceil_div(int(values.get("depth0", 1)), span)
            division, tiles = "part_of_a_sum", results * ceil_div(rows, tile_rows)
            values |= {"results": results, "span": span}
        elif self.terms and self.terms[0][0].transposed:
            division, tiles = (
                "sum_over_a_group",
                (len(self.offsets) - 1) * ceil_div(rows, tile_rows),
            )
            values |= {"results": len(self.offsets) - 1, "span": 0}
        else:
            division, tiles = "rows_of_a_group", rows // tile_rows + len(self.offsets) - 1
            values["groups"] = len(self.offsets) - 1
        if self.offsets is not None:
            inputs["offsets"] = self.offsets

        threads, rank_block = tiling.simdgroups * SIMD, self._rank_block(epilogue)
        blocking = Blocking(units, self.dtype, threads, tile_rows, width, rank_block)
        forms = tuple(tuple(factor.form() for factor in term) for term in self.terms)
        backend = self.context.backend
        kernel = cached(_kernel, name, backend, blocking, tiling, forms, epilogue, division)
        grid = launch.linear_grid(tiles * ceil_div(columns, width), blocking.threads)
        return launch.launch(self.context, kernel, inputs, outputs, grid, settings_of(**values))

    def plus(self, name: str, tiling: Tiling, inputs: Named, shape: Shape) -> mx.array:
        """The sum plus `addend`, times the columns' `factors`, as far as `inputs` has those."""
        epilogue = Epilogue("AddAndRound", 1, ("addend", "factors"), (), "addend" in inputs)
        return self.run(name, tiling, epilogue, inputs, {"out": (shape, self.dtype)})["out"]

    def stored(
        self,
        name: str,
        tiling: Tiling,
        out: tuple[Shape, mx.Dtype],
        transpose: bool = False,
        span: int = WHOLE_SUM,
        parts: int = 1,
    ) -> mx.array:
        """The results, one after another, in an array of this shape and type.

        The columns of each are cut into `parts` matrices, which `transpose` transposes.
        """
        epilogue = Epilogue("StoreFragments", constants=(("TRANSPOSE", transpose),))
        settings = {"part": self.size[1] // parts}
        return self.run(name, tiling, epilogue, {}, {"out": out}, settings, span)["out"]
