"""Puts the levers of a memory plan on the layers of a copy of a model."""

from collections.abc import Callable, Hashable
from copy import copy
from functools import partial, reduce
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlx_ops.patching.copies import as_class, copied, intercepted, modules_of
from mlx_ops.patching.levers.recompute import Repeatable, checkpoint, in_tiles
from mlx_ops.patching.notes import Noted, note_on
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.internals.transforms import may_be_transformed
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.trees import arrays_in, flattened


class LayerLevers(NamedTuple):
    """What one layer does to save memory.

    Attributes:
        path: Its name in the model.
        mlps: The names of its children that run again, a tile of tokens at a time.
        recomputes: Whether the whole layer runs again.
        grouped: If it ends a group of layers that run again together, their number.
    """

    path: str
    mlps: tuple[str, ...] = ()
    recomputes: bool = False
    grouped: int = 0


def child_at(module: Any, path: str) -> Any:
    return reduce(
        lambda node, key: node[key if isinstance(node, dict) else int(key)], path.split("."), module
    )


def with_weights(module: nn.Module, weights: Any) -> Any:
    """A copy of a module with this tree of arrays in place of its own."""
    if isinstance(module, mx.array):
        return weights
    new: Any = as_class(module, type(module)) if isinstance(module, nn.Module) else copy(module)
    for key, own in weights.items() if isinstance(weights, dict) else enumerate(weights):
        if isinstance(own, mx.array) or own:
            new[key] = with_weights(module[key], own)
    return new


def _key(module: nn.Module, arguments: Any) -> Hashable:
    """In a dry run, layers of one kind share their graph if they get the same options."""
    if not context_of(None).is_dry:
        return None
    kinds = [(type(each), *sorted(vars(each).get("_no_grad", ()))) for each in modules_of(module)]
    arrays, with_arrays = flattened(arguments)
    options = tree_map(
        lambda x: x if isinstance(x, str | int | float) else type(x), with_arrays([0] * len(arrays))
    )
    return *kinds, *(x.shape for x in arrays_in(module.parameters())), repr(options)


class _Call(NamedTuple):
    """A layer's call as a function of arrays: its arguments, and then its trained weights."""

    function: Repeatable
    inputs: Arrays
    weights: int
    key: Hashable
    with_outputs: list[Callable[[Arrays], Any]]  # known once the function has run

    @classmethod
    def of(cls, module: nn.Module, args: Any, options: Any) -> "_Call":
        weights, with_outputs = module.trainable_parameters(), list[Any]()
        inputs, with_inputs = flattened((args, options, weights))

        def run(arrays: Arrays) -> Arrays:
            args, options, weights = with_inputs([*map(copy, arrays)])
            outputs, rebuild = flattened(with_weights(module, weights)(*args, **options))
            with_outputs[:] = [rebuild]
            return outputs

        key = _key(module, (args, options))
        return cls(
            Repeatable(run), [*map(copy, inputs)], len(arrays_in(weights)), key, with_outputs
        )


def _tiled(size: int, cls: type, original: Any, x: mx.array) -> mx.array:
    module = as_class(original.__self__, cls)  # A layer that runs again gives it other weights.
    call = _Call.of(module, (x.reshape(1, -1, x.shape[-1]),), {})
    return in_tiles(call.function, call.inputs, size, call.key).reshape(*x.shape[:-1], -1)


class _Earlier(NamedTuple):
    """The note on a layer's result: the calls that have led to it, each feeding the next."""

    calls: tuple[_Call, ...]


def _as_group(calls: tuple[_Call, ...]) -> mx.array:
    """The last call's result, for which only the first call's hidden states are kept."""

    def in_turn(arrays: Arrays) -> Arrays:
        rest = iter(arrays)
        x = [next(rest)]
        others = [
            [next(rest) for _ in call.inputs[1 : len(call.inputs) - call.weights]] for call in calls
        ]
        for call, own in zip(calls, others, strict=True):
            weights = [next(rest) for _ in range(call.weights)]
            x = checkpoint(call.function, x + own + weights, call.weights, call.key)
        return x

    others = [x for call in calls for x in call.inputs[1 : len(call.inputs) - call.weights]]
    weights = [x for call in calls for x in call.inputs[len(call.inputs) - call.weights :]]
    key = tuple(call.key for call in calls)
    return checkpoint(in_turn, [calls[0].inputs[0], *others, *weights], len(weights), key)[0]


def _recomputed(levers: LayerLevers, module: nn.Module, _: Any, *args: Any, **options: Any) -> Any:
    call = _Call.of(module, args, options)
    earlier = note_on((*args, *options.values())[0], _Earlier)
    outputs = checkpoint(call.function, call.inputs, call.weights, call.key)
    if not call.with_outputs:  # A dry run has taken the graph of another layer.
        call.function(call.inputs)
    if not isinstance(result := call.with_outputs[0](outputs), mx.array):
        return result
    calls = (*(earlier.calls if earlier else ()), call)
    return _as_group(calls[-levers.grouped :]) if levers.grouped else Noted(result, _Earlier(calls))


def with_levers(model: nn.Module, layers: tuple[LayerLevers, ...], tile: int) -> Any:
    """A copy of the model for one forward pass. `tile` is the most tokens in a tile."""
    replacements, is_transformed = {}, may_be_transformed()
    for levers in layers:
        new = as_class(layer := child_at(model, levers.path), type(layer))
        for name in levers.mlps:
            new[name] = intercepted(
                layer[name], "__call__", partial(_tiled, tile, type(layer[name]))
            )
        if levers.recomputes and is_transformed:
            new = intercepted(new, "__call__", partial(_recomputed, levers, new))
        replacements[id(layer)] = new
    return copied(model, lambda node: replacements.get(id(node)))
