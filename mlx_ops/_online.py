"""The online softmax as a public step: `SoftmaxState`, `softmax_step` and `merge_states`."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops import _checks as check
from mlx_ops._autodiff import Function, Pullback, differentiable
from mlx_ops._scores import finite, largest, sum_to, widen
from mlx_ops._scores import scores as scored
from mlx_ops._softmax import Mask
from mlx_ops.kernels.backends import Site, StreamOrDevice, site_of
from mlx_ops.kernels.elements import Formula, evaluate
from mlx_ops.kernels.launch import Arrays, Shape
from mlx_ops.kernels.row_programs import Output, RowOp, Scoring, Span
from mlx_ops.kernels.rows import RowKernel


class SoftmaxState(NamedTuple):
    """What a softmax has seen of each row so far, in float32.

    A row with `sum == 0` has seen nothing visible.

    Attributes:
        max: The largest score.
        sum: The sum of `exp(score - max)`.
    """

    max: mx.array
    sum: mx.array

    @property
    def logsumexp(self) -> mx.array:
        """`max + log(sum)`; -inf, with zero gradient, for a row that has seen nothing."""
        empty = self.sum == 0
        return mx.where(empty, -math.inf, self.max + mx.log(mx.where(empty, 1, self.sum)))


def _checked_state(op: str, name: str, state: Any, shape: Shape | None) -> Arrays:
    is_pair = isinstance(state, tuple | list) and len(state) == 2
    if not is_pair or not all(isinstance(field, mx.array) for field in state):
        raise TypeError(f"[{op}] {name} must be a SoftmaxState, got {type(state).__name__}.")
    shape = state[0].shape if shape is None else shape
    for field, array in zip(SoftmaxState._fields, state, strict=True):
        if array.shape != shape:
            raise ValueError(f"[{op}] {name}.{field} must have shape {shape}, got {array.shape}.")
    return [array.astype(mx.float32) for array in state]


def _seen(top: mx.array, total: mx.array) -> mx.array:
    """A state's max, or -inf if it is empty."""
    return mx.where(total == 0, -math.inf, widen(top))


def _step_reference(arrays: Arrays, scoring: Scoring, dtype: mx.Dtype) -> Arrays:
    x, old_max, old_sum, *mask = arrays
    z = scored(x, mask[0] if mask else None, scoring)
    old = _seen(old_max, old_sum)
    # A tile that shows nothing, or NaN, sends no gradient through its maximum.
    tile = mx.squeeze(largest(z, (-1,)), -1)
    tile = mx.where(tile > -math.inf, tile, -math.inf)
    top = finite(mx.where(old > tile, old, tile))
    p, correction = mx.exp(z - mx.expand_dims(top, -1)), mx.exp(old - top)
    total = widen(old_sum) * correction + mx.sum(p, -1)
    state = (correction, _seen(top, total), total)
    return [p.astype(dtype), *(array.astype(mx.float32) for array in state)]


@lru_cache(256)
def _step(
    site: Site, scoring: Scoring, x_dtype: mx.Dtype, mask_dtype: mx.Dtype | None, dtype: mx.Dtype
) -> Function:
    inputs = ("x", "old_max", "old_sum") + ("mask",) * (mask_dtype is not None)
    outputs = [
        Output("out", dtype),
        *(Output(n, mx.float32) for n in ("correction", "new_max", "new_sum")),
    ]
    fold = RowKernel(
        site, RowOp("softmax_step", needs=("state",)), inputs, outputs, scoring, Span()
    )

    def forward(arrays: Arrays) -> Arrays:
        results = fold(arrays)
        return [*results, results[2]]

    def backward(result: mx.Dtype, to_mask: bool) -> RowKernel:
        op = RowOp("softmax_step_backward", extras=2, weighted=1, to_mask=to_mask, needs=("state",))
        names = (*inputs, "other", "by_correction", "by_max", "by_sum", "new_max")
        results = [
            Output("out", result),
            Output("to_max", mx.float32),
            Output("to_sum", mx.float32),
        ]
        return RowKernel(site, op, names, results, scoring, Span())

    to_x, to_z = backward(x_dtype, False), backward(mx.float32, True)
    pullbacks = [Pullback((0, 1, 2), lambda arrays, g, saved: to_x(arrays + g + saved))]
    if mask_dtype is not None and mask_dtype != mx.bool_:
        pullbacks.append(Pullback((3,), lambda a, g, saved: [sum_to(to_z(a + g + saved)[0], a[3])]))
    return differentiable(
        site.stream,
        forward,
        lambda arrays: _step_reference(arrays, scoring, dtype),
        pullbacks,
        saved=1,
    )


def softmax_step(
    scores: mx.array,
    state: SoftmaxState | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    mask: Mask = None,
    dtype: mx.Dtype | None = None,
    stream: StreamOrDevice = None,
) -> tuple[mx.array, mx.array, SoftmaxState]:
    """Fold one tile of columns into a running softmax, as flash attention does.

    After `total = total * correction[..., None] + p @ values` for every tile,
    `total / state.sum[..., None]` is `softmax(all scores) @ all values`.

    Args:
        scores: The tile. Its last axis holds the columns, and may be empty.
        state: The state after the tiles before, of shape `scores.shape[:-1]`.
        scale: As in `softmax`.
        softcap: As in `softmax`.
        mask: As in `softmax`, for this tile: `"causal"` aligns with the tile's last column.
        dtype: The type of `p`; by default that of `scores`.
        stream: The stream or device to run on.

    Returns:
        `p = exp(score - new max)`, which is not normalised; `correction = exp(old max - new max)`,
        which is 0 where the old state was empty; and the new state.
    """
    op, site = "softmax_step", site_of(stream)
    x = check.real(op, "scores", check.array(op, "scores", scores))
    if x.ndim == 0:
        raise ValueError(f"[{op}] scores must have a last axis of columns, got shape ().")
    dtype = check.result_dtype(op, dtype, x.dtype)
    with mx.stream(site.stream):
        mask, causal = check.mask(op, mask, x.shape)
        scoring = Scoring(check.scale(op, scale), check.softcap(op, softcap), causal)
        if state is None:
            state = SoftmaxState(mx.full(x.shape[:-1], -math.inf), mx.zeros(x.shape[:-1]))
        x = x.astype(check.promoted(x.dtype))
        arrays = [
            x,
            *_checked_state(op, "state", state, x.shape[:-1]),
            *([] if mask is None else [mask]),
        ]
        mask_dtype = None if mask is None else mask.dtype
        floats = [array.dtype for array in arrays if array.dtype != mx.bool_]
        if site.has_kernels(dtype, *floats) and x.size:
            results = _step(site, scoring, x.dtype, mask_dtype, dtype)(arrays)
        else:
            results = _step_reference(arrays, scoring, dtype)
    return results[0], results[1], SoftmaxState(results[2], results[3])


_WEIGHTS = """
const float top_a = sum_a == 0.0f ? -INFINITY : max_a, top_b = sum_b == 0.0f ? -INFINITY : max_b;
const float top = top_a > top_b ? top_a : top_b;
const float of_a = sum_a == 0.0f ? 0.0f : exp(top_a - top);
const float of_b = sum_b == 0.0f ? 0.0f : exp(top_b - top);
const float sum = sum_a * of_a + sum_b * of_b;
"""
_STATES = ("max_a", "sum_a", "max_b", "sum_b")
_MERGE = Formula("merge_states", _STATES, ("top", "sum"), _WEIGHTS)
_MERGE_BACKWARD = Formula(
    "merge_states_backward",
    (*_STATES, "by_max", "by_sum"),
    (
        "by_sum * sum_a * of_a + (top_a > top_b ? to_top : 0.0f)",
        "by_sum * of_a",
        "by_sum * sum_b * of_b + (top_a > top_b ? 0.0f : to_top)",
        "by_sum * of_b",
    ),
    _WEIGHTS + "const float to_top = sum == 0.0f ? 0.0f : by_max - by_sum * sum;",
)


def _merge_reference(arrays: Arrays) -> Arrays:
    max_a, sum_a, max_b, sum_b = arrays
    a, b = _seen(max_a, sum_a), _seen(max_b, sum_b)
    top = mx.where(a > b, a, b)
    total = widen(sum_a) * mx.exp(a - finite(top)) + widen(sum_b) * mx.exp(b - finite(top))
    return [top.astype(mx.float32), total.astype(mx.float32)]


@lru_cache(16)
def _merge(site: Site) -> Function:
    pullback = Pullback(
        (0, 1, 2, 3), lambda arrays, g, _: evaluate(site, _MERGE_BACKWARD, arrays + g)
    )
    return differentiable(
        site.stream, lambda arrays: evaluate(site, _MERGE, arrays), _merge_reference, [pullback]
    )


def merge_states(
    a: SoftmaxState, b: SoftmaxState, *, stream: StreamOrDevice = None
) -> SoftmaxState:
    """The state of a softmax that has seen the columns of both `a` and `b`.

    Args:
        a: One state.
        b: Another of the same shape.
        stream: The stream or device to run on.
    """
    site = site_of(stream)
    with mx.stream(site.stream):
        arrays = _checked_state("merge_states", "a", a, None)
        arrays += _checked_state("merge_states", "b", b, arrays[0].shape)
        return SoftmaxState(*(_merge(site) if site.has_kernels() else _merge_reference)(arrays))
