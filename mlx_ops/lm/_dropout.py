"""Makes dropout repeat its mask when gradient checkpointing runs a layer again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm._probe import copied, intercepted
from mlx_ops.runtime.internals import may_be_transformed, next_random_key


class _Repeating:
    """One dropout layer. After the forward pass, it takes that pass's keys again, in reverse."""

    def __init__(self, layer: nn.Dropout, finished: list[bool]) -> None:
        self._layer, self._finished = layer, finished
        self._keys: list[mx.array] = []

    def __call__(self, x: mx.array) -> Any:
        if not self._finished:
            self._keys.append(next_random_key())
        elif self._keys:
            keep = self._layer._p_1
            return (mx.random.bernoulli(keep, x.shape, key=self._keys.pop()) * x) * (1 / keep)
        return self._layer(x)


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
