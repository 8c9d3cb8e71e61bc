"""Makes any other optimizer of MLX keep the small updates of half-precision weights."""

from functools import cache
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer

from mlx_ops.ops.optimizers.rounding import random_bits, rounded
from mlx_ops.runtime.dtypes import HALVES


def _widened(x: mx.array) -> mx.array:
    return x.astype(mx.float32) if x.dtype in HALVES else x


class _InFloat32(Optimizer):
    """The state and the arithmetic are float32, and the new weights are rounded stochastically."""

    _number = 0  # of the array that is being updated

    def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None:
        super().init_single(_widened(parameter), state)

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        self._number = 0
        return super().apply_gradients(gradients, parameters)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]) -> Any:
        self._number += 1
        new = super().apply_single(_widened(gradient), _widened(parameter), state)
        return rounded(new, parameter.dtype, random_bits(new, self.step, self._number))


@cache
def in_float32(stock: type) -> type:
    """A subclass of one of MLX's optimizers, which takes the same arguments."""
    return type(stock.__name__, (_InFloat32, stock), {})
