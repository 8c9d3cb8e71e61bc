"""The levers that `fit` has set on a model, as the losses use them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.patching.copies import copied
from mlx_ops.patching.levers.layers import LayerLevers, with_levers, with_weights
from mlx_ops.patching.levers.recompute import accumulated
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.trees import flattened

ATTRIBUTE = "_mlx_ops_levers"
_EARLIER_LIMIT = "_mlx_ops_earlier_memory_limit"


class Levers(NamedTuple):
    """How the steps of one model save memory.

    Attributes:
        layers: The levers of its layers.
        tile: The most tokens in a tile of an MLP.
        rows: How many of the longest rows `loss` runs at a time.
        tokens: The most tokens in a forward pass for which those levers are enough.
        leanest: The layers' levers and the tile for a pass with more tokens, which is not split.
        must_fuse: Whether attention may never hold its scores for speed.
    """

    layers: tuple[LayerLevers, ...]
    tile: int
    rows: int
    tokens: int
    leanest: tuple[tuple[LayerLevers, ...], int]
    must_fuse: bool = True

    def rows_at_a_time(self, length: int) -> int:
        return max(self.tokens // length, 1)


def levers_of(model: Any) -> Levers | None:
    return getattr(model, "__dict__", {}).get(ATTRIBUTE)


def install(model: nn.Module, levers: Levers, memory_limit: int) -> None:
    """Above a `memory_limit`, MLX waits for the work in flight before it allocates more."""
    remove(model)
    vars(model)[ATTRIBUTE] = levers
    if memory_limit:
        vars(model)[_EARLIER_LIMIT] = mx.set_memory_limit(memory_limit)


def remove(model: nn.Module) -> None:
    vars(model).pop(ATTRIBUTE, None)
    if limit := vars(model).pop(_EARLIER_LIMIT, 0):
        mx.set_memory_limit(limit)


def for_a_pass(model: Any, tokens: int) -> Any:
    """The model, or a copy with the levers for a forward pass of so many tokens."""
    if (levers := levers_of(model)) is None:
        # `fit` may have been given only the language model of a vision-language one.
        if not isinstance(model, nn.Module) or not any(map(levers_of, model.values())):
            return model
        return copied(model, lambda node: for_a_pass(node, tokens) if levers_of(node) else None)
    layers, tile = levers[:2] if tokens <= levers.tokens else levers.leanest
    return with_levers(model, layers, tile) if layers else model


def in_parts(
    model: nn.Module,
    slices: list[slice],
    part: Callable[[nn.Module, slice, Arrays], mx.array],
    trains: bool,
) -> mx.array:
    """The sum of `part(model, some rows, what to wait for)` over a batch, part after part."""
    if not trains:
        total = mx.array(0.0)
        for some in slices:
            total = total + part(model, some, [total])
        return total
    weights, with_arrays = flattened(model.trainable_parameters())
    return accumulated(
        lambda some, own, earlier: part(with_weights(model, with_arrays(own)), some, earlier),
        slices,
        weights,
    )
