"""What a loss over a softmax provides, so that it can run on whole rows or on tiles of them.

Every such loss follows from a few sums for each row. Those of slices of the vocabulary merge into
those of the whole, whether the slices are tiles on one machine or shards on several.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from mlx_ops.ops.scores import Scoring, widen
from mlx_ops.runtime.autodiff import Pullback
from mlx_ops.runtime.backends import Context, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.passes import apply
from mlx_ops.runtime.plan import Op
from mlx_ops.runtime.verification.examples import Maker
from mlx_ops.runtime.verification.kernels import Verification


class Tile(NamedTuple):
    """Some rows over some classes, which are the last axis.

    Attributes:
        logits: The model's logits, and then any teacher's. Each is a side of the loss.
        targets: The targets of the rows, if the loss has any.
        first: The number of the first class.
    """

    logits: Arrays
    targets: Arrays
    first: int = 0


class Objective(Hashable, Protocol):
    """A loss with its options fixed. Without a context, or its kernels, it runs in plain MLX."""

    @property
    def scoring(self) -> Scoring:
        """The scale and cap."""

    @property
    def passes(self) -> int:
        """How many times it reads the logits. A pass gets the merged sums of the `earlier` one."""

    def sums(self, context: Context | None, tile: Tile, earlier: mx.array | None) -> mx.array:
        """The sums of one tile."""

    def merged(self, stacked: mx.array, earlier: mx.array | None) -> mx.array:
        """The sums of the whole, from those of its slices along the first axis."""

    def results(self, sums: mx.array, targets: Arrays) -> Arrays:
        """The losses, from the sums of the whole vocabulary."""

    def gradient(
        self, context: Context, tile: Tile, side: int, cotangents: Arrays, sums: mx.array
    ) -> mx.array:
        """The gradient of one side's logits in a tile, from the sums of the whole vocabulary."""


def field(packed: mx.array, index: int, axis: int = -1) -> mx.array:
    """One of the packed sums. A shapeless export cannot trace a slice, so there it is masked."""
    packed = mx.moveaxis(packed, axis, -1)
    if context_of(None).exporting:
        return mx.sum(mx.where(mx.arange(packed.shape[-1]) == index, packed, 0), -1)
    return packed[..., index : index + 1].squeeze(-1)


def weighted(weights: mx.array, values: mx.array) -> mx.array:
    """Their product, in which a weight of 0 gives 0 even for an infinite value."""
    return weights * mx.where(weights == 0, 0, values)


def shifted_moment(
    moment: mx.array, total: mx.array, shift: mx.array, correction: mx.array
) -> mx.array:
    """Rescale a sum of `exp(z - max) * value` to a new max, which adds `shift` to each value."""
    return weighted(correction, moment + weighted(total, shift))


def logits_gradient(logits: mx.array, scoring: Scoring, dscores: mx.array) -> mx.array:
    """The gradient of logits from that of their scores, in plain MLX."""
    if scoring.cap is not None:
        dscores = dscores / mx.square(mx.cosh(widen(logits) * (scoring.scale / scoring.cap)))
    return (dscores * scoring.scale).astype(logits.dtype)


def whole_sums(
    objective: Objective,
    of_slices: Callable[[mx.array | None], Arrays],
    group: mx.distributed.Group | None = None,
) -> mx.array:
    """The sums of the whole vocabulary, where `of_slices(earlier)` makes a pass over its slices."""

    def gathered(*found: mx.array) -> mx.array:
        stacked = mx.stack([*found])
        return stacked if group is None else mx.distributed.all_gather(stacked, group=group)

    def after_pass(earlier: mx.array | None) -> mx.array:
        found = of_slices(earlier)
        if earlier is not None:
            return apply(objective.merged, apply(gathered, *found), earlier)
        if len(found) == 1 and group is None:
            return found[0]
        return apply(lambda *each: objective.merged(gathered(*each), None), *found)

    sums = after_pass(None)
    for _ in range(objective.passes - 1):
        sums = after_pass(sums)
    return sums


def definition(
    objective: Objective, tile: Tile, group: mx.distributed.Group | None = None
) -> Arrays:
    """The losses of whole rows, in plain MLX."""
    # With float32 logits, the gradients of several passes add up before they are rounded.
    tile = tile._replace(logits=[x.astype(mx.result_type(x, mx.float32)) for x in tile.logits])
    sums = whole_sums(objective, lambda earlier: [objective.sums(None, tile, earlier)], group)
    return objective.results(sums, tile.targets)


def example(objective: Objective, sides: int, arrays: Arrays, make: Maker) -> Arrays:
    """Logits and any class indices, for verification. A tile's targets may lie outside it."""
    *rows, columns = arrays[0].shape
    shape, std = make.rows(rows), 3 / (objective.scoring.scale or 1)
    found = [make.normal((*shape, columns), x.dtype, std) for x in arrays[:sides]]
    for targets in arrays[sides:]:
        likelihood: Any = objective  # No other objective has targets.
        classes, ignore = likelihood.classes, likelihood.ignore
        chosen = make.uniform(shape, 0, min(1.5 * columns, classes - 0.5)).astype(targets.dtype)
        found.append(
            chosen if ignore is None else mx.where(make.uniform(shape) < 0.1, ignore, chosen)
        )
    return found


def with_kernels(context: Context, objective: Objective, sides: int) -> Op:
    """The loss of the logits of each side, which any targets follow. It saves its sums."""

    def tile(arrays: Arrays) -> Tile:
        return Tile(arrays[:sides], arrays[sides:])

    def forward(arrays: Arrays) -> Arrays:
        whole = tile(arrays)
        sums = whole_sums(objective, lambda earlier: [objective.sums(context, whole, earlier)])
        return [*apply(lambda x, *t: objective.results(x, [*t]), sums, *whole.targets), sums]

    def pullback(side: int) -> Pullback:
        return Pullback(
            (side,), lambda x, g, saved: [objective.gradient(context, tile(x), side, g, *saved)]
        )

    return Op(
        context,
        forward,
        lambda arrays: definition(objective, tile(arrays)),
        [pullback(side) for side in range(sides)],
        saved=1,
        verification=Verification(partial(example, objective, sides), case="sums", exact=True),
    )


def on_whole_rows(context: Context, objective: Objective, logits: Arrays) -> Arrays:
    """The results of a loss that has no targets. The sums that it saves may follow them."""
    if context.has_kernels(*(side.dtype for side in logits)) and logits[0].size:
        return cached(with_kernels, context, objective, len(logits))(logits)
    return definition(objective, Tile(logits, []))
