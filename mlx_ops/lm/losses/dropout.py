"""Makes dropout repeat its mask when gradient checkpointing runs a layer again."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.patching import forward
from mlx_ops.patching.copies import intercepted
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.internals.random_state import take_key
from mlx_ops.runtime.internals.transforms import may_be_transformed


class RepeatedDropout:
    """The dropout layers of one forward pass. After it, each takes its keys again, in reverse."""

    def __init__(self) -> None:
        self._is_needed, self._is_finished = may_be_transformed(), False

    def in_place_of(self, node: Any) -> nn.Module | None:
        """What stands for a node of the model, if that drops anything."""
        if self._is_needed and type(node) is nn.Dropout and node.training and node._p_1 != 1:
            copy: nn.Module = intercepted(node, "__call__", partial(self._drop, node._p_1, []))
            return copy
        return None

    def finish(self) -> None:
        self._is_finished = True

    def _key(self, keys: list[mx.array]) -> mx.array:
        if context_of(None).is_dry:  # A dry run must leave the random state alone.
            return mx.random.key(id(keys))
        key = keys.pop() if self._is_finished and keys else take_key()
        if not self._is_finished:
            keys.append(key)
        return key

    def _drop(self, keep: float, keys: list[mx.array], _: Any, x: mx.array) -> mx.array:
        key = forward.current().next_key(partial(self._key, keys))
        return (mx.random.bernoulli(keep, x.shape, key=key) * x) * (1 / keep)
