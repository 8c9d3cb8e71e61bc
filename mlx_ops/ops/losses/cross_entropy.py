"""`cross_entropy`. Its reference and kernel calls are in `likelihood.py`."""

import math
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.checks import Reduction
from mlx_ops.ops.losses import rows
from mlx_ops.ops.losses.likelihood import Likelihood
from mlx_ops.ops.losses.objective import Tile, definition, example, whole_sums
from mlx_ops.ops.rows.launch_configs import FILES, row_bucket
from mlx_ops.ops.scores import Scoring
from mlx_ops.runtime.autodiff import Pullback
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.passes import apply
from mlx_ops.runtime.plan import Op
from mlx_ops.runtime.tuned import Route
from mlx_ops.runtime.verification.kernels import Verification

ROUTE = Route("cross_entropy", ("losses/cross_entropy.h", FILES["split"]))


def cross_entropy(
    logits: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: Reduction = "none",
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`logsumexp(z) - z[target]`, where `z` is `logits` after any scale and softcap.

    Args:
        logits: The unnormalised scores.
        targets: Class indices, in the shape of `logits` less `axis`; or probabilities, in the
            shape of `logits`. An index outside the classes gives NaN for its row.
        weights: Multiplies each row's loss.
        axis: The axis of the classes.
        label_smoothing: The part of each target that is spread over all classes, in [0, 1).
        reduction: `"none"`, `"sum"`, or `"mean"` over the rows kept, which is 0 if none is.
        scale: Multiplies the logits; the inverse of a temperature.
        softcap: Bounds the scaled logits by `softcap * tanh(z / softcap)`.
        ignore_index: Rows with this target have zero loss and gradient, and are not read.
        z_loss: Adds `z_loss * logsumexp(z) ** 2` to each row.
        group: The ranks over which the classes are split evenly, in rank order. `logits` is
            this rank's shard, indices are global, and every rank gets the whole loss.
        stream: The stream or device to run on.

    Returns:
        The loss, in float32.

    Example:
        >>> mlx_ops.cross_entropy(mx.zeros((2, 4)), mx.array([1, -100]), ignore_index=-100)
        array([1.38629, 0], dtype=float32)
    """
    op, context = "cross_entropy", context_of(stream)
    logits = check.real(op, "logits", logits)
    targets = check.real(op, "targets", targets)
    axis = check.axis(op, axis, logits.ndim)
    shape = logits.shape[:axis] + logits.shape[axis + 1 :]
    group, ranks = rows.checked_group(op, group)
    scoring, classes = check.scoring(op, scale, softcap), logits.shape[axis] * ranks
    objective = checked_objective(op, classes, scoring, label_smoothing, z_loss, ignore_index)
    if targets.ndim != logits.ndim:
        rows.check_indices(op, targets, shape)
    elif targets.shape != logits.shape:
        raise ValueError(
            f"[{op}] targets must have shape {shape} for indices or {logits.shape} for "
            f"probabilities, got {targets.shape}."
        )
    elif ignore_index is not None:
        raise ValueError(
            f"[{op}] ignore_index needs class indices, but the targets are probabilities."
        )
    weights = rows.checked_weights(op, weights, reduction, shape)

    with mx.stream(context.stream):
        if targets.ndim == logits.ndim:
            objective, targets = objective._replace(soft=True), rows.classes_last(targets, axis)
        targets = rows.signed_indices(targets, objective.ignore)
        logits = rows.classes_last(logits, axis)
        first = group.rank() * logits.shape[-1] if group else 0
        floats = [logits.dtype, targets.dtype] if objective.soft else [logits.dtype]
        if group is None and _goes_to_mlx(context, objective, logits):
            loss = _builtin(logits, targets)
        elif context.has_kernels(*floats) and logits.size:
            loss = cached(_with_kernels, context, objective, group, first)([logits, targets])[0]
        else:
            loss = definition(objective, Tile([logits], [targets], first), group)[0]
        return rows.reduced(loss, objective.kept(targets), weights, reduction)


def checked_objective(
    op: str, classes: int, scoring: Scoring, smoothing: Any, z_loss: Any, ignore_index: Any
) -> Likelihood:
    smoothing = check.number(op, "label_smoothing", smoothing)
    z_loss = check.number(op, "z_loss", z_loss)
    if not 0 <= smoothing < 1:
        raise ValueError(f"[{op}] label_smoothing must be in [0, 1), got {smoothing}.")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"[{op}] z_loss must be finite and not negative, got {z_loss}.")
    ignore = rows.checked_ignore_index(op, ignore_index)
    return Likelihood(rows.check_classes(op, classes), scoring, ignore, smoothing, z_loss)


def _goes_to_mlx(context: Context, objective: Likelihood, logits: mx.array) -> bool:
    """Whether tuning has found MLX's fused loss, which has no options, to be faster here."""
    if not ROUTE.choices(context, logits.dtype) or logits.size == 0:
        return False
    plain = objective == Likelihood(objective.classes, Scoring())
    return plain and ROUTE.prefers_builtin(context, logits.dtype, row_bucket(logits))


def _builtin(logits: mx.array, targets: mx.array) -> mx.array:
    """`mx.fast.cross_entropy`, with NaN for a target that is no class."""
    # As a scalar, the number of classes would be built into mx.compile's code, anew for each.
    labels, classes = targets.astype(mx.int64).flatten(), mx.array([logits.shape[-1]], mx.int64)
    valid = ((labels >= 0) & (labels < classes)).reshape(targets.shape)
    loss = mx.fast.cross_entropy(logits, mx.where(valid, targets, 0).astype(mx.int32))
    return loss.astype(mx.float32) * mx.where(valid, 1.0, math.nan)


def _with_kernels(
    context: Context, objective: Likelihood, group: mx.distributed.Group | None, first: int
) -> Op:
    def tile(arrays: Arrays) -> Tile:
        return Tile(arrays[:1], arrays[1:], first)

    def forward(arrays: Arrays) -> Arrays:
        loss, sums = objective.loss_and_sums(context, tile(arrays))
        if group is None:
            return [loss, sums]
        whole = whole_sums(objective, lambda _: [sums], group)
        return [*apply(lambda s, t: objective.results(s, [t]), whole, arrays[1]), whole]

    def of_logits(arrays: Arrays, g: Arrays, saved: Arrays) -> Arrays:
        return [objective.gradient(context, tile(arrays), 0, g, saved[0])]

    # The loss is linear in the targets, so their gradient needs no other rank.
    of_targets = Pullback.by_mlx([1], lambda arrays: definition(objective, tile(arrays)))
    pullbacks = [Pullback((0,), of_logits)] + [of_targets] * objective.soft
    return Op(
        context,
        forward,
        lambda arrays: definition(objective, tile(arrays), group),
        pullbacks,
        saved=1,
        verification=Verification(partial(example, objective, 1), exact=True),
    )
