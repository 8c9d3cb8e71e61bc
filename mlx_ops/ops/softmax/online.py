"""The online softmax as a public step: `SoftmaxState`, `softmax_step` and `merge_states`.

The step's kernels are in `kernels/softmax/softmax_step.h`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.checks import Mask
from mlx_ops.ops.elementwise.kernel import Formula, MapKernel
from mlx_ops.ops.rows.kernel import Output, RowKernel
from mlx_ops.ops.rows.program import RowOp
from mlx_ops.ops.scores import Scoring, finite, largest, sum_to, widen
from mlx_ops.ops.scores import scores as scored
from mlx_ops.runtime.autodiff import Pullback
from mlx_ops.runtime.backends import Context, StreamOrDevice
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, Function, Shape
from mlx_ops.runtime.plan import Op, Plan, run

_STEP = RowOp("softmax_step", "softmax/softmax_step.h", "SoftmaxStep<Config>")
_STEP_BACKWARD = RowOp("softmax_step_backward", _STEP.file, "SoftmaxStepBackward<Config>", floats=4)


class SoftmaxState(NamedTuple):
    """What a softmax has seen of each row so far, in float32.

    A row with `sum == 0` has seen nothing visible. A Python number stands for every row.

    Attributes:
        max: The largest score.
        sum: The sum of `exp(score - max)`.

    Example:
        >>> mlx_ops.SoftmaxState(max=mx.array(3.0), sum=mx.array(1.0)).logsumexp
        array(3, dtype=float32)
    """

    max: mx.array
    sum: mx.array

    @property
    def logsumexp(self) -> mx.array:
        """`max + log(sum)`; -inf, with zero gradient, for a row that has seen nothing."""
        op = "SoftmaxState.logsumexp"
        row_max, total = check.real(op, "max", self.max), check.real(op, "sum", self.sum)
        return mx.where(total == 0, -math.inf, row_max + mx.log(mx.where(total == 0, 1, total)))


def _fields(op: str, name: str, state: Any) -> dict[str, Any]:
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(f"[{op}] {name} must be a SoftmaxState, got {type(state).__name__}.")
    return {f"{name}.max": state[0], f"{name}.sum": state[1]}


def _checked(
    op: str, fields: dict[str, Any], shape: Shape, stream: StreamOrDevice = None
) -> Arrays:
    """The fields of states, as float32 arrays of this shape."""
    arrays = []
    for name, field in fields.items():
        array = check.real(op, name, field)
        if isinstance(field, int | float):
            array = mx.broadcast_to(array, shape, stream=stream)
        elif array.shape != shape:
            raise ValueError(f"[{op}] {name} must have shape {shape}, got {array.shape}.")
        if array.dtype != mx.float32:
            array = array.astype(mx.float32, stream=stream)
        arrays.append(array)
    return arrays


def _seen(row_max: mx.array, total: mx.array) -> mx.array:
    """A state's max, or -inf if it is empty."""
    return mx.where(total == 0, -math.inf, widen(row_max))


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

    Example:
        >>> _, _, state = mlx_ops.softmax_step(mx.zeros((1, 3)))
        >>> p, correction, state = mlx_ops.softmax_step(mx.zeros((1, 2)), state)
        >>> state.sum
        array([5], dtype=float32)
    """
    op = "softmax_step"
    x = scores if type(scores) is mx.array else check.array(op, "scores", scores)
    if type(scale) is not float or softcap is not None:
        scale, softcap, _ = check.scoring(op, scale, softcap)
    if dtype is not None:
        check.result_dtype(op, dtype, x.dtype)
    if type(state) is SoftmaxState and type(state.max) is type(state.sum) is mx.array:
        arrays = [x, *state]
    else:
        fields = _fields(op, "state", (-math.inf, 0.0) if state is None else state)
        arrays = [x, *_checked(op, fields, x.shape[:-1], stream)]
    mask, causal = check.mask(op, mask, x.shape, stream)
    arrays += [] if mask is None else [mask]
    p, correction, *new = run(_step_plan, stream, arrays, scale, softcap, causal, dtype)
    return p, correction, SoftmaxState(*new)


def _step_reference(arrays: Arrays, scoring: Scoring, dtype: mx.Dtype) -> Arrays:
    x, old_max, old_sum, *mask = arrays
    z = scored(x, mask[0] if mask else None, scoring)
    old = _seen(old_max, old_sum)
    # The maximum of a tile that is all hidden, or holds NaN, gets no gradient.
    tile = mx.squeeze(largest(z, (-1,)), -1)
    tile = mx.where(tile > -math.inf, tile, -math.inf)
    new_max = finite(mx.where(old > tile, old, tile))
    p, correction = mx.exp(z - mx.expand_dims(new_max, -1)), mx.exp(old - new_max)
    total = widen(old_sum) * correction + mx.sum(p, -1)
    state = (correction, _seen(new_max, total), total)
    return [p.astype(dtype), *(array.astype(mx.float32) for array in state)]


def _step_plan(
    context: Context,
    arrays: Arrays,
    scale: float,
    cap: float | None,
    causal: bool,
    wanted: mx.Dtype | None,
) -> Function:
    op, (x, old_max, old_sum, *mask) = "softmax_step", arrays
    check.real_type(op, "scores", x.dtype)
    if x.ndim == 0:
        raise ValueError(f"[{op}] scores must have a last axis of columns, got shape ().")
    _checked(op, _fields(op, "state", (old_max, old_sum)), x.shape[:-1])
    scoring, dtype = check.scoring(op, scale, cap, causal), check.result_dtype(op, wanted, x.dtype)
    dtypes = check.promoted(x.dtype), mx.float32, mx.float32, *(each.dtype for each in mask)
    step: Function = partial(_step_reference, scoring=scoring, dtype=dtype)
    if x.size and context.has_kernels(dtype, *(each for each in dtypes if each != mx.bool_)):
        step = Plan(cached(_step_op, context, dtypes, scoring, dtype))
    if dtypes == tuple(array.dtype for array in arrays):
        return step
    return lambda given: step([*map(mx.array.astype, given, dtypes)])


def _step_op(
    context: Context, dtypes: tuple[mx.Dtype, ...], scoring: Scoring, dtype: mx.Dtype
) -> Op:
    inputs = dict(zip(("x", "old_max", "old_sum", "mask"), dtypes, strict=False))
    reference = partial(_step_reference, scoring=scoring, dtype=dtype)

    def for_each_row(*names: str) -> list[Output]:
        return [Output(name, mx.float32) for name in names]

    outputs = [Output("out", dtype), *for_each_row("correction", "new_max", "new_sum")]
    kernel = RowKernel(context, _STEP, inputs, outputs, scoring)
    # There is a cotangent for each output. The row engine knows that of `out` as `y`.
    cotangents = {f"{name}_cotangent": mx.float32 for name in ("correction", "max", "sum")}
    backward_inputs = inputs | {"y": dtype} | cotangents

    def forward(arrays: Arrays) -> Arrays:
        return [*kernel(dict(zip(inputs, arrays, strict=True))).values()]

    def gradients(result: mx.Dtype, of_mask: bool) -> Callable[..., Arrays]:
        outputs = [Output("out", result), *for_each_row("old_max_gradient", "old_sum_gradient")]
        op = _STEP_BACKWARD._replace(of_mask=of_mask)
        backward = RowKernel(context, op, backward_inputs, outputs, scoring)
        return lambda a, g, _: [*backward(dict(zip(backward_inputs, a + g, strict=True))).values()]

    pullbacks = [Pullback((0, 1, 2), gradients(inputs["x"], False))]
    if "mask" in inputs and inputs["mask"] != mx.bool_:
        of_z = gradients(mx.float32, True)
        pullbacks.append(Pullback((3,), lambda a, g, saved: [sum_to(of_z(a, g, saved)[0], a[3])]))
    return Op(context, forward, reference, pullbacks, replays=True)


def merge_states(
    a: SoftmaxState, b: SoftmaxState, *, stream: StreamOrDevice = None
) -> SoftmaxState:
    """The state of a softmax that has seen the columns of both `a` and `b`.

    Args:
        a: One state.
        b: Another of the same shape.
        stream: The stream or device to run on.

    Returns:
        The state with the larger max `m`, and `a.sum * exp(a.max - m) + b.sum * exp(b.max - m)`.

    Example:
        >>> a = mlx_ops.SoftmaxState(mx.array(1.0), mx.array(2.0))
        >>> mlx_ops.merge_states(a, a).sum
        array(4, dtype=float32)
    """
    op = "merge_states"
    fields = _fields(op, "a", a) | _fields(op, "b", b)
    shape = next((field.shape for field in fields.values() if hasattr(field, "shape")), ())
    return SoftmaxState(*run(_merge_plan, stream, _checked(op, fields, shape, stream)))


def _merge_reference(arrays: Arrays) -> Arrays:
    max_a, sum_a, max_b, sum_b = arrays
    a, b = _seen(max_a, sum_a), _seen(max_b, sum_b)
    new_max = mx.where(a > b, a, b)
    shift = finite(new_max)
    total = widen(sum_a) * mx.exp(a - shift) + widen(sum_b) * mx.exp(b - shift)
    return [new_max.astype(mx.float32), total.astype(mx.float32)]


_STATES = ("max_a", "sum_a", "max_b", "sum_b")
_CORRECTIONS = """
const float a = sum_a == 0.0f ? -INFINITY : max_a, b = sum_b == 0.0f ? -INFINITY : max_b;
const float new_max = a > b ? a : b;
const float correction_a = sum_a == 0.0f ? 0.0f : exp(a - new_max);
const float correction_b = sum_b == 0.0f ? 0.0f : exp(b - new_max);
const float sum = sum_a * correction_a + sum_b * correction_b;
"""
_MERGE = Formula("merge_states", _STATES, ("new_max", "sum"), _CORRECTIONS)
_MERGE_BACKWARD = Formula(
    "merge_states_backward",
    (*_STATES, "max_cotangent", "sum_cotangent"),
    (
        "sum_cotangent * sum_a * correction_a + (a > b ? max_gradient : 0.0f)",
        "sum_cotangent * correction_a",
        "sum_cotangent * sum_b * correction_b + (a > b ? 0.0f : max_gradient)",
        "sum_cotangent * correction_b",
    ),
    _CORRECTIONS
    + "const float max_gradient = sum == 0.0f ? 0.0f : max_cotangent - sum_cotangent * sum;",
)


def _merge_op(context: Context) -> Op:
    forward, backward = (MapKernel(context, f, mx.float32) for f in (_MERGE, _MERGE_BACKWARD))
    pullback = Pullback((0, 1, 2, 3), lambda arrays, g, _: backward(arrays + g))
    return Op(context, forward, _merge_reference, [pullback], replays=True)


def _merge_plan(context: Context, arrays: Arrays) -> Function:
    return Plan(cached(_merge_op, context)) if context.has_kernels() else _merge_reference
