"""`softmax`, `log_softmax` and `logsumexp`. Their kernels are in `kernels/softmax/`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.checks import Mask
from mlx_ops.ops.rows.kernel import LAST, STRIDED, Output, RowKernel
from mlx_ops.ops.rows.launch_configs import FILES, row_bucket
from mlx_ops.ops.rows.program import RowOp
from mlx_ops.ops.scores import (
    Axes,
    Scoring,
    finite,
    largest,
    max_and_sum,
    scores,
    sum_to,
    visible,
    widen,
)
from mlx_ops.ops.softmax.axes import StridedRows, moved_to_the_end
from mlx_ops.runtime.autodiff import Pullback
from mlx_ops.runtime.backends import Context, StreamOrDevice
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.internals.transforms import may_be_transformed
from mlx_ops.runtime.launch import Arrays, Function, Named
from mlx_ops.runtime.passes import apply
from mlx_ops.runtime.plan import Op, plan_of, run
from mlx_ops.runtime.tuned import Route

Axis = int | Sequence[int] | None

_SINKS = ("sinks", "sinks_gradient")
_FORWARD = {
    "softmax": RowOp("softmax", "softmax/softmax.h", "Softmax<Config>", optional=_SINKS),
    "log_softmax": RowOp("log_softmax", "softmax/log_softmax.h", "LogSoftmax<Config>"),
    "logsumexp": RowOp("logsumexp", "softmax/logsumexp.h", "Logsumexp<Config>"),
}
_BACKWARD = {
    "softmax": RowOp("softmax_backward", "softmax/softmax.h", "SoftmaxBackward<Config>", 3, _SINKS),
    "log_softmax": RowOp(
        "log_softmax_backward", "softmax/log_softmax.h", "LogSoftmaxBackward<Config>", floats=3
    ),
    "logsumexp": RowOp(
        "logsumexp_backward", "softmax/logsumexp.h", "LogsumexpBackward<Config>", floats=0
    ),
}
ROUTES = {op: Route(op, (_FORWARD[op].file, FILES["split"])) for op in ("softmax", "logsumexp")}


def softmax(
    a: mx.array,
    /,
    axis: Axis = None,
    *,
    precise: bool = False,
    scale: float = 1.0,
    softcap: float | None = None,
    mask: Mask = None,
    sinks: mx.array | None = None,
    dtype: mx.Dtype | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`exp(z) / sum(exp(z))`, where `z` is `a` scaled, then capped, then masked.

    Args:
        a: The scores.
        axis: The axis or axes to normalise over; all of them by default.
        precise: Has no effect. The arithmetic is always at least float32.
        scale: Multiplies the scores.
        softcap: Bounds them by `softcap * tanh(z / softcap)`.
        mask: A bool array (True keeps) or a float array (added) that broadcasts to `a`, or
            `"causal"`: on `(..., L, S)`, query `i` sees key `j` when `j <= i + S - L`.
            A row with nothing left gives zeros. The sum with a float mask is rounded to float32.
        sinks: One more logit for each row, in the denominator only, neither scaled nor capped.
            Broadcasts to `a.shape[:-1]`.
        dtype: The type of the result; by default that of `a`.
        stream: The stream or device to run on.

    Returns:
        The probabilities, in the shape of `a`.

    Example:
        >>> mlx_ops.softmax(mx.zeros(3), mask=mx.array([True, False, True]))
        array([0.5, 0, 0.5], dtype=float32)
    """
    # The usual call has nothing to convert, and Python is much of its time.
    plain = softcap is None and mask is None and sinks is None and dtype is None
    if plain and type(a) is mx.array and type(axis) is int and type(scale) is float:
        return run(_plan, stream, [a], "softmax", axis, scale, None, None)[0]
    return normalize("softmax", stream, a, axis, scale, softcap, mask, sinks, dtype)


def log_softmax(
    x: mx.array,
    axis: Axis = -1,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    mask: Mask = None,
    dtype: mx.Dtype | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`z - logsumexp(z)`, without the cancellation of computing it that way.

    Args:
        x: The scores, from which `z` is made as in `softmax`.
        axis: The axis or axes to normalise over; the last by default.
        scale: As in `softmax`.
        softcap: As in `softmax`.
        mask: As in `softmax`.
        dtype: As in `softmax`.
        stream: The stream or device to run on.

    Returns:
        The log-probabilities, in the shape of `x`; -inf where a mask hides.

    Example:
        >>> mlx_ops.log_softmax(mx.array([1e8, 1e8]))
        array([-0.693147, -0.693147], dtype=float32)
    """
    return normalize("log_softmax", stream, x, axis, scale, softcap, mask, None, dtype)


def logsumexp(
    a: mx.array,
    /,
    axis: Axis = None,
    keepdims: bool = False,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    mask: Mask = None,
    dtype: mx.Dtype | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`log(sum(exp(z)))`, where `z` is `a` scaled, then capped, then masked.

    Args:
        a: The scores.
        axis: The axis or axes to reduce; all of them by default.
        keepdims: Keep those axes, with size 1.
        scale: As in `softmax`.
        softcap: As in `softmax`.
        mask: As in `softmax`.
        dtype: As in `softmax`.
        stream: The stream or device to run on.

    Returns:
        One value for each row; -inf for a row that is empty or wholly masked.

    Example:
        >>> mlx_ops.logsumexp(mx.zeros((1, 2)), -1)
        array([0.693147], dtype=float32)
    """
    result = normalize("logsumexp", stream, a, axis, scale, softcap, mask, None, dtype)
    if not keepdims:
        return result
    rank = check.array("logsumexp", "the input", a).ndim
    axes = check.axes("logsumexp", axis, rank)
    return mx.expand_dims(result, list(axes), stream=stream)


def normalize(
    op: str,
    stream: StreamOrDevice,
    x: mx.array,
    axis: Axis,
    scale: float,
    softcap: float | None,
    mask: Mask,
    sinks: mx.array | None,
    dtype: mx.Dtype | None,
) -> mx.array:
    """Check the arguments of one of the three ops, and run it.

    Python is much of a small call's time. So this checks only that the options can be a cache key,
    and leaves their values to `_function`, which runs once for each.
    """
    if type(x) is not mx.array:
        x = check.array(op, "the input", x)
    if type(scale) is not float or softcap is not None:
        scale, softcap, _ = check.scoring(op, scale, softcap)
    if type(axis) is not int and axis is not None:
        axis = check.axes(op, axis, x.ndim)
    if dtype is not None:
        check.result_dtype(op, dtype, x.dtype)
    if mask is None and sinks is None:
        return run(_plan, stream, [x], op, axis, scale, softcap, dtype)[0]

    mask, causal = check.mask(op, mask, x.shape, stream)
    if sinks is not None:
        sinks = check.real(op, "sinks", sinks)
        check.broadcasts(op, "sinks", sinks.shape, "one value a row", x.shape[:-1])
        sinks = sinks.astype(mx.float64 if x.dtype == mx.float64 else mx.float32, stream=stream)
        sinks = mx.broadcast_to(sinks, x.shape[:-1], stream=stream)
    given = {name: a for name, a in (("x", x), ("mask", mask), ("sinks", sinks)) if a is not None}
    options = (op, axis, scale, softcap, dtype, causal, tuple(given))
    return run(_plan, stream, [*given.values()], *options)[0]


def _plan(context: Context, arrays: Arrays, *options: Any) -> Function:
    x, dtypes = arrays[0], tuple([array.dtype for array in arrays])
    function = cached(_function, context, x.ndim, dtypes, x.size == 0, *options)
    return plan_of(function.for_shape(x.shape) if isinstance(function, StridedRows) else function)


def _function(
    context: Context,
    rank: int,
    dtypes: tuple[mx.Dtype, ...],
    is_empty: bool,
    op: str,
    axis: Any,
    scale: float,
    cap: float | None,
    dtype: mx.Dtype | None,
    causal: bool = False,
    names: tuple[str, ...] = ("x",),
) -> Function:
    scoring = check.scoring(op, scale, cap, causal)
    axes = tuple(each - rank for each in check.axes(op, axis, rank))
    if (causal or "sinks" in names) and axes != LAST:
        what = "sinks need" if "sinks" in names else 'a "causal" mask needs'
        raise ValueError(f"[{op}] {what} axis=-1, got axis={axis} for {rank} dimensions.")
    promoted = check.promoted(dtypes[0])
    inputs = dict(zip(names, (promoted, *dtypes[1:]), strict=True))
    task = _Normalization(op, scoring, inputs, check.result_dtype(op, dtype, dtypes[0]), axes)
    floats = (each for each in inputs.values() if each != mx.bool_)
    if is_empty or not context.has_kernels(task.dtype, *floats):
        return task.reference
    kernels = task.along_any_axes(context, rank)
    if promoted == dtypes[0]:
        return kernels
    return lambda arrays: kernels([arrays[0].astype(promoted), *arrays[1:]])


class _Normalization(NamedTuple):
    """One of the three ops with its options fixed. Its inputs are `x`, then any mask and sinks."""

    op: str
    scoring: Scoring
    inputs: dict[str, mx.Dtype]
    dtype: mx.Dtype
    axes: Axes  # counted from the end

    def named(self, arrays: Arrays) -> Named:
        return dict(zip(self.inputs, arrays, strict=True))

    def reference(self, arrays: Arrays) -> Arrays:
        """The definition, in plain MLX."""
        named = self.named(arrays)
        x, mask = named["x"], named.get("mask")
        masked = mask is not None or self.scoring.causal
        z = scores(x, mask, self.scoring)
        if self.op == "softmax":
            return [_softmax(z, self.axes, named.get("sinks"), masked).astype(self.dtype)]

        row_max, total = max_and_sum(z, self.axes)
        log_total = mx.log(mx.where(total == 0, 1, total) if masked else total)
        result = row_max + log_total if self.op == "logsumexp" else (z - row_max) - log_total
        if masked:
            result = mx.where(total == 0, -math.inf, result)
        if self.op == "logsumexp":
            result = mx.squeeze(result, self.axes)
        elif (keep := visible(x, mask, self.scoring)) is not None:
            result = mx.where(keep, result, -math.inf)  # A hidden result has no gradient.
        return [result.astype(self.dtype)]

    def forward(self, context: Context) -> RowKernel:
        """The kernel. logsumexp's also saves each row's max and sum."""
        outputs = [Output("out", self.dtype)]
        if self.op == "logsumexp":
            outputs = [Output("logsumexp", self.dtype), Output("state", mx.float32, (2,))]
        return RowKernel(context, _FORWARD[self.op], self.inputs, outputs, self.scoring, self.axes)

    def pullbacks(self, context: Context) -> list[Pullback]:
        """The VJP: one kernel for `x` and the sinks, and another for an added mask."""
        inputs = self.inputs | {"y": self.dtype}
        if self.op == "logsumexp":
            inputs = self.inputs | {"cotangent": self.dtype, "state": mx.float32}
        sinks = [Output("sinks_gradient", mx.float32)] * ("sinks" in inputs)

        def gradients(dtype: mx.Dtype, of_mask: bool) -> Callable[..., Arrays]:
            op, outputs = _BACKWARD[self.op]._replace(of_mask=of_mask), [Output("out", dtype)]
            kernel = RowKernel(context, op, inputs, outputs + sinks, self.scoring, self.axes)

            def backward(arrays: Arrays, cotangents: Arrays, saved: Arrays) -> Arrays:
                (g,) = cotangents
                more = {"cotangent": g, "state": saved[0]} if saved else {"y": g}
                return list(kernel(self.named(arrays) | more).values())

            return backward

        of = (0, len(self.inputs) - 1) if sinks else (0,)
        found = [Pullback(of, gradients(inputs["x"], False))]
        if "mask" in inputs and inputs["mask"] != mx.bool_:
            of_z = gradients(mx.float32, True)
            found.append(Pullback((1,), lambda a, g, saved: [sum_to(of_z(a, g, saved)[0], a[1])]))
        return found

    def with_rules(self, context: Context) -> Function:
        kernel, alone = self.forward(context), len(self.inputs) == 1
        plain = (self.scoring, self.axes, self.inputs) == (Scoring(), LAST, {"x": self.dtype})
        route = ROUTES.get(self.op) if plain else None
        is_tuned = route is not None and bool(route.choices(context, self.dtype))

        def goes_to_mlx(x: mx.array) -> bool:
            return x.ndim > 0 and ROUTES[self.op].prefers_builtin(context, x.dtype, row_bucket(x))

        def forward(arrays: Arrays) -> Arrays:
            if is_tuned and self.op == "softmax" and goes_to_mlx(arrays[0]):
                return [apply(partial(mx.softmax, axis=-1, precise=True), arrays[0])]
            return [*kernel({"x": arrays[0]} if alone else self.named(arrays)).values()]

        saved = int(self.op == "logsumexp")
        op = Op(context, forward, self.reference, self.pullbacks(context), saved, replays=True)

        def logsumexp(arrays: Arrays) -> Arrays:
            """MLX's kernel saves nothing for our VJP, so it serves only where none can follow."""
            if goes_to_mlx(arrays[0]) and not may_be_transformed():
                return [mx.logsumexp(arrays[0], -1)]
            return op(arrays)

        return logsumexp if is_tuned and self.op == "logsumexp" else op

    def along_any_axes(self, context: Context, rank: int) -> Function:
        """The kernels, which take rows along the last axes or the last but one, for `axes`."""
        last, reduces = tuple(range(-max(len(self.axes), 1), 0)), self.op == "logsumexp"
        at_the_end = self._replace(axes=last).with_rules(context)
        if self.axes == last:
            return at_the_end
        moved = moved_to_the_end(at_the_end, self.axes, rank, reduces)
        adjacent = bool(self.axes) and self.axes[-1] - self.axes[0] == len(self.axes) - 1
        if adjacent and "mask" not in self.inputs:
            strided = self._replace(axes=STRIDED)
            supports, in_place = strided.forward(context).supports, strided.with_rules(context)
            return StridedRows(in_place, supports, moved, self.axes, reduces)
        return moved


def _softmax(z: mx.array, axes: Axes, sinks: mx.array | None, masked: bool) -> mx.array:
    row_max = largest(z, axes)
    if sinks is not None:
        sinks = mx.expand_dims(widen(sinks), -1)
        row_max = mx.maximum(row_max, sinks)
    row_max = mx.stop_gradient(finite(row_max))
    e = mx.exp(z - row_max)
    total = mx.sum(e, axes, keepdims=True)
    if sinks is not None:
        total = total + mx.exp(sinks - row_max)
    if masked:
        total = mx.where(total == 0, 1, total)
    return e / mx.where(total == math.inf, math.nan, total)
