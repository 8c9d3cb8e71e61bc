"""What a model spends its time on, in the form in which `compare` and the benchmarks time it."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
from mlx_lm.models import cache
from mlx_lm.tuner.trainer import grad_checkpoint

from mlx_ops.patching.subclasses import subclass
from mlx_ops.runtime.trees import arrays_in

LORA = {"rank": 8, "scale": 20.0, "dropout": 0.0}  # mlx-lm's defaults
LORA_LAYERS = 16
PREFILL_STEP = 2048


def lora_step(model: nn.Module, loss: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled step, which gives the loss and all gradients.

    Its learning rate is 0, so that every round sees the same weights.
    """
    optimizer = optimizers.Adam(0.0)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]

    def step(*batch: mx.array) -> list[mx.array]:
        (value, _), gradients = nn.value_and_grad(model, loss)(model, *batch)
        optimizer.update(model, gradients)
        return [value, mx.concatenate([g.flatten() for g in arrays_in(gradients)])]

    compiled = mx.compile(step, inputs=state, outputs=state)
    return lambda *batch: mx.depends(compiled(*batch), arrays_in(state))


def with_mlx_lms_checkpoints(model: nn.Module) -> None:
    """Do as its `--grad-checkpoint` does, but to this model alone. mlx-lm changes a class."""
    cls = subclass(kind := type(model.layers[0]))
    for layer in (each for each in model.layers if type(each) is kind):
        object.__setattr__(layer, "__class__", cls)
    grad_checkpoint(model.layers[0])


def train(step: Callable[..., Any], tokens: mx.array) -> Any:
    return step(tokens, mx.array([[0, tokens.shape[1]]] * len(tokens)))


def train_on_documents(step: Callable[..., Any], tokens: mx.array, packs: bool) -> Any:
    """A step on each row cut into four documents, which are packed or else padded to rows."""
    length = tokens.shape[1]
    edges = sorted({0, length // 2, 3 * length // 4, 7 * length // 8, length})
    sizes = np.diff(edges)
    if packs:
        segments = mx.array(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))
        return step(tokens, mx.array([[0, length]] * len(tokens)), segments)
    places = np.minimum(np.add.outer(edges[:-1], np.arange(sizes.max())), length - 1)
    lengths = mx.array([[0, int(size) - 1] for size in sizes] * len(tokens))
    return step(tokens[:, mx.array(places)].flatten(0, 1), lengths)


def prefill(model: nn.Module, tokens: mx.array) -> Any:
    """The logits after a prompt. As in mlx-lm, all tokens but the last only fill the cache."""
    caches = cache.make_prompt_cache(model)
    for start in range(0, tokens.shape[1] - 1, PREFILL_STEP):
        model(tokens[:, :-1][:, start : start + PREFILL_STEP], cache=caches)
        mx.eval([each.state for each in caches])
    return model(tokens[:, -1:], cache=caches)


def decode(model: nn.Module, tokens: mx.array) -> Any:
    """One token after another, each sent off while the one before runs, as mlx-lm does."""
    caches, logits = cache.make_prompt_cache(model), None
    for position in range(tokens.shape[1]):
        before, logits = logits, model(tokens[:, position : position + 1], cache=caches)
        mx.async_eval(logits)
        mx.eval(before)
    return logits
