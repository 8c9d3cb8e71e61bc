"""Launches a sum of matrix products with an epilogue. The kernels are in `kernels/matmul/`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops.matmul.factors import OPTIONAL_FIELDS, RANK_BLOCK, Blocking, Forms, Term
from mlx_ops.runtime import launch, matrix
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import SIMD, Named, Outputs, Shape, ceil_div, settings_of
from mlx_ops.runtime.matrix import WGMMA, MatrixUnits
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct
from mlx_ops.runtime.tuned import max_threads, require, require_counts

FILE = "matmul/matmul.h"  # It includes all the others.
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


_SIDES = ("left", "right", "other")


def _term_choices(number: int, blocking: Blocking, term: Forms, stages: int, lag: int) -> str:
    """The structs of a term's compile-time choices."""
    names = {side.title(): f"{side.title()}{number}Choices" for side in _SIDES[: len(term)]}
    factors = (struct(name, *blocking.choices(term, k)) for k, name in enumerate(names.values()))
    return "".join(factors) + struct(f"Term{number}", names, {"STAGES": stages, "LAG": lag})


def _kernel(
    name: str,
    backend: str,
    blocking: Blocking,
    tiling: Tiling,
    terms: tuple[Forms, ...],
    epilogue: Epilogue,
    division: str,
) -> Kernel:
    units, definitions, arguments, factors, ring = blocking.units, "", "", [], 0
    for number, term in enumerate(terms):
        # A sum over the rank is too short for more stages.
        stages, lag = (1, 0) if term[0].precise else (tiling.stages, tiling.lag)
        ring = max(ring, stages * blocking.stage_words(term))
        definitions += _term_choices(number, blocking, term, stages, lag)
        factors += (own := [f"{side}{number}" for side in _SIDES[: len(term)]])
        arguments += f", ops::term<ops::Term{number}>({', '.join(f'args.{each}' for each in own)})"
    tiles = epilogue.tiles * units.shared_words(blocking.rows, blocking.width, blocking.dtype.size)
    early = epilogue.loads_early and (ring + tiles) * tiling.resident <= units.memory_words
    constants = {
        "ROWS": blocking.rows,
        "WIDTH": blocking.width,
        "THREADS": blocking.threads,
        "ACCUMULATOR_COLUMNS": blocking.columns(terms[0]) if terms else blocking.width,
        "SUMS_GROUP_ROWS": division == "SumOverGroup",
        "EPILOGUE_TILES": epilogue.tiles,
        "EPILOGUE_OFFSET": ring * early,
        **dict(epilogue.constants),
    }
    choices = f"ops::Config, ops::{division}, ops::{epilogue.name}<ops::Config>"
    return Kernel(
        name,
        (*("elementwise/cuda_math.h",) * (backend == "cuda"), units.header, FILE),
        definitions + struct("Config", {"T": TYPE_NAMES[blocking.dtype]}, constants),
        f"ops::matmul<{choices}>(args, place, memory{arguments});\n",
        optional=(*epilogue.optional, *(f"{a}_{b}" for a in factors for b in OPTIONAL_FIELDS)),
        structs=tuple(factors),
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
        """Launch it. Without groups, each `span` terms of the sum make a result of their own.

        If the first factor is `Partials`, the results also have `left0_sum`, which is their sum.
        """
        (rows, columns), units, inputs = self.size, self.units, dict(inputs)
        values: dict[str, float] = {"rows": rows, "columns": columns, **settings}
        for number, term in enumerate(self.terms):
            values[f"left{number}_depth"] = term[0].shape[1]
            for side, factor in zip(_SIDES, term, strict=False):
                inputs |= {f"{side}{number}_{key}": x for key, x in factor.inputs().items()}
                values |= {f"{side}{number}_{key}": x for key, x in factor.settings().items()}
        if self.terms and (partials := self.terms[0][0].partials):
            outputs = {**outputs, "left0_sum": (partials.shape, mx.float32)}
        tile_rows, width = tiling.rows(units), self.width(tiling)
        if self.offsets is None:
            results = ceil_div(max((term[0].shape[1] for term in self.terms), default=1), span)
            division, tiles = "SplitSum", results * ceil_div(rows, tile_rows)
            values |= {"results": results, "span": span}
        elif self.terms and self.terms[0][0].transposed:
            division, tiles = (
                "SumOverGroup",
                (len(self.offsets) - 1) * ceil_div(rows, tile_rows),
            )
            values |= {"results": len(self.offsets) - 1, "span": 0}
        else:
            division, tiles = "RowsOfGroup", rows // tile_rows + len(self.offsets) - 1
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

    def plus(self, name: str, tiling: Tiling, inputs: Named, shape: Shape) -> Named:
        """`out` is the sum plus any `addend`, times any `factors` of its columns."""
        epilogue = Epilogue("AddAndRound", 1, ("addend", "factors"), (), "addend" in inputs)
        return self.run(name, tiling, epilogue, inputs, {"out": (shape, self.dtype)})

    def stored(
        self,
        name: str,
        tiling: Tiling,
        out: tuple[Shape, mx.Dtype],
        transpose: bool = False,
        span: int = WHOLE_SUM,
        matrices: int = 1,
    ) -> mx.array:
        """The results, one after another, in an array of this shape and type.

        The columns of each are cut into so many `matrices`, which `transpose` transposes.
        """
        epilogue = Epilogue("StoreFragments", constants=(("TRANSPOSE", transpose),))
        settings = {"matrix_columns": self.size[1] // matrices}
        return self.run(name, tiling, epilogue, {}, {"out": out}, settings, span)["out"]
