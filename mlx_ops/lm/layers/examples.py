"""How `patch` runs a language model on a few tokens."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache

from mlx_ops.patching import forward


def some_tokens(count: int, first: int = 0) -> mx.array:
    """One row of ids that any vocabulary has."""
    return mx.array([[(first + i * i + 3 * i) % 13 for i in range(count)]])


def logits_of(output: Any) -> Any:
    """mlx-lm's models return their logits, and mlx-vlm's an object that holds them."""
    return getattr(output, "logits", output)


def two_tokens(model: nn.Module) -> Any:
    return model(some_tokens(2))


def as_in_training(model: nn.Module) -> mx.array:
    with forward.entered(training=True):
        logits: mx.array = logits_of(model(some_tokens(20)))
    return logits


def as_in_generation(model: nn.Module) -> mx.array:
    """A prompt in two halves, and then a decode step."""
    caches, (*prompt, last) = cache.make_prompt_cache(model), mx.split(some_tokens(20), [10, 19], 1)
    outputs = [model(half, cache=caches) for half in prompt]
    with forward.entered(any_size=False, training=False, decoding=True):
        outputs.append(model(last, cache=caches))
    return mx.concatenate([*map(logits_of, outputs)], 1)
