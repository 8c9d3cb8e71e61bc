"""Brings rows along any axes into a form that the kernels take. Axes count from the end."""

import math
from collections.abc import Callable

import mlx.core as mx

from mlx_ops.ops.scores import Axes
from mlx_ops.runtime.launch import Arrays, Function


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


def as_strided_rows(
    function: Function,
    supports: Callable[[int, int, int], bool],
    otherwise: Function,
    axes: Axes,
    reduces: bool,
) -> Function:
    """`function` of rows along the last axis but one, for adjacent `axes` before the last.

    Shapes that `supports(outer, length, inner)` refuses go to `otherwise`.
    """

    def run(arrays: Arrays) -> Arrays:
        (x,) = arrays
        before, behind = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
        length, inner = math.prod(x.shape[axes[0] : axes[-1] + 1]), math.prod(behind)
        if not supports(math.prod(before), length, inner):
            return otherwise(arrays)
        result = function([x.reshape(*before, length, inner)])[0]
        return [result.reshape(before + behind if reduces else x.shape)]

    return run
