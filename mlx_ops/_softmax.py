"""`softmax`, `log_softmax` and `logsumexp`."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops import _checks as check
from mlx_ops._autodiff import Function, Pullback, differentiable, replayed
from mlx_ops._scores import finite, largest, scores, shifted_sum, sum_to, visible, widen
from mlx_ops.kernels.backends import Site, StreamOrDevice, site_of
from mlx_ops.kernels.launch import Arrays, Shape
from mlx_ops.kernels.row_programs import Output, RowOp, Scoring, Span
from mlx_ops.kernels.rows import RowKernel, suits_columns

Axis = int | Sequence[int] | None
Mask = mx.array | str | None

_BACKWARD = {
    "softmax": RowOp("softmax_backward", extras=1, weighted=1),
    "log_softmax": RowOp("log_softmax_backward", extras=1),
    "logsumexp": RowOp("logsumexp_backward", reduces=False),
}


class Normaliser(NamedTuple):
    """One of the three ops with its options fixed. Its inputs are `x`, then any mask and sinks."""

    op: str
    scoring: Scoring
    inputs: tuple[str, ...]
    dtype: mx.Dtype
    span: Span

    def reference(self, arrays: Arrays) -> Arrays:
        """The definition, in plain MLX."""
        named = dict(zip(self.inputs, arrays, strict=True))
        x, mask = named["x"], named.get("mask")
        axes = tuple(range(-self.span.trailing - self.span.axes, -self.span.trailing))
        masked = mask is not None or self.scoring.causal
        z = scores(x, mask, self.scoring)
        if self.op == "softmax":
            return [_softmax(z, axes, named.get("sinks"), masked).astype(self.dtype)]

        top, total = shifted_sum(z, axes)
        log_total = mx.log(mx.where(total == 0, 1, total) if masked else total)
        result = top + log_total if self.op == "logsumexp" else (z - top) - log_total
        if masked:
            result = mx.where(total == 0, -math.inf, result)
        if self.op == "logsumexp":
            result = mx.squeeze(result, axes)
        elif (keep := visible(x, mask, self.scoring)) is not None:
            result = mx.where(keep, result, -math.inf)  # a constant: its cotangent goes nowhere
        return [result.astype(self.dtype)]

    def forward(self, site: Site) -> RowKernel:
        outputs = [Output("out", self.dtype)]
        if self.op == "logsumexp":
            outputs = [Output("reduced", self.dtype), Output("sums", mx.float32, (2,))]
        return RowKernel(site, RowOp(self.op), self.inputs, outputs, self.scoring, self.span)

    def pullbacks(self, site: Site, x_dtype: mx.Dtype, added_mask: bool) -> list[Pullback]:
        """The gradients of `x` with the sinks, and of an added mask."""
        names = self.inputs + (("cotangent", "sums") if self.op == "logsumexp" else ("other",))
        sinks = [Output("to_sinks", mx.float32)] * ("sinks" in self.inputs)

        def kernel(dtype: mx.Dtype, to_mask: bool) -> RowKernel:
            op, outputs = (
                _BACKWARD[self.op]._replace(to_mask=to_mask),
                [Output("out", dtype), *sinks],
            )
            return RowKernel(site, op, names, outputs, self.scoring, self.span)

        to_x = kernel(x_dtype, False)
        of = (0, self.inputs.index("sinks")) if sinks else (0,)
        found = [Pullback(of, lambda arrays, g, saved: to_x(arrays + g + saved))]
        if added_mask:
            to_z = kernel(mx.float32, True)
            found.append(Pullback((1,), lambda a, g, saved: [sum_to(to_z(a + g + saved)[0], a[1])]))
        return found


def _softmax(z: mx.array, axes: tuple[int, ...], sinks: mx.array | None, masked: bool) -> mx.array:
    top = largest(z, axes)
    if sinks is not None:
        sinks = mx.expand_dims(widen(sinks), -1)
        top = mx.maximum(top, sinks)
    top = mx.stop_gradient(finite(top))
    e = mx.exp(z - top)
    total = mx.sum(e, axes, keepdims=True)
    if sinks is not None:
        total = total + mx.exp(sinks - top)
    if masked:
        total = mx.where(total == 0, 1, total)
    return e / mx.where(total == math.inf, math.nan, total)


@lru_cache(256)
def _with_kernels(site: Site, task: Normaliser, x_dtype: mx.Dtype, added_mask: bool) -> Function:
    pullbacks = task.pullbacks(site, x_dtype, added_mask)
    saved = int(task.op == "logsumexp")
    return differentiable(site.stream, task.forward(site), task.reference, pullbacks, saved=saved)


def _through(
    function: Function, into: Callable[[mx.array], mx.array], back: Callable[[mx.array], mx.array]
) -> Function:
    return lambda arrays: [back(function([into(array) for array in arrays])[0])]


@lru_cache(1024)
def _route(
    site: Site,
    op: str,
    scoring: tuple[float, float | None, bool],
    shape: Shape,
    x_dtype: mx.Dtype,
    axis: Any,
    dtype: mx.Dtype | None,
    mask_dtype: mx.Dtype | None = None,
    sinks: bool = False,
) -> tuple[Function, Callable[..., mx.array] | None]:
    """The function for one kind of call; and its quick form, if it is a kernel and nothing else."""
    rank, first_step = len(shape), Scoring(*scoring)
    axes, dtype = check.axes(op, axis, rank), check.result_dtype(op, dtype, x_dtype)
    if (first_step.causal or sinks) and axes != (rank - 1,):
        what = "sinks need" if sinks else 'a "causal" mask needs'
        raise ValueError(f"[{op}] {what} axis=-1, got axis={axis} for shape {shape}.")

    promoted = check.promoted(x_dtype)
    added = [] if mask_dtype is None or mask_dtype == mx.bool_ else [mask_dtype]
    kernels = site.has_kernels(promoted, dtype, *added) and 0 not in shape
    inputs = ("x",) + ("mask",) * (mask_dtype is not None) + ("sinks",) * sinks
    span = Span(len(axes), rank - 1 - axes[-1]) if axes else Span()
    in_place = bool(axes) and axes[-1] - axes[0] == len(axes) - 1
    if in_place and span.trailing and kernels:
        in_place = mask_dtype is None and suits_columns(site, shape, span, [promoted, dtype])
    task = Normaliser(op, first_step, inputs, dtype, span if in_place else Span(span.axes))
    function = _with_kernels(site, task, promoted, bool(added)) if kernels else task.reference

    bare = kernels and in_place and promoted == x_dtype
    if not axes:  # every element is a row of its own
        back = (lambda y: y) if op == "logsumexp" else (lambda y: mx.squeeze(y, -1))
        function = _through(function, lambda x: mx.expand_dims(x, -1), back)
    elif not in_place:
        order = [d for d in range(rank) if d not in axes] + list(axes)
        restore = [order.index(d) for d in range(rank)]
        back = (lambda y: y) if op == "logsumexp" else (lambda y: y.transpose(restore))
        function = _through(function, lambda x: x.transpose(order), back)
    if promoted != x_dtype:
        return lambda arrays: function([arrays[0].astype(promoted), *arrays[1:]]), None
    return function, replayed(function) if bare and not sinks else None


def normalise(
    op: str,
    site: Site,
    x: mx.array,
    axis: Axis,
    scale: float,
    softcap: float | None,
    mask: Mask,
    sinks: mx.array | None,
    dtype: mx.Dtype | None,
) -> mx.array:
    """Check the arguments of one of the three ops, and run it."""
    x, scale, cap = (
        check.array(op, "the input", x),
        check.scale(op, scale),
        check.softcap(op, softcap),
    )
    if type(axis) is not int and axis is not None:
        axis = check.axes(op, axis, x.ndim)
    if dtype is not None:
        check.result_dtype(op, dtype, x.dtype)
    if mask is None and sinks is None:  # the common call: Python is much of a small one's time
        _, quick = _route(site, op, (scale, cap, False), x.shape, x.dtype, axis, dtype)
        if quick:
            return quick(x)
    with mx.stream(site.stream):
        mask, causal = check.mask(op, mask, x.shape)
        arrays, mask_dtype = ([x], None) if mask is None else ([x, mask], mask.dtype)
        if sinks is not None:
            sinks = check.real(op, "sinks", check.array(op, "sinks", sinks))
            check.broadcasts(op, "sinks", sinks.shape, "one value a row", x.shape[:-1])
            wide = mx.float64 if x.dtype == mx.float64 else mx.float32
            arrays.append(mx.broadcast_to(sinks.astype(wide), x.shape[:-1]))
        scoring = (scale, cap, causal)
        function, quick = _route(
            site, op, scoring, x.shape, x.dtype, axis, dtype, mask_dtype, sinks is not None
        )
        return quick(*arrays) if quick else function(arrays)[0]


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
            A row with nothing left gives zeros.
        sinks: One more logit for each row, in the denominator only, neither scaled nor capped.
            Broadcasts to `a.shape[:-1]`.
        dtype: The type of the result; by default that of `a`.
        stream: The stream or device to run on.

    Returns:
        The probabilities, in the shape of `a`.
    """
    return normalise("softmax", site_of(stream), a, axis, scale, softcap, mask, sinks, dtype)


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

    Takes the arguments of `softmax`, but normalises over the last axis by default.

    Returns:
        The log-probabilities, in the shape of `x`; -inf where a mask hides.
    """
    return normalise("log_softmax", site_of(stream), x, axis, scale, softcap, mask, None, dtype)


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

    Takes the arguments of `softmax`, and `keepdims` to keep the reduced axes with size 1.

    Returns:
        One value for each row; -inf for a row that is empty or wholly masked.
    """
    site = site_of(stream)
    result = normalise("logsumexp", site, a, axis, scale, softcap, mask, None, dtype)
    if not keepdims:
        return result
    rank = check.array("logsumexp", "the input", a).ndim
    axes = check.axes("logsumexp", axis, rank)
    return mx.expand_dims(result, list(axes), stream=site.stream)
