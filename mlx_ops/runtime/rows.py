"""Launches row ops."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.runtime import launch, launch_config, tuned
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import MAX_RANK, TYPE_NAMES, Arrays, Settings, Shape
from mlx_ops.runtime.launch_config import LaunchConfig
from mlx_ops.runtime.row_program import RowOp, Scoring, Signature, row_program, tag_program
from mlx_ops.runtime.tuning import Tier, Tiers, for_two_arrays, tuning_for

Axes = tuple[int, ...]

LAST, STRIDED = (-1,), (-2,)
_FULL_SIZE = ("x", "y", "mask", "out")

# The engine's function for each schedule, for ops that reduce their rows and for those that do not.
_REDUCE = {
    "lanes": "reduce_rows",
    "threadgroup": "reduce_rows",
    "split": "reduce_splits",
    "cooperative": "reduce_cooperatively",
    "strided": "reduce_strided",
}
_MAP = {
    "lanes": "map_rows",
    "threadgroup": "map_rows",
    "split": "map_splits",
    "strided": "map_strided",
}


class Output(NamedTuple):
    """`out` has the shape of `x`. Any other has a value of shape `each` for every row."""

    name: str
    dtype: mx.Dtype
    each: Shape = ()


class RowKernel:
    """A row op with its options and types fixed, for arrays of any shape that is not empty.

    Args:
        context: Where it runs.
        op: The op.
        inputs: The names and types of the arrays that it is called with, `x` first. `y` has the
            shape of `x`, `mask` has its rank and broadcasts to it, and the rest have values for
            each row.
        outputs: What it returns.
        scoring: Its first step.
        axes: Those of a row, counted from the end: the last few, or `STRIDED`.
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
        itemsize = max(dtype.size for name, dtype in dtypes.items() if name in _FULL_SIZE)
        self._settings = Settings(**scoring.settings(), **settings)
        self._signature = Signature(
            op,
            tuple((name, TYPE_NAMES[dtype]) for name, dtype in inputs.items()),
            tuple((output.name, TYPE_NAMES[output.dtype]) for output in outputs),
            self._settings.fields,
            scoring.cap is not None,
            scoring.causal,
            pack=16 // itemsize,
        )
        self._context, self._axes, self._masked = context, axes, "mask" in inputs
        self._each = [None if output.name == "out" else output.each for output in outputs]
        self._dtypes = [output.dtype for output in outputs]
        self._entries, self._pack = _REDUCE if op.floats else _MAP, self._signature.pack
        self._table = tuning_for(context.backend, itemsize)
        kind, self._tiers = self._kind_and_tiers(dtypes)
        chosen = tuned.family(context, kind, itemsize)
        self._tuned = {int(length): (Tier(**tier),) for length, tier in chosen.items()}

    def _kind_and_tiers(self, arrays: Mapping[str, mx.Dtype]) -> tuple[str, Tiers]:
        """The name under which ops like this one are tuned, and their tiers if they are not."""
        table, signature = self._table, self._signature
        if self._axes == STRIDED:
            if not signature.op.floats or "out" not in arrays:  # It has no use for a cache.
                return "strided reduce", table.strided[-1:]
            if "y" in arrays:
                return "strided backward", table.strided_backward
            return "strided", table.strided
        if not signature.op.floats or "out" not in arrays:
            kind, tiers = ("reduce", table.reduce) if signature.op.floats else ("map", table.map)
            return (f"{kind} of two", for_two_arrays(tiers)) if "y" in arrays else (kind, tiers)
        if "y" not in arrays:
            return "forward", table.forward
        if signature.capped or signature.causal or self._masked:
            return "masked backward", table.masked_backward
        return "backward", table.backward

    def _tiers_for(self, columns: int) -> Tiers:
        return (
            self._tuned.get(tuned.length_class(columns), self._tiers)
            if self._tuned
            else self._tiers
        )

    def suits(self, outer: int, length: int, inner: int) -> bool:
        """Whether rows along a middle axis should be `STRIDED`, rather than moved to the end."""
        return launch_config.suits_strided_rows(self._table, outer, length, inner, self._pack)

    def __call__(self, arrays: Arrays) -> Arrays:
        shape, size, row_axes = arrays[0].shape, arrays[0].size, len(self._axes)
        if self._axes == STRIDED:
            rows_shape, columns, inner = shape[:-2] + shape[-1:], shape[-2], shape[-1]
            outer = size // (columns * inner)
            config = launch_config.for_strided_rows(
                self._tiers_for(columns), outer, columns, inner, self._pack
            )
            size += (
                config.height * config.tier.values * config.tier.tiles * inner
            )  # Tiles overhang.
        else:
            rows_shape = shape[:-row_axes]
            columns = shape[-1] if row_axes == 1 else math.prod(shape[-row_axes:])
            tier = launch_config.choose_tier(
                self._table, self._tiers_for(columns), size // columns, columns
            )
            config = launch_config.for_rows(tier, size // columns, columns, self._pack)
        if self._masked or not rows_shape or len(shape) > MAX_RANK:
            arrays, row_axes = self._adapted(arrays, columns)
        shapes = [shape if each is None else rows_shape + each for each in self._each]
        variant = row_axes, size >= launch.LARGE_ARRAY, columns >= launch.LARGE_ARRAY

        entry = self._entries[config.tier.schedule]
        if entry == "reduce_cooperatively":
            return self._cooperatively(config, variant, arrays, shapes)
        if entry == "reduce_splits":
            return self._in_two_launches(config, variant, arrays, shapes)
        return self._launch(entry, config, variant, arrays, shapes, self._dtypes)

    def _launch(
        self,
        entry: str,
        config: LaunchConfig,
        variant: tuple[int, bool, bool],
        arrays: Arrays,
        shapes: list[Shape],
        dtypes: list[mx.Dtype],
    ) -> Arrays:
        tier, width, height, groups, splits, looped = config
        if tier.splits > 1:
            grid = launch.split_grid(groups, splits, width)
        else:
            grid = launch.linear_grid(groups, width, height)
        backend, signature = self._context.backend, self._signature
        return launch.kernel(backend, row_program, signature, entry, tier, looped, *variant)(
            inputs=[*arrays, self._settings.array],
            output_shapes=shapes,
            output_dtypes=dtypes,
            grid=grid,
            threadgroup=(width, height, 1),
            stream=self._context.stream,
        )

    def _in_two_launches(
        self,
        config: LaunchConfig,
        variant: tuple[int, bool, bool],
        arrays: Arrays,
        shapes: list[Shape],
    ) -> Arrays:
        partials = (config.groups, config.splits, self._signature.op.floats)
        workspace = self._launch("reduce_splits", config, variant, arrays, [partials], [mx.float32])
        if None not in self._each:
            config = config._replace(splits=1)
        arrays = arrays + workspace
        return self._launch("merge_splits", config, variant, arrays, shapes, self._dtypes)

    def _cooperatively(
        self,
        config: LaunchConfig,
        variant: tuple[int, bool, bool],
        arrays: Arrays,
        shapes: list[Shape],
    ) -> Arrays:
        """One launch whose splits exchange their partials, after a small one that makes its tag.

        Thread-block clusters would need no tag, but MLX reuses CUDA graphs without regard to
        a custom kernel's cluster size, which corrupts whichever kernel takes its place next.
        """
        # The tag depends on all that the op does, or mx.compile might let two launches share one.
        tag = launch.kernel(self._context.backend, tag_program)(
            inputs=[launch.after(self._settings.array, arrays)],
            output_shapes=[(launch.SMALLEST_WORDS // 2,)],
            output_dtypes=[mx.uint64],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
            stream=self._context.stream,
        )
        messages = (config.groups, config.splits, -(-self._signature.op.floats // 2), 2)
        shapes, dtypes = [*shapes, messages], [*self._dtypes, mx.uint64]
        arrays = arrays + tag
        return self._launch("reduce_cooperatively", config, variant, arrays, shapes, dtypes)[:-1]

    def _adapted(self, arrays: Arrays, columns: int) -> tuple[Arrays, int]:
        """The arrays as a kernel takes them, and the axes that a row then has.

        Their rank is from 1 to `MAX_RANK`. All are row-contiguous but the mask, which need be so
        only within a row of several axes.
        """
        shape, row_axes, adapted = arrays[0].shape, len(self._axes), []
        folded = None
        if len(shape) > MAX_RANK:
            keeps_two = self._axes == STRIDED or self._signature.causal
            folded, row_axes = (-1, *shape[-2:]) if keeps_two else (-1, columns), 1
        with mx.stream(self._context.stream):
            for (name, _), array in zip(self._signature.inputs, arrays, strict=True):
                if folded and name in _FULL_SIZE:
                    array = mx.broadcast_to(array, shape).reshape(folded)
                if name == "mask" and row_axes > 1:
                    array = mx.broadcast_to(array, array.shape[:-row_axes] + shape[-row_axes:])
                if self._masked and (name != "mask" or row_axes > 1):
                    array = mx.contiguous(array)
                adapted.append(array if array.ndim else array[None])
        return adapted, row_axes
