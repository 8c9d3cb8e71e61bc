"""What the losses do with their rows: check their targets and weights, and reduce them."""

from typing import Any, get_args

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.scores import widen
from mlx_ops.runtime.launch import Shape

_REDUCTIONS = get_args(check.Reduction)


def check_classes(op: str, classes: int) -> int:
    if classes == 0:
        raise ValueError(f"[{op}] there must be at least one class, got 0.")
    return classes


def classes_last(logits: mx.array, axis: int) -> mx.array:
    """`logits` as floats, with the classes along the last axis."""
    return mx.moveaxis(logits.astype(check.promoted(logits.dtype)), axis, -1)


def checked_group(op: str, group: Any) -> tuple[mx.distributed.Group | None, int]:
    """The group, or None if it is only this process, and its number of ranks."""
    if group is not None and not isinstance(group, mx.distributed.Group):
        raise TypeError(
            f"[{op}] group must be an mx.distributed.Group, got {type(group).__name__}."
        )
    return (None, 1) if group is None or group.size() == 1 else (group, group.size())


def checked_ignore_index(op: str, value: Any) -> int | None:
    if value is None:
        return None
    if not -(2**63) <= (index := check.integer(op, "ignore_index", value)) < 2**63:
        raise ValueError(f"[{op}] ignore_index must fit in int64, got {index}.")
    return index


def without_ignored(hidden: mx.array, kept: mx.array | None) -> mx.array:
    """Zeros for the rows that do not count, whose NaNs would reach the gradient of the head."""
    return hidden if kept is None else mx.where(kept[..., None], hidden, 0)


def check_indices(op: str, targets: mx.array, rows: Shape) -> None:
    if targets.shape != rows:
        raise ValueError(
            f"[{op}] targets must have shape {rows}, one for each row, got {targets.shape}."
        )
    if not mx.issubdtype(targets.dtype, mx.integer):
        raise TypeError(
            f"[{op}] targets that are class indices must be integers, got {targets.dtype}."
        )


def signed_indices(targets: mx.array, ignore_index: int | None) -> mx.array:
    """`targets` in a type that int64 can hold. One beyond int64 stays out of range, not ignored."""
    if targets.dtype != mx.uint64:
        return targets
    signed = targets.astype(mx.int64)
    return mx.where(signed < 0, -2 if ignore_index == -1 else -1, signed)


def checked_weights(op: str, weights: Any, reduction: Any, rows: Shape) -> mx.array | None:
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"[{op}] reduction must be one of {_REDUCTIONS}, got {reduction!r}.")
    if weights is None:
        return None
    checked = check.real(op, "weights", weights)
    if checked.shape != rows:
        raise ValueError(
            f"[{op}] weights must have shape {rows}, one for each row, got {checked.shape}."
        )
    return checked


def reduced(
    loss: mx.array, kept: mx.array | None, weights: mx.array | None, reduction: str
) -> mx.array:
    """Weigh and reduce the losses of the rows `kept`."""
    if weights is not None:
        loss = (loss * (weights if kept is None else mx.where(kept, weights, 0))).astype(mx.float32)
    if reduction == "none":
        return loss
    if reduction == "sum":
        return mx.sum(widen(loss)).astype(mx.float32)
    if kept is None:
        return (mx.mean(widen(loss)) if loss.size else mx.sum(loss)).astype(mx.float32)
    return (mx.sum(widen(loss)) / mx.maximum(mx.sum(kept), 1)).astype(mx.float32)
