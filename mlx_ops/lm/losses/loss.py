"""The training loss and the log-probabilities of mlx-lm models."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm.losses import arguments
from mlx_ops.lm.losses.arguments import IGNORED, as_array, check_model, integers
from mlx_ops.lm.losses.predictions import counted, is_training, with_targets
from mlx_ops.ops.tiling import blocks
from mlx_ops.patching.levers import model_levers
from mlx_ops.runtime.launch import Arrays

_LOSS = "lm.loss"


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
    check_model(op := _LOSS, model)
    batch, lengths = integers(op, "batch", batch), as_array(op, "lengths", lengths)
    if batch.ndim != 2 or lengths.shape != (len(batch), 2):
        raise ValueError(
            f"[{op}] batch and lengths must have shapes (B, T) and (B, 2), "
            f"got {batch.shape} and {lengths.shape}."
        )
    if positions is not None and (positions := integers(op, "positions", positions)).ndim != 1:
        raise ValueError(f"[{op}] positions must have one axis, got shape {positions.shape}.")
    if batch[:, 1:].size == 0:
        return mx.array(0.0), mx.array(0)
    fitted = model_levers.levers_of(model)
    if (
        fitted is None
        or inputs
        or len(batch) <= (rows := fitted.rows_at_a_time(batch.shape[1] - 1))
    ):
        return _mean_and_count(model, batch, lengths, segments, positions, inputs)
    return _in_parts(model, blocks(len(batch), rows), batch, lengths, segments, positions)


def _positions_in(positions: mx.array, start: int, stop: int) -> mx.array:
    """The positions in a range, counted from its start, and then -1s."""
    own = mx.where((positions >= start) & (positions < stop), positions - start, -1)
    return mx.sort(own)[::-1][: stop - start]


def _in_parts(
    model: nn.Module,
    parts: list[slice],
    batch: mx.array,
    lengths: mx.array,
    segments: Any,
    positions: mx.array | None,
) -> tuple[mx.array, mx.array]:
    """`loss`, a few rows at a time. Each part is weighted by its share of the targets."""
    width, counts = batch.shape[1] - 1, []
    if segments is not None:
        segments = arguments.documents(_LOSS, model, segments, batch)

    def total(model: nn.Module, rows: slice, earlier: Arrays) -> mx.array:
        own = (
            None
            if positions is None
            else _positions_in(positions, rows.start * width, rows.stop * width)
        )
        ids = None if segments is None else segments[rows]
        mean, count = _mean_and_count(model, batch[rows], lengths[rows], ids, own, {}, earlier)
        counts.append(mx.stop_gradient(count))
        return mean * (count / (len(batch) * width))  # So a float16 gradient stays in range.

    found = model_levers.in_parts(model, parts, total, is_training(model))
    count = mx.stack(counts).sum()
    return found * (len(batch) * width / mx.maximum(count, 1)), count


def _mean_and_count(
    model: nn.Module,
    batch: mx.array,
    lengths: mx.array,
    segments: Any,
    positions: mx.array | None,
    inputs: dict[str, Any],
    earlier: Sequence[mx.array] = (),
) -> tuple[mx.array, mx.array]:
    found, targets = with_targets(_LOSS, model, batch, segments, inputs, earlier)
    step = mx.arange(1, batch.shape[1])
    targets = mx.where((lengths[:, :1] <= step) & (step <= lengths[:, 1:]), targets, IGNORED)
    if positions is not None:
        valid = (positions >= 0) & (positions < targets.size)
        chosen = mx.where(valid, positions, 0)
        found, targets = found.at(chosen), mx.where(valid, targets.flatten()[chosen], IGNORED)
    return found.mean_loss(targets), mx.sum(targets != IGNORED)


@overload
def logprobs(
    model: nn.Module,
    tokens: mx.array,
    *,
    temperature: float = 1.0,
    segments: mx.array | None = None,
    mask: Any = None,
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
    mask: Any = None,
    return_entropy: Literal[True],
    **inputs: Any,
) -> tuple[mx.array, mx.array]: ...


def logprobs(
    model: nn.Module,
    tokens: mx.array,
    *,
    temperature: float = 1.0,
    segments: mx.array | None = None,
    mask: Any = None,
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
        mask: Bool, `(B, T)`: which tokens count as targets. If it is a NumPy array or a list, the
            head runs only for those.
        return_entropy: Also return the entropy of each prediction.
        **inputs: More arguments for the model, for all `T` tokens, such as the `inputs_embeds` that
            hold an image in mlx-vlm.

    Returns:
        A float32 array of shape `(B, T - 1)`, which is 0 where the next token does not count, is
        padding or starts another document. With `return_entropy`, two such arrays.

    Raises:
        ValueError: There are segments, and the model cannot keep documents apart. It says why.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> mlx_ops.lm.logprobs(model, mx.array([[5, 6, 7, 8]])).shape
        (1, 3)
    """
    check_model(op := "lm.logprobs", model)
    if (tokens := integers(op, "tokens", tokens)).shape == (0,):
        tokens = tokens.reshape(0, 0)  # It is an empty list of rows.
    tokens = arguments.batch_of_tokens(op, tokens)
    temperature = arguments.temperature(op, temperature)
    mask = arguments.counted_targets(op, mask, tokens)
    if (nothing := mx.zeros(tokens[:, 1:].shape)).size == 0:
        return (nothing, nothing) if return_entropy else nothing
    found = counted(op, model, tokens, mask, segments, inputs)
    results = found.predictions.logprobs(found.targets, temperature, return_entropy)
    return (
        (found.spread(results[0]), found.spread(results[1]))
        if return_entropy
        else found.spread(results[0])
    )
