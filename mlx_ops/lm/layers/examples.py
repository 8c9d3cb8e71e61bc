"""How `patch` runs a language model on a few tokens."""

import importlib
import inspect
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.patching import forward
from mlx_ops.patching.copies import stock_of

LIBRARIES = ("mlx_lm", "mlx_vlm")


def some_tokens(count: int, first: int = 0) -> mx.array:
    """One row of ids that any vocabulary has."""
    return mx.array([[(first + i * i + 3 * i) % 13 for i in range(count)]])


@cache
def parameters_of(cls: type) -> list[inspect.Parameter]:
    """The parameters that follow the tokens in a call of a model, and that may be given by name."""
    found = [*inspect.signature(cls.__call__).parameters.values()][2:]
    return [each for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]


def logits_for(model: Any, tokens: mx.array, **inputs: Any) -> Any:
    """The logits of a model of either library.

    A model of mlx-vlm may insist on its `pixel_values` and its mask, which are None for text. It
    returns an object that holds the logits.
    """
    if isinstance(model, nn.Module) and "language_model" in model:
        required = (p.name for p in parameters_of(stock_of(model)) if p.default is p.empty)
        inputs = dict.fromkeys(required) | inputs
    output = model(tokens, **inputs)
    return getattr(output, "logits", output)


def has_a_tower(model: nn.Module) -> bool:
    """Whether the model has layers beside its language model, as for images."""
    return "language_model" in model and sum(map(bool, model.children().values())) > 1


def takes_caches(model: nn.Module) -> bool:
    found = inspect.signature(stock_of(model).__call__).parameters.values()
    return any(each.name == "cache" or each.kind is each.VAR_KEYWORD for each in found)


def _library_of(model: nn.Module) -> str:
    return "mlx_vlm" if stock_of(model).__module__.startswith("mlx_vlm.") else "mlx_lm"


def _generating_module(model: nn.Module) -> Any:
    """mlx-vlm generates with the language model alone."""
    return model.get("language_model", model) if _library_of(model) == "mlx_vlm" else model


def new_caches(model: nn.Module) -> list[Any]:
    """Empty caches for each layer, from the model's own library."""
    library = importlib.import_module(f"{_library_of(model)}.models.cache")
    caches: list[Any] = library.make_prompt_cache(_generating_module(model))
    return caches


def two_tokens(model: nn.Module) -> Any:
    return logits_for(model, some_tokens(2))


def as_in_training(model: nn.Module) -> Any:
    with forward.entered(training=True):
        return logits_for(model, some_tokens(20))


def as_in_generation(model: nn.Module) -> mx.array:
    """A prompt in two halves, and then a decode step."""
    caches, (*prompt, last) = new_caches(model), mx.split(some_tokens(20), [10, 19], 1)
    model = _generating_module(model)
    outputs = [logits_for(model, half, cache=caches) for half in prompt]
    with forward.entered(any_size=False, training=False, decoding=True):
        outputs.append(logits_for(model, last, cache=caches))
    return mx.concatenate(outputs, 1)
