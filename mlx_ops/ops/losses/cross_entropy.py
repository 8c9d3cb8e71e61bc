"""`cross_entropy`. Its kernels are in `kernels/losses/cross_entropy.h`.

Its parts also work on a slice of the vocabulary, for `linear_cross_entropy` and for `group=`.
"""

import math
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.losses.rows import check_indices, checked_weights, reduced, signed_indices
from mlx_ops.ops.losses.sums import Sums
from mlx_ops.ops.scores import max_and_sum, scores, widen
from mlx_ops.runtime.autodiff import Function, Pullback, differentiable, pull_back
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.row_program import RowOp, Scoring
from mlx_ops.runtime.rows import Output, RowKernel


def cross_entropy(
    logits: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: str = "none",
    *,
    softcap: float | None = None,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`logsumexp(z) - z[target]`, where `z` is `logits` after any softcap.

    Args:
        logits: The unnormalised scores.
        targets: Class indices, in the shape of `logits` less `axis`; or probabilities, in the
            shape of `logits`. An index outside the classes gives NaN for its row.
        weights: Multiplies each row's loss.
        axis: The axis of the classes.
        label_smoothing: The part of each target that is spread over all classes, in [0, 1).
        reduction: `"none"`, `"sum"`, or `"mean"` over the rows kept, which is 0 if none is.
        softcap: Bounds the logits by `softcap * tanh(logits / softcap)`.
        ignore_index: Rows with this target have zero loss and gradient, and are not read.
        z_loss: Adds `z_loss * logsumexp(z) ** 2` to each row.
        group: The ranks over which the classes are split evenly, in rank order. `logits` is
            this rank's shard, indices are global, and every rank gets the whole loss.
        stream: The stream or device to run on.

    Returns:
        The loss, in float32.
    """
    op, context = "cross_entropy", context_of(stream)
    logits = check.real(op, "logits", logits)
    targets = check.real(op, "targets", targets)
    axis = check.axis(op, axis, logits.ndim)
    rows = logits.shape[:axis] + logits.shape[axis + 1 :]
    if group is not None and not isinstance(group, mx.distributed.Group):
        raise TypeError(
            f"[{op}] group must be an mx.distributed.Group, got {type(group).__name__}."
        )
    ranks = 1 if group is None else group.size()
    objective = checked_objective(
        op, logits.shape[axis] * ranks, softcap, label_smoothing, z_loss, ignore_index
    )
    if targets.ndim != logits.ndim:
        check_indices(op, targets, rows)
    elif targets.shape != logits.shape:
        raise ValueError(
            f"[{op}] targets must have shape {rows} for indices or {logits.shape} for "
            f"probabilities, got {targets.shape}."
        )
    elif ignore_index is not None:
        raise ValueError(
            f"[{op}] ignore_index needs class indices, but the targets are probabilities."
        )
    weights = checked_weights(op, weights, reduction, rows)

    with mx.stream(context.stream):
        if targets.ndim == logits.ndim:
            objective = objective._replace(soft=True)
            targets = mx.moveaxis(targets.astype(check.promoted(targets.dtype)), axis, -1)
        targets = signed_indices(targets, objective.ignore)
        logits = mx.moveaxis(logits.astype(check.promoted(logits.dtype)), axis, -1)
        loss = row_losses(context, objective, logits, targets, group if ranks > 1 else None)
        return reduced(loss, objective.kept(targets), weights, reduction)


def checked_objective(
    op: str, classes: int, softcap: Any, smoothing: Any, z_loss: Any, ignore_index: Any
) -> "Objective":
    smoothing, z_loss = (
        check.number(op, "label_smoothing", smoothing),
        check.number(op, "z_loss", z_loss),
    )
    if classes == 0:
        raise ValueError(f"[{op}] there must be at least one class, got 0.")
    if not 0 <= smoothing < 1:
        raise ValueError(f"[{op}] label_smoothing must be in [0, 1), got {smoothing}.")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"[{op}] z_loss must be finite and not negative, got {z_loss}.")
    if ignore_index is not None:
        ignore_index = check.integer(op, "ignore_index", ignore_index)
        if not -(2**63) <= ignore_index < 2**63:
            raise ValueError(f"[{op}] ignore_index must fit in int64, got {ignore_index}.")
    return Objective(classes, check.softcap(op, softcap), smoothing, z_loss, ignore_index)


class Objective(NamedTuple):
    """The options of a loss. Logits have their classes last; `first` is a slice's first class."""

    classes: int
    cap: float | None
    smoothing: float
    z_loss: float
    ignore: int | None
    soft: bool = False  # whether the targets are probabilities

    def kept(self, targets: mx.array) -> mx.array | None:
        """Which rows count, or None if all do."""
        if self.ignore is None:
            return None
        return mx.not_equal(targets.astype(mx.int64), mx.array(self.ignore, mx.int64))

    def reference_sums(self, logits: mx.array, targets: mx.array, first: int) -> Sums:
        """The sums of a slice, in plain MLX."""
        if self.soft:
            z = scores(logits, None, Scoring(cap=self.cap))
            products = widen(targets) * mx.where((targets == 0) & mx.isinf(z), 0, z)
            target_score = mx.sum(products, -1, keepdims=True)
        else:
            labels = mx.expand_dims(mx.stop_gradient(targets).astype(mx.int64), -1)
            invalid = (labels < 0) | (labels >= self.classes)
            if (kept := self.kept(labels)) is not None:
                logits, invalid = mx.where(kept, logits, 0), invalid & kept
            z = scores(logits * mx.where(invalid, math.nan, 1.0), None, Scoring(cap=self.cap))
            # As a scalar, `first` would be built into mx.compile's code, anew for each slice.
            column = labels - mx.array([first], mx.int64)
            here = (column >= 0) & (column < z.shape[-1])
            target_score = mx.where(here, mx.take_along_axis(z, mx.where(here, column, 0), -1), 0)
        fields = (*max_and_sum(z, (-1,)), target_score, mx.sum(z, -1, keepdims=True))
        return Sums(*(mx.squeeze(field, -1) for field in fields))

    def loss(self, sums: Sums, targets: mx.array) -> mx.array:
        """Each row's loss from the sums of the whole vocabulary, in plain MLX."""
        kept = self.kept(targets)
        log_sum = mx.log(sums.sum if kept is None else mx.where(kept, sums.sum, 1))
        loss = (1 - self.smoothing) * (sums.max - sums.target_score) + log_sum
        if self.smoothing:
            loss = loss + self.smoothing * (sums.max - sums.score_sum / self.classes)
        if self.z_loss:
            loss = loss + self.z_loss * mx.square(sums.max + log_sum)
        return (loss if kept is None else mx.where(kept, loss, 0)).astype(mx.float32)

    def forward(self, context: Context, logits: mx.array, targets: mx.array, first: int) -> Arrays:
        """By kernel: the loss, which holds only if the slice is the whole, and the packed sums."""
        kernel: RowKernel = cached(
            _kernel, context, self, logits.dtype, targets.dtype, first, False
        )
        return kernel([logits, targets])

    def backward(
        self,
        context: Context,
        logits: mx.array,
        targets: mx.array,
        first: int,
        cotangent: mx.array,
        sums: mx.array,
    ) -> mx.array:
        """By kernel: the gradient of a slice, given the packed sums of the whole vocabulary."""
        kernel: RowKernel = cached(_kernel, context, self, logits.dtype, targets.dtype, first, True)
        return kernel([logits, targets, cotangent, sums])[0]


def _kernel(
    context: Context,
    objective: Objective,
    dtype: mx.Dtype,
    targets_dtype: mx.Dtype,
    first: int,
    backward: bool,
) -> RowKernel:
    inputs, soft = {"x": dtype, "y" if objective.soft else "targets": targets_dtype}, objective.soft
    if backward:
        name, struct, floats = "cross_entropy_backward", f"CrossEntropyBackward<{int(soft)}>", 0
        inputs |= {"cotangent": mx.float32, "sums": mx.float32}
        outputs = [Output("out", dtype)]
    else:
        name, struct, floats = "cross_entropy", "CrossEntropy<Config, OnlineSoftmax>", 2
        if soft or objective.smoothing:
            struct, floats = f"CrossEntropy<Config, OnlineSoftmaxAndScores<{int(soft)}>>", 4
        outputs = [Output("loss", mx.float32), Output("sums", mx.float32, (4,))]
    op = RowOp(name, "losses/cross_entropy.h", struct, floats, ("targets",), skips_rows=True)
    settings: dict[str, Any] = {
        "smoothing": objective.smoothing,
        "z_loss": objective.z_loss,
        "classes": objective.classes,
        "first_class": first,
        "ignores": objective.ignore is not None,
        "ignore_index": objective.ignore or 0,
    }
    return RowKernel(context, op, inputs, outputs, Scoring(cap=objective.cap), **settings)


def _over_ranks(packed: mx.array, group: mx.distributed.Group) -> Sums:
    return Sums.unpack(mx.distributed.all_gather(packed[None], group=group)).merged()


def _reference(objective: Objective, group: mx.distributed.Group | None, first: int) -> Function:
    def reference(arrays: Arrays) -> Arrays:
        logits, targets = arrays
        sums = objective.reference_sums(logits, targets, first)
        return [objective.loss(sums if group is None else _over_ranks(sums.pack(), group), targets)]

    return reference


def _with_kernels(
    context: Context, objective: Objective, group: mx.distributed.Group | None, first: int
) -> Function:
    def forward(arrays: Arrays) -> Arrays:
        loss, sums = objective.forward(context, arrays[0], arrays[1], first)
        if group is None:
            return [loss, sums]
        whole = _over_ranks(sums, group)
        return [objective.loss(whole, arrays[1]), whole.pack()]

    def to_logits(arrays: Arrays, g: Arrays, saved: Arrays) -> Arrays:
        return [objective.backward(context, arrays[0], arrays[1], first, g[0], saved[0])]

    pullbacks = [Pullback((0,), to_logits)]
    if objective.soft:  # The loss is linear in the targets, so other ranks do not matter.
        alone = _reference(objective, None, first)
        pullbacks.append(Pullback((1,), lambda arrays, g, _: pull_back(alone, arrays, g, (1,))))
    return differentiable(
        context.stream, forward, _reference(objective, group, first), pullbacks, saved=1
    )


def row_losses(
    context: Context,
    objective: Objective,
    logits: mx.array,
    targets: mx.array,
    group: mx.distributed.Group | None = None,
) -> mx.array:
    """Each row's loss, for checked arguments with the classes last."""
    first = 0 if group is None else group.rank() * logits.shape[-1]
    floats = [logits.dtype, targets.dtype] if objective.soft else [logits.dtype]
    if context.has_kernels(*floats) and logits.size:
        function: Function = cached(_with_kernels, context, objective, group, first)
        return function([logits, targets])[0]
    return _reference(objective, group, first)([logits, targets])[0]
