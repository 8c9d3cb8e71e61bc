"""The log-probabilities of completions, with each prompt computed once."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.lm.layers.groups import Tokens
from mlx_ops.lm.losses import arguments
from mlx_ops.lm.losses.arguments import IGNORED
from mlx_ops.lm.losses.padded_completions import predictions_and_targets
from mlx_ops.lm.losses.predictions import Predictions, predict, spread
from mlx_ops.lm.packing.check import shared_row
from mlx_ops.ops.tiling import rounded_up

_OP = "lm.completion_logprobs"

Prompts = Sequence[Sequence[int]] | mx.array
Completions = Sequence[Sequence[Sequence[int]]] | mx.array


def _listed(name: str, value: Any, what: str) -> list[Any]:
    if not isinstance(value, list | tuple) and not getattr(value, "shape", ()):
        raise TypeError(f"[{_OP}] {name} must be a list of {what}, got {type(value).__name__}.")
    return value.tolist() if hasattr(value, "tolist") else [*value]


def _filled(name: str, value: Any, what: str) -> list[Any]:
    if not (items := _listed(name, value, what)):
        raise ValueError(f"[{_OP}] {name} must not be empty.")
    return items


def _ids(name: str, items: list[Any]) -> Tokens:
    kinds = {*map(type, items)}
    if not all(issubclass(kind, int | np.integer) for kind in kinds):
        raise TypeError(f"[{_OP}] {name} must hold token ids, which are integers.")
    try:
        return np.array(items, np.int64)
    except OverflowError:
        raise ValueError(f"[{_OP}] {name} holds an id beyond any vocabulary.") from None


def _checked(prompts: Any, completions: Any) -> tuple[list[Tokens], list[list[Tokens]]]:
    prompts = _filled("prompts", prompts, "token lists")
    completions = _listed("completions", completions, "lists of token lists")
    if len(completions) != len(prompts):
        raise ValueError(
            f"[{_OP}] completions must have a list for each of the {len(prompts)} prompts, "
            f"got {len(completions)}."
        )
    for i, prompt in enumerate(prompts):
        prompts[i] = _ids(name := f"prompts[{i}]", _filled(name, prompt, "token ids"))
        completions[i] = group = _filled(f"completions[{i}]", completions[i], "token lists")
        for j, each in enumerate(group):
            group[j] = _ids(name := f"completions[{i}][{j}]", _listed(name, each, "token ids"))
    return prompts, completions


def _check_arrays(prompts: mx.array, completions: mx.array) -> None:
    for name, array, axes in (
        ("prompts", prompts, "P, L"),
        ("completions", completions, "P, G, N"),
    ):
        arguments.integers(_OP, name, array)
        if array.ndim != len(axes.split()) or len(array) != len(prompts) or not array.size:
            raise ValueError(
                f"[{_OP}] {name} must have shape ({axes}) and not be empty, got {array.shape}."
            )


def _without_padding(array: np.ndarray) -> Any:
    return array[array != IGNORED] if array.ndim == 1 else [*map(_without_padding, array)]


def _forward(
    model: nn.Module, prompts: list[Tokens], completions: list[list[Tokens]]
) -> tuple[Predictions, list[np.ndarray]]:
    """The predictions, and the flat indices of each completion's among them."""
    given = [[each[:-1] for each in group] for group in completions]
    if row := shared_row(model, prompts, given):
        return predict(model, row.tokens, row), row.places
    pairs = [(prompt, each) for prompt, group in zip(prompts, given, strict=True) for each in group]
    length = rounded_up(max(len(prompt) + len(each) for prompt, each in pairs))
    tokens, places = np.zeros((len(pairs), length), np.int64), []
    for i, (prompt, each) in enumerate(pairs):
        tokens[i, : len(prompt) + len(each)] = np.r_[prompt, each]
        places.append(i * length + len(prompt) + np.arange(-1, len(each)))
    return predict(model, mx.array(tokens)), places


@overload
def completion_logprobs(
    model: nn.Module,
    prompts: Prompts,
    completions: Completions,
    *,
    temperature: float = 1.0,
    return_entropy: Literal[False] = False,
) -> tuple[mx.array, mx.array]: ...


@overload
def completion_logprobs(
    model: nn.Module,
    prompts: Prompts,
    completions: Completions,
    *,
    temperature: float = 1.0,
    return_entropy: Literal[True],
) -> tuple[mx.array, mx.array, mx.array]: ...


def completion_logprobs(
    model: nn.Module,
    prompts: Prompts,
    completions: Completions,
    *,
    temperature: float = 1.0,
    return_entropy: bool = False,
) -> tuple[mx.array, ...]:
    """`logprobs(model, prompt + completion)` at the tokens of each completion.

    In a patched model that can pack, each prompt goes through the model once, and gradients flow
    through it. Any other model gives the same values by repeating the prompt.

    For a step under `mx.compile`, give both as MLX arrays, `(P, L)` and `(P, G, N)`, in which -100
    is padding. The results then have `N` columns.

    Args:
        model: An mlx-lm model.
        prompts: A list of token lists, none of them empty.
        completions: For each prompt, a list of token lists that continue it. Those may be empty.
        temperature: Divides the model's logits.
        return_entropy: Also return the entropy of each prediction.

    Returns:
        The log-probabilities, a bool mask of the tokens, and any entropies. Each has a row for each
        completion, in order, and a column for each token of the longest. Other entries are 0.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> logprobs, mask = mlx_ops.lm.completion_logprobs(model, [[5, 6]], [[[7, 8], [9]]])
        >>> logprobs.shape, mask.tolist()
        ((2, 2), [[True, True], [True, False]])
    """
    arguments.check_model(_OP, model)
    temperature = arguments.temperature(_OP, temperature)
    columns = 0
    if isinstance(prompts, mx.array) and isinstance(completions, mx.array):
        _check_arrays(prompts, completions)
        if (known := arguments.on_host(prompts, completions)) is None:
            found, labels = predictions_and_targets(model, prompts, completions)
            first, *more = found.logprobs(labels, temperature, return_entropy)
            return first, mx.not_equal(labels, IGNORED), *more
        columns, (prompts, completions) = completions.shape[2], map(_without_padding, known)
    starts, groups = _checked(prompts, completions)
    found, places = _forward(model, starts, groups)
    classes = found.classes
    for i, (prompt, group) in enumerate(zip(starts, groups, strict=True)):
        arguments.check_ids(_OP, f"prompts[{i}]", prompt, model, classes)
        for j, each in enumerate(group):
            arguments.check_ids(_OP, f"completions[{i}][{j}]", each, model, classes)

    answers = [each for group in groups for each in group]
    lengths = np.array([*map(len, answers)])
    mask: Any = np.arange(columns or lengths.max()) < lengths[:, None]
    if not mask.any():
        return mx.zeros(mask.shape), mx.array(mask), *[mx.zeros(mask.shape)] * return_entropy
    padding = 0, rounded_up(count := int(lengths.sum())) - count
    rows = np.pad(np.concatenate([at[:n] for at, n in zip(places, lengths, strict=True)]), padding)
    targets = np.pad(np.concatenate(answers), padding, constant_values=IGNORED)
    results = found.at(mx.array(rows)).logprobs(mx.array(targets), temperature, return_entropy)
    first, *more = (spread(each, np.flatnonzero(mask), mask.shape) for each in results)
    return first, mx.array(mask), *more
