"""Runs the row ops of `msl/rows/` on the row and column engines."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import mlx.core as mx

from mlx_ops.kernels import plans
from mlx_ops.kernels.backends import Site
from mlx_ops.kernels.launch import (
    MAX_RANK,
    Arrays,
    Program,
    Shape,
    after,
    launcher,
    text,
)
from mlx_ops.kernels.row_programs import (
    FULL_SIZE,
    Named,
    Output,
    RowOp,
    Scoring,
    Span,
    Variant,
    row_program,
)
from mlx_ops.kernels.tuning import Tier, Tuning, tuning_for

_LONG_INDEX = 1 << 30  # from this row length on, a column plus a stride can overflow an int


_CLEAR_BOARD = Program(
    "clear_board", "", text("clear_board.metal"), (("after", mx.float32),), (("board", mx.uint32),)
)


def _pack_width(dtypes: Sequence[mx.Dtype]) -> int:
    return 16 // max(dtype.size for dtype in dtypes)


def suits_columns(site: Site, shape: Shape, span: Span, dtypes: Sequence[mx.Dtype]) -> bool:
    """Whether rows with trailing axes can be walked in place. If not, move them to the end."""
    outer, length, inner = map(math.prod, span.split(shape))
    return plans.suits_columns(tuning_for(site.backend), outer, length, inner, _pack_width(dtypes))


class RowKernel:
    """A row op with its options fixed, for arrays of any shape.

    Args:
        site: Where it runs.
        op: The op.
        inputs: The names of the arrays that it is called with, `x` first. `other` has the shape
            of `x`, `mask` has its rank and broadcasts to it, and the rest have values for each row.
        outputs: What it returns.
        scoring: Its first step.
        span: Which axes make a row.
        settings: Floats that the op reads after scale, cap and 1 / cap.
    """

    def __init__(
        self,
        site: Site,
        op: RowOp,
        inputs: Sequence[str],
        outputs: Sequence[Output],
        scoring: Scoring,
        span: Span,
        settings: Sequence[float] = (),
    ) -> None:
        self._site, self._op, self._scoring, self._span = site, op, scoring, span
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)
        cap = scoring.cap or 1.0
        self._settings = mx.array([scoring.scale, cap, 1 / cap, *settings], mx.float32)
        self._prepared = lru_cache(64)(self._prepare)

    def __call__(self, arrays: Arrays) -> Arrays:
        launch = self._prepared(arrays[0].shape, *[array.dtype for array in arrays])
        return launch([*arrays, self._settings])

    def _tier(self, table: Tuning, rows: int, columns: int) -> Tier:
        if not self._op.reduces:
            return plans.choose_tier(table, table.write, rows, columns)
        if self._outputs[0].name != "out":
            return plans.choose_tier(table, table.reduce, rows, columns)
        if "other" not in self._inputs:
            return plans.choose_tier(table, table.forward, rows, columns)
        sloped = self._scoring.cap or self._scoring.causal or "mask" in self._inputs
        return plans.choose_tier(table, table.sloped if sloped else table.backward, rows, columns)

    def _prepare(self, shape: Shape, *dtypes: mx.Dtype) -> Callable[[Arrays], Arrays]:
        site, op, span = self._site, self._op, self._span
        before, along, behind = span.split(shape)
        outer, length, inner = math.prod(before), math.prod(along), math.prod(behind)
        shapes = [shape if o.name == "out" else before + behind + o.each for o in self._outputs]
        inputs = (*zip(self._inputs, dtypes, strict=True), ("settings", mx.float32))
        outputs = tuple((o.name, o.dtype) for o in self._outputs)
        width = _pack_width([dtype for name, dtype in inputs + outputs if name in FULL_SIZE])

        table = tuning_for(site.backend, 16 // width)
        if span.trailing:
            plan = plans.plan_columns(table, outer, length, inner, width)
        else:
            plan = plans.plan_rows(self._tier(table, outer, length), outer, length, width)
        if len(shape) > MAX_RANK:
            queries = before[-1] if self._scoring.causal else 1
            span = Span(1, min(span.trailing, 1))
            folded = (outer // queries, queries, length) + (inner,) * span.trailing
        else:
            folded = shape
        capped, causal = self._scoring.cap is not None, self._scoring.causal
        variant = Variant(
            op,
            capped,
            causal,
            span,
            plan.tier,
            width,
            plan.chunks,
            plan.looped,
            length >= _LONG_INDEX,
        )

        if plan.tier.team == "SPLIT" and op.reduces:
            launch = self._two_passes(variant, plan, inputs, outputs, shapes)
        elif plan.tier.team == "PEERS":
            launch = self._among_peers(variant, plan, inputs, outputs, shapes)
        else:
            program = row_program(variant, inputs, outputs)
            launch = launcher(site, program, shapes, plan.groups, plan.threads)
        if folded == shape and before + behind and "mask" not in self._inputs:
            return launch
        return lambda arrays: launch(self._adapt(arrays, folded))

    def _two_passes(
        self,
        variant: Variant,
        plan: plans.Plan,
        inputs: Named,
        outputs: Named,
        shapes: list[Shape],
    ) -> Callable[[Arrays], Arrays]:
        rows, partials = plan.groups // plan.parts, (("partials", mx.float32),)
        scratch = [(plan.groups, 2 + variant.op.extras)]
        groups = plan.groups if outputs[0][0] == "out" else rows
        first, second = (
            row_program(variant, inputs, partials),
            row_program(variant, inputs + partials, outputs),
        )
        reduce = launcher(self._site, first, scratch, plan.groups, plan.threads)
        finish = launcher(self._site, second, shapes, groups, plan.threads)
        return lambda arrays: finish(arrays + reduce(arrays))

    def _among_peers(
        self,
        variant: Variant,
        plan: plans.Plan,
        inputs: Named,
        outputs: Named,
        shapes: list[Shape],
    ) -> Callable[[Arrays], Arrays]:
        """One launch that writes on a board of its own, which a small launch before it clears.

        Thread-block clusters would need no board, but MLX reuses CUDA graphs without regard to
        a custom kernel's cluster size, which corrupts whichever kernel takes its place next.
        """
        site, height = self._site, 8
        blocks = -(-plan.groups // (plan.parts * height))
        board = (blocks * height, plan.parts, 4)
        clear = launcher(site, _CLEAR_BOARD, [board], blocks, (plan.parts, height))
        program = row_program(variant, (*inputs, ("board", mx.uint32)), outputs)
        walk = launcher(site, program, shapes, plan.groups, plan.threads)
        # The board depends on all that the walk does, or mx.compile might let two walks share one.
        return lambda arrays: walk(arrays + clear([after(arrays[-1], arrays[:-1])]))

    def _adapt(self, arrays: Arrays, folded: Shape) -> Arrays:
        """Bring arrays within what a kernel takes: rank 1 to 10, and dense but for the mask."""
        shape, adapted = arrays[0].shape, []
        with mx.stream(self._site.stream):
            for name, array in zip(self._inputs, arrays, strict=False):
                if name in FULL_SIZE and folded != shape:
                    array = mx.broadcast_to(array, shape).reshape(folded)
                if name != "mask" and "mask" in self._inputs:
                    array = mx.contiguous(array)
                adapted.append(array if array.ndim else array[None])
        return [*adapted, arrays[-1]]
