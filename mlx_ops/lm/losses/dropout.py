"""Makes dropout repeat its mask when gradient checkpointing runs a layer again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.patching.copies import copied, intercepted
from mlx_ops.runtime.internals.random_state import take_key
from mlx_ops.runtime.internals.transforms import may_be_transformed


class _Repeating:
    """One dropout layer. After the forward pass, it takes that pass's keys again, in reverse."""

    def __init__(self, layer: nn.Dropout, finished: list[bool]) -> None:
        self._layer, self._finished = layer, finished
        self._keys: list[mx.array] = []

    def __call__(self, _: Any, x: mx.array) -> mx.array:
        key = self._keys.pop() if self._finished and self._keys else take_key()
        if not self._finished:
            self._keys.append(key)
        keep = self._layer._p_1
        return (mx.random.bernoulli(keep, x.shape, key=key) * x) * (1 / keep)


@contextmanager
def repeatable(model: Any) -> Iterator[Any]:
    """A copy of the model for the one forward pass inside."""
    finished: list[bool] = []

    def replacement(node: Any) -> Any:
        if type(node) is nn.Dropout and node.training and node._p_1 != 1:
            return intercepted(node, "__call__", _Repeating(node, finished))
        return None

    yield copied(model, replacement) if may_be_transformed() else model
    finished.append(True)
