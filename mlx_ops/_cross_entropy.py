"""`cross_entropy`, and the checks and reductions that `linear_cross_entropy` shares."""

import math
from functools import lru_cache
from typing import Any

import mlx.core as mx

from mlx_ops import _checks as check
from mlx_ops._autodiff import Function, Pullback, differentiable, pull_back
from mlx_ops._objective import Objective, Sums
from mlx_ops._scores import widen
from mlx_ops.kernels.backends import Site, StreamOrDevice, site_of
from mlx_ops.kernels.launch import Arrays, Shape

_REDUCTIONS = ("none", "mean", "sum")


def checked_objective(
    op: str, classes: int, softcap: Any, smoothing: Any, z_loss: Any, ignore_index: Any
) -> Objective:
    smoothing, z_loss = (
        check.number(op, "label_smoothing", smoothing),
        check.number(op, "z_loss", z_loss),
    )
    if classes == 0:
        raise ValueError(f"[{op}] there must be at least one class, got 0.")
    if not 0 <= smoothing < 1:
        raise ValueError(f"[{op}] label_smoothing must be in [0, 1), got {smoothing}.")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"[{op}] z_loss must be finite and not negative, got {z_loss}.")
    if ignore_index is not None:
        ignore_index = check.integer(op, "ignore_index", ignore_index)
        if not -(2**63) <= ignore_index < 2**63:
            raise ValueError(f"[{op}] ignore_index must fit in int64, got {ignore_index}.")
    return Objective(classes, check.softcap(op, softcap), smoothing, z_loss, ignore_index)


def check_indices(op: str, targets: mx.array, rows: Shape) -> None:
    if targets.shape != rows:
        raise ValueError(
            f"[{op}] targets must have shape {rows}, one for each row, got {targets.shape}."
        )
    if not mx.issubdtype(targets.dtype, mx.integer):
        raise TypeError(
            f"[{op}] targets that are class indices must be integers, got {targets.dtype}."
        )


def check_reduction(op: str, weights: Any, reduction: Any, rows: Shape) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"[{op}] reduction must be one of {_REDUCTIONS}, got {reduction!r}.")
    if weights is not None and (shape := check.array(op, "weights", weights).shape) != rows:
        raise ValueError(f"[{op}] weights must have shape {rows}, one for each row, got {shape}.")


def reduced(
    loss: mx.array, kept: mx.array | None, weights: mx.array | None, reduction: str
) -> mx.array:
    """Weigh and reduce the losses of the rows `kept`."""
    if weights is not None:
        weights = mx.array(weights)
        loss = (loss * (weights if kept is None else mx.where(kept, weights, 0))).astype(mx.float32)
    if reduction == "none":
        return loss
    if reduction == "sum":
        return mx.sum(widen(loss)).astype(mx.float32)
    if kept is None:
        return (mx.mean(widen(loss)) if loss.size else mx.sum(loss)).astype(mx.float32)
    return (mx.sum(widen(loss)) / mx.maximum(mx.sum(kept), 1)).astype(mx.float32)


def _over_ranks(packed: mx.array, group: mx.distributed.Group) -> Sums:
    return Sums.unpack(mx.distributed.all_gather(packed[None], group=group)).merged()


def _reference(objective: Objective, group: mx.distributed.Group | None, first: int) -> Function:
    def reference(arrays: Arrays) -> Arrays:
        logits, targets = arrays
        sums = objective.plain_sums(logits, targets, first)
        return [objective.loss(sums if group is None else _over_ranks(sums.pack(), group), targets)]

    return reference


@lru_cache(256)
def _with_kernels(
    site: Site, objective: Objective, group: mx.distributed.Group | None, first: int
) -> Function:
    def forward(arrays: Arrays) -> Arrays:
        loss, sums = objective.forward(site, arrays[0], arrays[1], first)
        if group is None:
            return [loss, sums]
        whole = _over_ranks(sums, group)
        return [objective.loss(whole, arrays[1]), whole.pack()]

    def to_logits(arrays: Arrays, g: Arrays, saved: Arrays) -> Arrays:
        return [objective.gradient(site, arrays[0], arrays[1], first, g[0], saved[0])]

    pullbacks = [Pullback((0,), to_logits)]
    if objective.soft:  # the loss is linear in the targets, so other ranks' shares do not matter
        alone = _reference(objective, None, first)
        pullbacks.append(Pullback((1,), lambda arrays, g, _: pull_back(alone, arrays, g, (1,))))
    return differentiable(
        site.stream, forward, _reference(objective, group, first), pullbacks, saved=1
    )


def row_losses(
    site: Site,
    objective: Objective,
    logits: mx.array,
    targets: mx.array,
    group: mx.distributed.Group | None = None,
) -> mx.array:
    """Each row's loss, for checked arguments with the classes last."""
    first = 0 if group is None else group.rank() * logits.shape[-1]
    floats = [logits.dtype, targets.dtype] if objective.soft else [logits.dtype]
    if site.has_kernels(*floats) and logits.size:
        return _with_kernels(site, objective, group, first)([logits, targets])[0]
    return _reference(objective, group, first)([logits, targets])[0]


def cross_entropy(
    logits: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: str = "none",
    *,
    softcap: float | None = None,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`logsumexp(z) - z[target]`, where `z` is `logits` after any softcap.

    Args:
        logits: The unnormalised scores.
        targets: Class indices, in the shape of `logits` less `axis`; or probabilities, in the
            shape of `logits`. An index outside the classes gives NaN for its row.
        weights: Multiplies each row's loss.
        axis: The axis of the classes.
        label_smoothing: The share of each target that is spread over all classes, in [0, 1).
        reduction: `"none"`, `"sum"`, or `"mean"` over the rows kept, which is 0 if none is.
        softcap: Bounds the logits by `softcap * tanh(logits / softcap)`.
        ignore_index: Rows with this target have zero loss and gradient, and are not read.
        z_loss: Adds `z_loss * logsumexp(z) ** 2` to each row.
        group: The ranks over which the classes are split evenly, in rank order. `logits` is
            this rank's share, indices are global, and every rank gets the whole loss.
        stream: The stream or device to run on.

    Returns:
        The loss, in float32.
    """
    op, site = "cross_entropy", site_of(stream)
    logits = check.real(op, "logits", check.array(op, "logits", logits))
    targets = check.real(op, "targets", check.array(op, "targets", targets))
    axis = check.axis(op, axis, logits.ndim)
    rows = logits.shape[:axis] + logits.shape[axis + 1 :]
    if group is not None and not isinstance(group, mx.distributed.Group):
        raise TypeError(
            f"[{op}] group must be an mx.distributed.Group, got {type(group).__name__}."
        )
    ranks = 1 if group is None else group.size()
    objective = checked_objective(
        op, logits.shape[axis] * ranks, softcap, label_smoothing, z_loss, ignore_index
    )
    if targets.ndim != logits.ndim:
        check_indices(op, targets, rows)
    elif targets.shape != logits.shape:
        raise ValueError(
            f"[{op}] targets must have shape {rows} for indices or {logits.shape} for "
            f"probabilities, got {targets.shape}."
        )
    elif ignore_index is not None:
        raise ValueError(
            f"[{op}] ignore_index needs class indices, but the targets are probabilities."
        )
    check_reduction(op, weights, reduction, rows)

    with mx.stream(site.stream):
        if targets.ndim == logits.ndim:
            objective = objective._replace(soft=True)
            targets = mx.moveaxis(targets.astype(check.promoted(targets.dtype)), axis, -1)
        logits = mx.moveaxis(logits.astype(check.promoted(logits.dtype)), axis, -1)
        loss = row_losses(site, objective, logits, targets, group if ranks > 1 else None)
        return reduced(loss, objective.kept(targets), weights, reduction)
