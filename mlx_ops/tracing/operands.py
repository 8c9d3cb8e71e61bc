"""What a function of scalars gets in place of an array that it indexes."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_ops.runtime.launch import Shape
from mlx_ops.tracing.graph import CannotTraceError

Load = Callable[[mx.array], mx.array]


def _within(index: Any, size: int) -> mx.array:
    """An index from 0 to `size - 1`. A negative one counts from the end, as in MLX."""
    if isinstance(index, int):
        index = mx.array(index if -size <= index < size else size)
    if not isinstance(index, mx.array) or not mx.issubdtype(index.dtype, mx.integer):
        kind = index.dtype if isinstance(index, mx.array) else type(index).__name__
        raise CannotTraceError(f"it indexes an operand by a {kind}, and not by integers")
    index = mx.stop_gradient(index).astype(mx.int32)
    return mx.minimum(mx.where(index < 0, index + size, index).astype(mx.uint32), size - 1)


class Operand:
    """An array that can only be indexed, by an integer for each axis.

    An index outside an axis reads that axis's last element. `load` gives the element at an offset.
    """

    def __init__(self, shape: Shape, dtype: mx.Dtype, load: Load, offset: Any = None) -> None:
        self.shape, self.dtype, self._load, self._offset = shape, dtype, load, offset
        self.ndim, self.size = len(shape), math.prod(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, given: Any) -> Any:
        indices, offset = given if isinstance(given, tuple) else (given,), self._offset
        if len(indices) > self.ndim:
            raise CannotTraceError(f"it gives {len(indices)} indices to an operand of {self.shape}")
        for index, size in zip(indices, self.shape, strict=False):
            offset = (
                _within(index, size) if offset is None else offset * size + _within(index, size)
            )
        return operand(self.shape[len(indices) :], self.dtype, self._load, offset)


def operand(shape: Shape, dtype: mx.Dtype, load: Load, offset: Any = None) -> Operand | mx.array:
    """An `Operand` or, if it would have no axis, its one element."""
    if shape:
        return Operand(shape, dtype, load, offset)
    return load(mx.array(0, mx.uint32) if offset is None else offset)
