"""Verifies the kernels of a loss, on whole rows or on the tiles of a linear loss."""

from functools import partial

import mlx.core as mx

from mlx_ops.ops.losses.likelihood import GAIN, Likelihood, columns_in, corrected_sum
from mlx_ops.ops.losses.objective import Objective, Tile, definition, example, with_kernels
from mlx_ops.ops.scores import scores
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import plan_for
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.passes import apply
from mlx_ops.runtime.verification.examples import Maker
from mlx_ops.runtime.verification.kernels import Verification, are_sound


def _tile_is_sound(
    context: Context, arrays: Arrays, objective: Objective, sides: int, side: int | None
) -> bool:
    op = with_kernels(context, objective, sides)
    return op.is_sound(arrays, None if side is None else [*(op.pullbacks or ())][side])


def context_for(
    context: Context, objective: Objective, tile: Tile, side: int | None = None
) -> Context:
    """Where to make a tile's sums, or the gradient of one side: in plain MLX if a kernel fails."""
    if not context.verifies or not context.has_kernels(*(x.dtype for x in tile.logits)):
        return context
    arrays, sides = tile.logits + tile.targets, len(tile.logits)
    is_sound = plan_for(_tile_is_sound, context, arrays, objective, sides, side)
    return context if is_sound else context.without_kernels()


def _two_steps(context: Context, objective: Likelihood, arrays: Arrays) -> Arrays:
    """What the online pass does with the same logits twice, as the two halves of a vocabulary."""
    logits, targets, *parts = arrays
    first, sums, _ = objective.step(context, Tile([logits], [targets]), None)
    second, sums, correction = objective.step(
        context, Tile([logits], [targets], logits.shape[1]), sums
    )
    totals = [corrected_sum(context, part.astype(mx.float32), correction, part) for part in parts]
    return [first, second, *apply(lambda s, t: objective.results(s, [t]), sums, targets), *totals]


def _two_steps_in_mlx(objective: Likelihood, arrays: Arrays) -> Arrays:
    logits, targets, *parts = arrays
    z, cap, weights = scores(logits, None, objective.scoring), objective.scoring.cap, []
    for half in (0, 1):
        columns, here = columns_in(Tile([logits], [], half * logits.shape[1]), targets[:, None])
        found = mx.softmax(z, -1) * (GAIN / (1 + half)) * (1 - (z / cap) ** 2 if cap else 1)
        weights.append(mx.where(here & (columns == mx.arange(logits.shape[1])), 0, found))
    results = definition(objective, Tile([mx.concatenate([logits, logits], 1)], [targets]))
    return [*weights, *results, *(part * 0.5 + part for part in parts)]


def _online_is_sound(context: Context, arrays: Arrays, given: Likelihood) -> bool:
    objective = given._replace(classes=2 * arrays[0].shape[1])

    def made_up(arrays: Arrays, make: Maker) -> Arrays:
        logits, targets = example(objective, 1, arrays[:2], make)
        parts = (make.normal((len(logits), part.shape[1]), part.dtype) for part in arrays[2:])
        return [logits, targets, *parts]

    ours, oracle = partial(_two_steps, context, objective), partial(_two_steps_in_mlx, objective)
    return are_sound(context, ours, oracle, Verification(made_up, exact=True), arrays)


def online_is_sound(context: Context, objective: Likelihood, tile: Tile, parts: Arrays) -> bool:
    """Whether `Likelihood.step` is right on such a tile, and `corrected_sum` on such `parts`."""
    return plan_for(_online_is_sound, context, tile.logits + tile.targets + parts, objective)
