"""The checks of the tokens and options that the losses of a model take."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.lm.packing.check import check_packable
from mlx_ops.ops import checks as check
from mlx_ops.patching.copies import remembered

IGNORED = -100
NO_CLASS = -1  # a target whose result is NaN
WITHOUT_ADAPTERS = "_mlx_ops_without_adapters"  # a key that a model has inside that block


def as_array(op: str, name: str, value: Any) -> mx.array:
    if isinstance(value, list | tuple):
        try:
            value = np.array(value)
        except ValueError:
            raise ValueError(f"[{op}] the rows of {name} must have one length.") from None
    return check.real(op, name, value)


def integers(op: str, name: str, value: Any) -> mx.array:
    if (array := as_array(op, name, value)).size and not mx.issubdtype(array.dtype, mx.integer):
        raise TypeError(f"[{op}] {name} must hold integers, got {array.dtype}.")
    return array


def check_model(op: str, model: Any, name: str = "model") -> None:
    if not callable(model):
        hint = ". mlx_lm.load returns it with its tokenizer" * isinstance(model, tuple)
        raise TypeError(f"[{op}] {name} must be an nn.Module, got {type(model).__name__}{hint}.")


def temperature(op: str, value: Any) -> float:
    if not 0 < (number := check.number(op, "temperature", value)) < math.inf:
        raise ValueError(f"[{op}] temperature must be finite and positive, got {number}.")
    return number


def batch_of_tokens(op: str, value: Any) -> mx.array:
    if (tokens := integers(op, "tokens", value)).ndim != 2:
        raise ValueError(f"[{op}] tokens must have shape (B, T), got {tokens.shape}.")
    return tokens


def counted_targets(op: str, mask: Any, tokens: mx.array) -> mx.array | np.ndarray | None:
    """`mask[:, 1:]`. It is a NumPy array if its values are known without evaluating anything."""
    if mask is None:
        return None
    array = as_array(op, "mask", mask)
    if array.shape != tokens.shape:
        raise ValueError(f"[{op}] mask must have shape {tokens.shape}, got {array.shape}.")
    if array.size and array.dtype != mx.bool_:
        raise TypeError(f"[{op}] mask must be bool, got {array.dtype}.")
    return array[:, 1:] if isinstance(mask, mx.array) else np.asarray(mask, bool)[:, 1:]


def documents(op: str, model: nn.Module, segments: Any, tokens: mx.array) -> mx.array:
    """A number for each run of one id, or -1 for padding."""
    ids = integers(op, "segments", segments)
    if ids.shape not in (tokens.shape, tokens.shape[1:]):
        raise ValueError(
            f"[{op}] segments must have shape {tokens.shape} or {tokens.shape[1:]}, "
            f"got {ids.shape}."
        )
    check_packable(op, model, tokens.shape[1] - 1)
    ids = mx.broadcast_to(ids, tokens.shape)
    starts = mx.pad((ids[:, 1:] != ids[:, :-1]).astype(mx.int32), [(0, 0), (1, 0)])
    return mx.where(ids < 0, -1, mx.cumsum(starts, 1))


def on_host(*arrays: mx.array) -> list[np.ndarray] | None:
    """Their values, or None under `mx.compile` or `mx.vmap`, where they have none."""
    try:
        mx.eval(arrays)
    except (ValueError, RuntimeError):
        return None
    return [np.array(each) for each in arrays]


def _embedded_ids(model: nn.Module) -> int:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.QuantizedEmbedding))
    return len(next(tables, {"weight": ()})["weight"])


def id_limit(model: Any, classes: int) -> int:
    """How many ids a model takes. That is more than the `classes` that some models predict."""
    return max(classes, remembered(model, _embedded_ids) if isinstance(model, nn.Module) else 0)


def check_ids(op: str, name: str, ids: np.ndarray, model: Any, classes: int) -> None:
    """`classes` is how many the model predicts."""
    if (ids >= classes).any():
        classes = id_limit(model, classes)
    if (wrong := ids[(ids < 0) | (ids >= classes)]).size:
        raise ValueError(
            f"[{op}] {name} holds the id {wrong[0]}, and the model's go from 0 to {classes - 1}."
        )
