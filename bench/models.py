"""A model of Gemma-2-2B's shape with random weights, patched and stock. Needs mlx-lm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from mlx_lm.models import gemma2
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers

from bench.case import Case, leaves, length_cut
from mlx_ops import lm


def _pair(cut: int, lora: bool) -> list[nn.Module]:
    """The patched model and the stock one, on the same weights. `cut` shrinks them to fit."""
    layers = max(26 // cut, 2)
    args = gemma2.ModelArgs(
        "gemma2",
        2304 // cut,
        layers,
        9216 // cut,
        8,
        256 // cut,
        1e-6,
        256000 // cut,
        4,
        query_pre_attn_scalar=256 // cut,
    )
    models = [gemma2.Model(args), gemma2.Model(args)]
    for model in models:
        model.set_dtype(mx.bfloat16)
        model.freeze()
        if lora:
            linear_to_lora_layers(
                model, min(16, layers), {"rank": 8, "scale": 20.0, "dropout": 0.0}
            )
    models[1].update(models[0].parameters())
    lm.patch(models[0])
    return models


def _prefill(model: nn.Module, tokens: mx.array) -> Any:
    return model.model(tokens)


def _decode(model: nn.Module, tokens: mx.array) -> Any:
    """One token after another, each sent off while the one before runs, as mlx-lm does."""
    cache, logits = make_prompt_cache(model), None
    for position in range(tokens.shape[1]):
        before, logits = logits, model(tokens[:, position : position + 1], cache)
        mx.async_eval(logits)
        mx.eval(before)
    return logits


def _trainer(loss: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled LoRA step. Its learning rate is 0, so that every round sees the same weights."""
    steps: dict[int, Callable[..., Any]] = {}

    def build(model: nn.Module) -> Callable[..., Any]:
        optimizer = optimizers.Adam(0.0)
        optimizer.init(model.trainable_parameters())
        state = [model.state, optimizer.state]

        def step(tokens: mx.array) -> list[mx.array]:
            lengths = mx.array([[0, tokens.shape[1]]] * len(tokens))
            (value, _), gradients = nn.value_and_grad(model, loss)(model, tokens, lengths)
            optimizer.update(model, gradients)
            return [value, mx.concatenate([g.flatten() for g in leaves(gradients)])]

        compiled = mx.compile(step, inputs=state, outputs=state)
        return lambda tokens: mx.depends(compiled(tokens), leaves(state))

    def run(model: nn.Module, tokens: mx.array) -> Any:
        if id(model) not in steps:
            steps.clear()
            steps[id(model)] = build(model)
        return steps[id(model)](tokens)

    return run


def _inputs(cut: int, lora: bool, shape: tuple[int, int]) -> list[Any]:
    return [*_pair(cut, lora), mx.random.randint(0, 256000 // cut, shape)]


def _case(
    name: str, cut: int, shape: tuple[int, int], ours: Callable[..., Any], stock: Callable[..., Any]
) -> Case:
    return Case(
        "models",
        name,
        shape,
        mx.bfloat16,
        partial(_inputs, cut, "LoRA" in name, shape),
        lambda patched, _, tokens: ours(patched, tokens),
        lambda _, model, tokens: stock(model, tokens),
        batch=1,
        memory=True,
        tolerance=0.25,  # two orders of rounding, through 26 bfloat16 layers
    )


def model_cases() -> list[Case]:
    cut = length_cut()
    return [
        _case("Gemma 2 prefill, without the head", cut, (1, 8192 // cut), _prefill, _prefill),
        _case("Gemma 2 decoding", cut, (1, 32), _decode, _decode),
        _case(
            "Gemma 2 LoRA step",
            cut,
            (2, 2048 // cut + 1),
            _trainer(lm.loss),
            _trainer(default_loss),
        ),
    ]
