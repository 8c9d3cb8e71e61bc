"""Brings rows along any axes into a form that the kernels take. Axes count from the end."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlx_ops.ops.scores import Axes
from mlx_ops.runtime.launch import Arrays, Function, Shape


def moved_to_the_end(function: Function, axes: Axes, rank: int, reduces: bool) -> Function:
    """`function` of rows along the last axes, for rows along `axes`. This copies them.

    With no axes, every element is a row of its own. An op that `reduces` has one result for each.
    """
    order = [d for d in range(-rank, 0) if d not in axes] + list(axes)
    restore = [order.index(d) for d in range(-rank, 0)]

    def run(arrays: Arrays) -> Arrays:
        result = function([a.transpose(order) if axes else a[..., None] for a in arrays])[0]
        if reduces:
            return [result]
        return [result.transpose(restore) if axes else mx.squeeze(result, -1)]

    return run


@dataclass(frozen=True)
class StridedRows:
    """`function` of rows along the last axis but one, for adjacent `axes` before the last.

    Shapes that `supports(outer, length, inner)` refuses go to `otherwise`.
    """

    function: Function
    supports: Callable[[int, int, int], bool]
    otherwise: Function
    axes: Axes
    reduces: bool

    def for_shape(self, shape: Shape) -> Function:
        start, end = self.axes[0], self.axes[-1] + 1
        before, behind = shape[:start], shape[end:]
        length, inner = math.prod(shape[start:end]), math.prod(behind)
        if not self.supports(math.prod(before), length, inner):
            return self.otherwise
        if (view := (*before, length, inner)) == shape:
            return self.function
        result = before + behind if self.reduces else shape
        return lambda arrays: [self.function([arrays[0].reshape(view)])[0].reshape(result)]

    def __call__(self, arrays: Arrays) -> Arrays:
        return self.for_shape(arrays[0].shape)(arrays)
