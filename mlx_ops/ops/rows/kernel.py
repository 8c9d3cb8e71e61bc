"""Launches row ops."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops.rows import grid
from mlx_ops.ops.rows.grid import LaunchConfig
from mlx_ops.ops.rows.launch_configs import TUNABLES, default_tiers, length_bucket, table_for
from mlx_ops.ops.rows.program import MAKE_TAG, RowOp, Variant, row_kernel
from mlx_ops.ops.scores import Axes, Scoring
from mlx_ops.runtime import launch
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import MAX_RANK, Launcher, Named, Settings, Shape
from mlx_ops.runtime.passes import after, apply, broadcast, contiguous
from mlx_ops.runtime.program import TYPE_NAMES

LAST, STRIDED = (-1,), (-2,)
_FULL_SIZE = ("x", "y", "mask", "out")

# The axes of a row, and whether offsets into the array and into one row need 64 bits.
_Indexing = tuple[int, bool, bool]
_Shapes = dict[str, Shape]

# The engine's function for each schedule, for ops that reduce their rows and for those that do not.
_REDUCE = {
    "lanes": "reduce_rows",
    "threadgroup": "reduce_rows",
    "split": "reduce_splits",
    "cooperative": "reduce_cooperatively",
    "staged": "reduce_staged",
    "strided": "reduce_strided",
}
_MAP = {
    "lanes": "map_rows",
    "threadgroup": "map_rows",
    "split": "map_splits",
    "staged": "map_staged",
    "strided": "map_strided",
}


class Output(NamedTuple):
    """`out` has the shape of `x`. Any other output has a value of shape `each` for every row."""

    name: str
    dtype: mx.Dtype
    each: Shape = ()


class RowKernel:
    """A row op with its options and types fixed, for arrays of any shape that is not empty.

    Args:
        context: Where it runs.
        op: The op.
        inputs: The names and types of the arrays that it is called with. `y` has the shape of `x`,
            `mask` has its rank and broadcasts to it, and the rest have values for each row.
        outputs: What it returns.
        scoring: Its first step.
        axes: The axes of a row, counted from the end: the last few, or `STRIDED`.
        **settings: Run-time values for the op.
    """

    def __init__(
        self,
        context: Context,
        op: RowOp,
        inputs: Mapping[str, mx.Dtype],
        outputs: list[Output],
        scoring: Scoring,
        axes: Axes = LAST,
        **settings: float,
    ) -> None:
        dtypes = {**inputs, **{output.name: output.dtype for output in outputs}}
        full_size = {dtype for name, dtype in dtypes.items() if name in _FULL_SIZE}
        widest = max(full_size, key=lambda dtype: dtype.size)
        x, y, mask = (TYPE_NAMES[inputs[n]] if n in inputs else "Absent" for n in _FULL_SIZE[:3])
        capped, self._pack = scoring.cap is not None, 16 // widest.size
        self._variant = Variant(op, x, y, mask, "out" in dtypes, capped, scoring.causal, self._pack)
        self._settings = Settings(**scoring.settings(), **settings)
        self._context, self._axes, self._outputs = context, axes, outputs
        self._dtypes = dtypes | {"workspace": mx.float32, "tag": mx.uint64}
        self._entries, self._masked = _REDUCE if op.floats else _MAP, "mask" in inputs
        self._may_stage = len(full_size) == 1 and not self._masked and not scoring.causal

        table, kind = table_for(context.backend, widest.size), self._kind()
        split = TUNABLES["split"].choices(context, widest).get("any", table.split)
        narrow = TUNABLES["narrow"].choices(context, widest).get("any", table.narrow)
        narrow = narrow._replace(limit=table.narrow.limit)
        if "y" in inputs:  # It needs the registers to score two arrays.
            narrow = narrow._replace(resident=min(narrow.resident, 768))
        self._table = table._replace(split=split, narrow=narrow)
        self._tiers = default_tiers(table, kind)
        self._tuned = {b: (tier,) for b, tier in TUNABLES[kind].choices(context, widest).items()}

    def _kind(self) -> str:
        """The name under which ops like this one are tuned."""
        variant, two_arrays = self._variant, self._variant.y != "Absent"
        reduces_and_writes = variant.op.floats and variant.writes_rows
        if self._axes == STRIDED:
            if not reduces_and_writes:
                return "strided reduce"
            return "strided backward" if two_arrays else "strided"
        if not reduces_and_writes:
            return ("reduce" if variant.op.floats else "map") + " of two" * two_arrays
        if not two_arrays:
            return "forward"
        return "masked backward" if variant.capped or variant.causal or self._masked else "backward"

    def supports(self, outer: int, length: int, inner: int) -> bool:
        """Whether rows along a middle axis should be `STRIDED`, rather than moved to the end."""
        return grid.supports_strided_rows(self._table, outer, length, inner, self._pack)

    def __call__(self, arrays: Named) -> Named:
        """The kernel's outputs, in the order in which they were given."""
        x, row_axes, table, pack = arrays["x"], len(self._axes), self._table, self._pack
        shape, size, tiers = x.shape, x.size, self._tiers
        if strided := self._axes == STRIDED:
            rows_shape, columns, inner = shape[:-2] + shape[-1:], shape[-2], shape[-1]
        else:
            rows_shape = shape[:-row_axes]
            columns = shape[-1] if row_axes == 1 else math.prod(shape[-row_axes:])
        rows = size // columns
        if self._tuned:
            tiers = self._tuned.get(str(length_bucket(columns)), tiers)
        if strided:
            config = grid.for_strided_rows(tiers, rows // inner, columns, inner, pack)
            # The offsets of a last tile may run past the end of the array.
            size += config.height * config.tier.values * config.tier.tiles * inner
        elif rows >= table.many_rows and self._may_stage and grid.supports_staging(table, columns):
            config = grid.for_staged_rows(table.narrow, rows, columns, pack)
        else:
            tier = grid.choose_tier(table, tiers, rows, columns)
            config = grid.for_rows(tier, rows, columns, pack)
        if self._masked or not rows_shape or len(shape) > MAX_RANK:
            arrays, row_axes = self._adapted(arrays, columns)
        outputs = {}
        for name, _, each in self._outputs:
            outputs[name] = shape if name == "out" else rows_shape + each
        indexing = row_axes, launch.needs_wide_offsets(size), columns >= launch.LARGE_ARRAY

        entry = self._entries[config.tier.schedule]
        if entry == "reduce_cooperatively":
            return self._cooperatively(config, indexing, arrays, outputs)
        if entry == "reduce_splits":
            return self._in_two_launches(config, indexing, arrays, outputs)
        return self._launch(entry, config, indexing, arrays, outputs)

    def _launcher(
        self, inputs: tuple[str, ...], outputs: tuple[str, ...], entry: str, *choices: Any
    ) -> Launcher:
        dtypes = self._dtypes | ({"workspace": mx.uint64} if "tag" in inputs else {})
        kernel = row_kernel(self._variant, entry, *choices)
        read, written = ({name: dtypes[name] for name in each} for each in (inputs, outputs))
        return Launcher.of(self._context, kernel, read, written, self._settings)

    def _launch(
        self, entry: str, config: LaunchConfig, indexing: _Indexing, inputs: Named, shapes: _Shapes
    ) -> Named:
        tier, width, height, groups, splits, looped, staging = config
        launcher = cached(
            RowKernel._launcher,
            self,
            (*inputs,),
            (*shapes,),
            entry,
            tier,
            looped,
            staging,
            *indexing,
        )
        if tier.splits > 1:
            threads = launch.split_grid(groups, splits, width)
        else:
            threads = launch.linear_grid(groups, width, height)
        results = launcher([*inputs.values()], [*shapes.values()], threads, self._settings)
        return dict(zip(shapes, results, strict=False))

    def _in_two_launches(
        self, config: LaunchConfig, indexing: _Indexing, inputs: Named, outputs: _Shapes
    ) -> Named:
        partials = (config.groups, config.splits, self._variant.op.floats)
        workspace = self._launch("reduce_splits", config, indexing, inputs, {"workspace": partials})
        if "out" not in outputs:
            config = config._replace(splits=1)
        return self._launch("merge_splits", config, indexing, inputs | workspace, outputs)

    def _cooperatively(
        self, config: LaunchConfig, indexing: _Indexing, inputs: Named, outputs: _Shapes
    ) -> Named:
        """One launch whose splits exchange their partials, after a small one that makes its tag.

        Thread-block clusters would need no tag, but MLX reuses CUDA graphs without regard to
        a custom kernel's cluster size, which corrupts whichever kernel takes its place next.
        """
        # The tag depends on all the op's inputs, or mx.compile might let two launches share one.
        tag = launch.launch(
            self._context,
            MAKE_TAG,
            {"after": apply(lambda *all: after(self._settings.array, all), *inputs.values())},
            {"tag": ((launch.SMALLEST_WORDS // 2,), mx.uint64)},
            launch.ONE_THREAD,
        )
        messages = (config.groups, config.splits, -(-self._variant.op.floats // 2), 2)
        outputs = {**outputs, "workspace": messages}
        results = self._launch("reduce_cooperatively", config, indexing, inputs | tag, outputs)
        del results["workspace"]
        return results

    def _adapted(self, arrays: Named, columns: int) -> tuple[Named, int]:
        """The arrays as a kernel takes them, and the axes that a row then has.

        Their rank is from 1 to `MAX_RANK`. All are row-contiguous but the mask, which must be so
        only within a row of several axes.
        """
        shape, row_axes, adapted = arrays["x"].shape, len(self._axes), {}
        folded = None
        if len(shape) > MAX_RANK:
            keeps_two = self._axes == STRIDED or self._variant.causal
            folded, row_axes = (-1, *shape[-2:]) if keeps_two else (-1, columns), 1
        for name, array in arrays.items():
            if folded and name in _FULL_SIZE:
                array = broadcast(array, shape).reshape(folded)
            if name == "mask" and row_axes > 1:
                array = broadcast(array, array.shape[:-row_axes] + shape[-row_axes:])
            if self._masked and (name != "mask" or row_axes > 1):
                array = contiguous(array)
            adapted[name] = array if array.ndim else array[None]
        return adapted, row_axes
