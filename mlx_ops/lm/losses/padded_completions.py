"""The predictions of completions from padded arrays, whose values `mx.compile` does not show."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.lm.losses.arguments import IGNORED, NO_CLASS
from mlx_ops.lm.losses.predictions import Predictions, predict
from mlx_ops.lm.packing.check import shared_row


def _with_padding(tokens: mx.array, *, first: bool) -> mx.array:
    """Each row's tokens in their order, with all its padding before them or after."""
    is_late = (tokens != IGNORED if first else tokens == IGNORED).astype(mx.int32)
    length = tokens.shape[-1]
    return mx.take_along_axis(tokens, mx.argsort(is_late * length + mx.arange(length)), -1)


def predictions_and_targets(
    model: nn.Module, prompts: mx.array, completions: mx.array
) -> tuple[Predictions, mx.array]:
    """Both are `(P * G, N)`, for prompts `(P, L)` and completions `(P, G, N)`."""
    (count, group, columns), length = completions.shape, prompts.shape[1]
    prompts = _with_padding(prompts.astype(mx.int64), first=True)
    targets = _with_padding(completions.astype(mx.int64), first=False).flatten(0, 1)
    padding, given = mx.sum(prompts == IGNORED, 1), targets[:, :-1]
    lengths = mx.repeat(length - padding, group)[:, None]

    def with_targets(found: Predictions) -> tuple[Predictions, mx.array]:
        """Nothing predicts what follows an empty prompt, or an id outside the vocabulary."""
        in_prompt, in_own = (found.is_no_id(x) & (x != IGNORED) for x in (prompts, targets))
        is_void = (lengths == 0) | mx.repeat(in_prompt.any(1), group)[:, None]
        is_void = is_void | (mx.cumsum(in_own, 1) > 0)
        return found, mx.where(is_void & (targets != IGNORED), NO_CLASS, targets)

    blanks = [np.zeros(length, np.int64)] * count
    if row := shared_row(model, blanks, [[np.zeros(columns - 1, np.int64)] * group] * count):
        tokens = mx.concatenate([prompts, given.reshape(count, group * (columns - 1))], 1)
        row.fill(mx.where(tokens == IGNORED, 0, tokens).flatten(), padding)
        return with_targets(predict(model, row.tokens, row).at(mx.array(np.stack(row.places))))
    tokens = _with_padding(mx.concatenate([mx.repeat(prompts, group, 0), given], 1), first=False)
    starts = mx.arange(len(tokens))[:, None] * tokens.shape[1] + mx.maximum(lengths - 1, 0)
    found = predict(model, mx.where(tokens == IGNORED, 0, tokens))
    return with_targets(found.at(starts + mx.arange(columns)))
