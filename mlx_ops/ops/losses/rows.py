"""What every loss does with its rows: checks their targets and weights, and reduces them."""

from typing import Any

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.scores import widen
from mlx_ops.runtime.launch import Shape

_REDUCTIONS = ("none", "mean", "sum")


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
