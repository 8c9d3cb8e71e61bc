"""The training loss and the log-probabilities of mlx-lm models."""

import math
from typing import Any, Literal, overload

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_ops
from mlx_ops.lm import _head
from mlx_ops.lm._packing import check_packable
from mlx_ops.lm._probe import arrays_in
from mlx_ops.ops import checks as check
from mlx_ops.ops.losses.rows import signed_indices
from mlx_ops.runtime.internals import may_be_differentiated, may_be_transformed

_IGNORED = -100


def _as_array(op: str, name: str, value: Any) -> mx.array:
    if isinstance(value, list | tuple):
        try:
            value = np.array(value)
        except ValueError:
            raise ValueError(f"[{op}] the rows of {name} must have one length.") from None
    return check.real(op, name, value)


def _integers(op: str, name: str, value: Any) -> mx.array:
    if (array := _as_array(op, name, value)).size and not mx.issubdtype(array.dtype, mx.integer):
        raise TypeError(f"[{op}] {name} must hold integers, got {array.dtype}.")
    return array


def _check_model(op: str, model: Any) -> None:
    if not callable(model):
        hint = ". mlx_lm.load returns it with its tokenizer" * isinstance(model, tuple)
        raise TypeError(f"[{op}] model must be an nn.Module, got {type(model).__name__}{hint}.")


def _documents(op: str, model: nn.Module, segments: Any, tokens: mx.array) -> mx.array:
    """A number for each run of one id, or -1 for padding."""
    ids = _integers(op, "segments", segments)
    if ids.shape not in (tokens.shape, tokens.shape[1:]):
        raise ValueError(
            f"[{op}] segments must have shape {tokens.shape} or {tokens.shape[1:]}, "
            f"got {ids.shape}."
        )
    check_packable(op, model, tokens.shape[1] - 1)
    ids = mx.broadcast_to(ids, tokens.shape)
    starts = mx.pad((ids[:, 1:] != ids[:, :-1]).astype(mx.int32), [(0, 0), (1, 0)])
    return mx.where(ids < 0, -1, mx.cumsum(starts, 1))


def _forward(
    op: str, model: nn.Module, tokens: mx.array, segments: Any, inputs: dict[str, Any]
) -> tuple[_head.Parts | mx.array, mx.array]:
    """The pass over all but the last token, and the targets within each document."""
    # We cannot tell which axes of other inputs go with the tokens, so they keep the last one.
    given = slice(None if inputs else -1)
    targets = signed_indices(tokens[:, 1:], _IGNORED).astype(mx.int64)
    if segments is not None:
        ids = _documents(op, model, segments, tokens)
        targets = mx.where((ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0), targets, _IGNORED)
        tokens, segments = mx.where(ids < 0, 0, tokens), ids[:, given]
    # Some models scale their embeddings in place, which must not change the caller's array.
    inputs = {name: mx.array(x) if isinstance(x, mx.array) else x for name, x in inputs.items()}
    found = _head.forward(model, tokens[:, given], inputs, segments)
    if not inputs:
        return found, targets
    if isinstance(found, mx.array):
        return found[:, :-1], targets
    return found._replace(hidden=found.hidden[:, :-1]), targets


def _is_training(model: nn.Module) -> bool:
    """Whether a gradient is being taken of this model, which a reference model's is not."""
    # A model that skips nn.Module's constructor, as Recurrent Gemma does, cannot be trained.
    if not may_be_transformed() or not hasattr(model, "training"):
        return False
    trainable = arrays_in(model.trainable_parameters())
    return any(map(may_be_differentiated, trainable[-1:]))


def loss(
    model: nn.Module,
    batch: mx.array,
    lengths: mx.array,
    segments: mx.array | None = None,
    positions: mx.array | None = None,
    **inputs: Any,
) -> tuple[mx.array, mx.array]:
    """mlx-lm's `default_loss` without the array of logits, for `train(..., loss=)` and `evaluate`.

    That is the mean of `cross_entropy(model(batch[:, :-1]), batch[:, 1:])` over the targets that
    count. It needs no `patch`, except with `segments`. A model whose head cannot be found, or is
    followed by more than a scale or a softcap, makes its own logits, with one warning.

    Args:
        model: An mlx-lm model.
        batch: Token ids, `(B, T)`. The arrays may also be NumPy arrays or lists.
        lengths: `(B, 2)`: the first and last position in each sequence whose token is a target.
        segments: As in `logprobs`.
        positions: Which of the `B * (T - 1)` targets may count, as flat indices, with any -1s
            after them. The head then runs on these alone.
        **inputs: As in `logprobs`.

    Returns:
        The mean loss over the tokens that count, or 0 if there are none, and their number.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> mean, count = mlx_ops.lm.loss(model, mx.array([[5, 6, 7, 8]]), mx.array([[2, 3]]))
        >>> mean.shape, count.item()
        ((), 2)
    """
    _check_model(op := "lm.loss", model)
    batch, lengths = _integers(op, "batch", batch), _as_array(op, "lengths", lengths)
    if batch.ndim != 2 or lengths.shape != (len(batch), 2):
        raise ValueError(
            f"[{op}] batch and lengths must have shapes (B, T) and (B, 2), "
            f"got {batch.shape} and {lengths.shape}."
        )
    if positions is not None and (positions := _integers(op, "positions", positions)).ndim != 1:
        raise ValueError(f"[{op}] positions must have one axis, got shape {positions.shape}.")
    if batch[:, 1:].size == 0:
        return mx.array(0.0), mx.array(0)
    found, targets = _forward(op, model, batch, segments, inputs)
    rows = found if isinstance(found, mx.array) else found.hidden
    step = mx.arange(1, batch.shape[1])
    targets = mx.where((lengths[:, :1] <= step) & (step <= lengths[:, 1:]), targets, _IGNORED)
    if positions is not None:
        valid = (positions >= 0) & (positions < targets.size)
        chosen = mx.where(valid, positions, 0)
        rows, targets = (
            rows.flatten(0, 1)[chosen],
            mx.where(valid, targets.flatten()[chosen], _IGNORED),
        )

    options: Any = {"reduction": "mean", "ignore_index": _IGNORED}
    if isinstance(found, mx.array):
        mean = mlx_ops.cross_entropy(rows, targets, **options)
    else:
        options |= {"scale": found.scale, "softcap": found.softcap, "training": _is_training(model)}
        mean = mlx_ops.linear_cross_entropy(rows, found.head, targets, **options)
    return mean, mx.sum(targets != _IGNORED)


@overload
def logprobs(
    model: nn.Module,
    tokens: mx.array,
    *,
    temperature: float = 1.0,
    segments: mx.array | None = None,
    return_entropy: Literal[False] = False,
    **inputs: Any,
) -> mx.array: ...


@overload
def logprobs(
    model: nn.Module,
    tokens: mx.array,
    *,
    temperature: float = 1.0,
    segments: mx.array | None = None,
    return_entropy: Literal[True],
    **inputs: Any,
) -> tuple[mx.array, mx.array]: ...


def logprobs(
    model: nn.Module,
    tokens: mx.array,
    *,
    temperature: float = 1.0,
    segments: mx.array | None = None,
    return_entropy: bool = False,
    **inputs: Any,
) -> mx.array | tuple[mx.array, mx.array]:
    """`log_softmax(model(tokens) / temperature)` at each next token, without all the logits.

    Args:
        model: An mlx-lm model. It needs no `patch`, except with `segments`.
        tokens: Token ids, `(B, T)`.
        temperature: Divides the model's logits.
        segments: An id for each token, `(B, T)` or `(T,)`. Each run of one id is a document, and
            gets the results that it gets alone. A negative id is padding.
        return_entropy: Also return the entropy of each prediction.
        **inputs: More arguments for the model, for all `T` tokens, such as the `inputs_embeds` that
            hold an image in mlx-vlm.

    Returns:
        A float32 array of shape `(B, T - 1)`, which is 0 where the next token is padding or starts
        another document. With `return_entropy`, two such arrays.

    Raises:
        ValueError: There are segments, and the model cannot keep documents apart. It says why.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> mlx_ops.lm.logprobs(model, mx.array([[5, 6, 7, 8]])).shape
        (1, 3)
    """
    _check_model(op := "lm.logprobs", model)
    if (tokens := _integers(op, "tokens", tokens)).shape == (0,):
        tokens = tokens.reshape(0, 0)  # It is an empty list of rows.
    if tokens.ndim != 2:
        raise ValueError(f"[{op}] tokens must have shape (B, T), got {tokens.shape}.")
    if not 0 < (temperature := check.number(op, "temperature", temperature)) < math.inf:
        raise ValueError(f"[{op}] temperature must be finite and positive, got {temperature}.")
    if (nothing := mx.zeros(tokens[:, 1:].shape)).size == 0:
        return (nothing, nothing) if return_entropy else nothing
    found, targets = _forward(op, model, tokens, segments, inputs)
    if isinstance(found, mx.array):
        scale = 1 / temperature
        result = 0 - mlx_ops.cross_entropy(found, targets, scale=scale, ignore_index=_IGNORED)
        if not return_entropy:
            return result
        return result, mx.where(targets == _IGNORED, 0, mlx_ops.entropy(found, scale=scale))
    options: Any = {"return_entropy": return_entropy, "training": _is_training(model)}
    # The temperature comes after the model's cap, and so divides that too.
    results: mx.array | tuple[mx.array, mx.array] = mlx_ops.linear_logprobs(
        found.hidden,
        found.head,
        targets,
        scale=found.scale / temperature,
        softcap=found.softcap and found.softcap / temperature,
        ignore_index=_IGNORED,
        **options,
    )
    return results
