"""Finds out which levers suit each layer of a model, by running copies that have no weights."""

import io
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

import mlx_ops
from mlx_ops.lm.layers.examples import logits_for, some_tokens
from mlx_ops.lm.packing.light import light_copy
from mlx_ops.patching import forward
from mlx_ops.patching.copies import intercepted, without_weights
from mlx_ops.patching.watcher import cannot_change, distance
from mlx_ops.runtime.internals.transforms import without_compile
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.trees import flattened, size_of


class Layer(NamedTuple):
    """One of a model's layers.

    Attributes:
        path: Its name in the model.
        can_repeat: Whether it may run again in the backward pass.
        mlps: The names of its children that may do so, and that take each token by itself.
        size: The bytes of its weights, which stand for its arithmetic.
        mlp_size: The bytes of those children's weights.
        has_gradient: Whether the backward pass reaches it.
    """

    path: str
    can_repeat: bool
    mlps: tuple[str, ...]
    size: int
    mlp_size: int
    has_gradient: bool


class _Call(NamedTuple):
    module: int  # its `id`
    arguments: tuple[Any, ...]
    outputs: Arrays


def _self_contained(model: nn.Module, modules: list[nn.Module]) -> dict[int, tuple[Any, ...]]:
    """The arguments of each of these modules whose results are a function of them, by its `id`.

    In a copy of the model, each call gets new arrays, and others take the place of its results. An
    array that reaches any graph but its own call's has then come by a hidden way.
    """
    wanted, calls, leaves = set(map(id, modules)), list[_Call](), dict[str, mx.array]()

    def replaced(owner: str, tree: Any) -> Any:
        arrays, with_arrays = flattened(tree)
        new = [mx.array(np.zeros(x.shape, np.uint8)).astype(x.dtype) for x in arrays]
        leaves.update({f"{owner}_{len(leaves) + k}": x for k, x in enumerate(new)})
        return with_arrays([x + 0 if x.dtype != mx.bool_ else ~x for x in new])

    def cut(module: int, call: Callable[..., Any], *args: Any, **options: Any) -> Any:
        args, options = replaced(f"call{len(calls)}", (args, options))
        result = call(*args, **options)
        calls.append(_Call(module, (*args, *options.values()), flattened(result)[0]))
        return replaced("model", result)

    def watched(original: nn.Module, copy: nn.Module) -> nn.Module:
        # Dropout's keys are repeated, but no other random numbers are.
        vars(copy)["_training"] = not isinstance(original, nn.Dropout)
        return (
            intercepted(copy, "__call__", partial(cut, id(original)))
            if id(original) in wanted
            else copy
        )

    with forward.apart(training=True), without_compile(), mlx_ops.use_backend("reference"):
        output = logits_for(without_weights(model, watched), replaced("model", some_tokens(3)))
    failed = set()
    for number, call in enumerate([*calls, _Call(0, (), [output])]):
        text = io.StringIO()
        mx.export_to_dot(text, *call.outputs, **leaves)
        owners = set(re.findall(r'"(model|call\d+)_\d+" ->', text.getvalue()))
        others = owners - {f"call{number}" if call.module else "model"}
        failed |= {calls[int(each[4:])].module for each in others - {"model"}}
        changes = not all(map(cannot_change, dict(tree_flatten(call.arguments)).values()))
        if others or changes or "RandomBits" in text.getvalue():
            failed.add(call.module)
    return {call.module: call.arguments for call in calls if call.module not in failed}


def _takes_each_token_alone(module: nn.Module, x: Any) -> bool:
    if not isinstance(x, mx.array) or x.shape[:2] != (1, 3) or x.ndim != 3:
        return False
    device = mx.default_device()
    with forward.apart(), mx.stream(mx.cpu), without_compile(), mlx_ops.use_backend("reference"):
        light = light_copy(module, lambda each: each, device)
        tokens = mx.random.normal((1, 6, x.shape[2]), key=mx.random.key(0))
        if not isinstance(whole := light(tokens), mx.array) or whole.shape[:-1] != (1, 6):
            return False
        return distance(mx.concatenate([*map(light, mx.split(tokens, [1, 4], 1))], 1), whole) < 1e-4


def layers_of(model: nn.Module) -> list[Layer]:
    """The model's `layers`, which is where mlx-lm looks for them too."""
    paths = {id(module): path for path, module in model.named_modules()}
    layers = [
        *{id(each): each for each in getattr(model, "layers", ()) if id(each) in paths}.values()
    ]
    blocks = [
        {
            name: each
            for name, each in layer.items()
            if isinstance(each, nn.Module) and len(each.modules()) > 2
        }
        for layer in layers
    ]
    repeatable = _self_contained(model, layers)
    arguments = _self_contained(model, [each for own in blocks for each in own.values()])
    verdicts: dict[Any, bool] = {}

    def is_mlp(block: nn.Module) -> bool:
        if len(given := arguments.get(id(block), ())) != 1:
            return False
        kind = *map(type, block.modules()), size_of(block.parameters())
        if kind not in verdicts:
            verdicts[kind] = _takes_each_token_alone(block, given[0])
        return verdicts[kind]

    found, trained = [], [size_of(layer.trainable_parameters()) for layer in layers]
    has_gradient = size_of(model.trainable_parameters()) > sum(
        trained
    )  # It may be the embedding's.
    for layer, own, size in zip(layers, blocks, trained, strict=True):
        mlps = tuple(name for name, block in own.items() if is_mlp(block))
        has_gradient = has_gradient or size > 0
        sizes = size_of(layer.parameters()), sum(size_of(own[name].parameters()) for name in mlps)
        found.append(Layer(paths[id(layer)], id(layer) in repeatable, mlps, *sizes, has_gradient))
    return found
