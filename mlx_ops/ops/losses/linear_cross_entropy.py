"""`linear_cross_entropy`: the projection and the loss together, a tile of logits at a time."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops import checks as check
from mlx_ops.ops.losses.cross_entropy import Objective, checked_objective, row_losses
from mlx_ops.ops.losses.heads import as_head
from mlx_ops.ops.losses.rows import check_indices, checked_weights, reduced, signed_indices
from mlx_ops.ops.losses.sums import Sums
from mlx_ops.ops.tiling import accumulate, blocks, tile_elements
from mlx_ops.runtime.autodiff import Function, Pullback, differentiable, one_by_one, pull_back
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.internals import Pacer, watch_gradients
from mlx_ops.runtime.launch import Arrays

TILE_ELEMENTS = 1 << 26
TILE_ROWS = 8192
_ALLOWANCE = 640 << 20  # bytes of tiles alive at once
_ALIGNMENT = 128  # of a tile's edges, for the matmul kernels' sake


def linear_cross_entropy(
    hidden: mx.array,
    head: mx.array | nn.Module,
    targets: mx.array,
    weights: mx.array | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "none",
    *,
    softcap: float | None = None,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`cross_entropy(hidden @ head.T, targets)` without ever holding all the logits.

    They are made a tile at a time, and made again for the backward pass. A head that is not
    being differentiated costs no gradient.

    Args:
        hidden: The features, of shape `(..., D)`.
        head: A `(V, D)` array, or an `nn.Linear`, an `nn.Embedding` or either's quantized form.
        targets: Class indices, of shape `hidden.shape[:-1]`.
        weights: As in `cross_entropy`.
        label_smoothing: As in `cross_entropy`.
        reduction: As in `cross_entropy`.
        softcap: As in `cross_entropy`.
        ignore_index: As in `cross_entropy`.
        z_loss: As in `cross_entropy`.
        stream: The stream or device to run on.

    Returns:
        The loss, in float32.
    """
    op, context = "linear_cross_entropy", context_of(stream)
    hidden = check.real(op, "hidden", hidden)
    targets, parts = check.array(op, "targets", targets), as_head(op, head)
    if hidden.shape[-1:] != (parts.features,):
        raise ValueError(
            f"[{op}] hidden of shape {hidden.shape} does not match a head of shape "
            f"{(parts.classes, parts.features)}."
        )
    objective = checked_objective(op, parts.classes, softcap, label_smoothing, z_loss, ignore_index)
    check_indices(op, targets, hidden.shape[:-1])
    weights = checked_weights(op, weights, reduction, targets.shape)

    with mx.stream(context.stream):
        targets = signed_indices(targets, objective.ignore)
        hidden, kept = hidden.astype(check.promoted(hidden.dtype)), objective.kept(targets)
        if context.exporting or targets.size * parts.classes <= tile_elements(
            context, TILE_ELEMENTS
        ):
            if kept is not None:
                hidden = mx.where(mx.expand_dims(kept, -1), hidden, 0)
            loss = row_losses(
                context, objective, parts.project([hidden, *parts.arrays])[0], targets
            )
        else:
            arrays = [
                targets.reshape(-1),
                hidden.reshape(targets.size, parts.features),
                *parts.arrays,
            ]
            loss = _Tiled(context, objective, parts.project)(arrays).reshape(targets.shape)
        return reduced(loss, kept, weights, reduction)


@dataclass(frozen=True)
class _Tiled:
    """The loss of `[targets, hidden, *head]`, where hidden is (N, D). No tile outlives its turn."""

    context: Context
    objective: Objective
    project: Function

    def _tiles(self, count: int) -> tuple[list[slice], list[slice]]:
        rows = blocks(count, TILE_ROWS, min(_ALIGNMENT, TILE_ROWS))
        most = max(tile_elements(self.context, TILE_ELEMENTS) // rows[0].stop, 1)
        return rows, blocks(self.objective.classes, most, min(_ALIGNMENT, most))

    def reference(self, arrays: Arrays) -> Arrays:
        sums = self.objective.reference_sums(self.project(arrays[1:])[0], arrays[0], 0)
        return [self.objective.loss(sums, arrays[0])]

    def _sums(self, logits: mx.array, targets: mx.array, first: int) -> mx.array:
        """The packed sums of one tile."""
        if self.context.has_kernels(logits.dtype):
            return self.objective.forward(self.context, logits, targets, first)[1]
        return self.objective.reference_sums(logits, targets, first).pack()

    def _gradient(
        self, logits: mx.array, targets: mx.array, first: int, cotangent: mx.array, sums: mx.array
    ) -> mx.array:
        """The gradient of one tile, given the packed sums of the whole vocabulary."""
        objective = self.objective
        if self.context.has_kernels(logits.dtype):
            return objective.backward(self.context, logits, targets, first, cotangent, sums)

        def loss(arrays: Arrays) -> Arrays:
            # This has the value of `sums`, and the derivative of this tile's part of them.
            part = (
                objective.reference_sums(arrays[0], targets, first).raised_to(sums[..., 0]).pack()
            )
            part = mx.where(mx.isinf(part), 0, part)
            return [objective.loss(Sums.unpack(sums + (part - mx.stop_gradient(part))), targets)]

        return pull_back(loss, [logits], [cotangent], (0,))[0]

    def forward(self, arrays: Arrays) -> Arrays:
        targets, hidden, *head = arrays
        row_blocks, class_blocks = self._tiles(len(hidden))
        pacer, slices = Pacer(self.context, _ALLOWANCE), []
        for classes in class_blocks:
            part, found = [array[classes] for array in head], []
            for rows in row_blocks:
                (logits,) = self.project([pacer.wait(hidden[rows]), *part])
                found.append(self._sums(logits, targets[rows], classes.start))
                pacer.finish(found[-1:], logits, logits.nbytes)
            slices.append(mx.concatenate(found))
        sums = Sums.unpack(mx.stack(slices)).merged()
        return [self.objective.loss(sums, targets), sums.pack()]

    def backward(
        self, arrays: Arrays, cotangent: mx.array, sums: mx.array, of: tuple[int, ...]
    ) -> Arrays:
        """The gradients of hidden, which is input 1, and of any of the head's arrays in `of`."""
        targets, hidden, *head = arrays
        row_blocks, class_blocks = self._tiles(len(hidden))
        if (kept := self.objective.kept(targets)) is not None and len(of) > 1:
            hidden = mx.where(kept[:, None], hidden, 0)  # or an ignored NaN would reach the head
        pacer = Pacer(self.context, _ALLOWANCE, cotangent, sums)
        to_hidden: list[Any] = [None] * len(row_blocks)
        to_head = []
        for classes in class_blocks:
            part = [array[classes] for array in head]
            to_part: list[Any] = [None] * (len(of) - 1)
            for i, rows in enumerate(row_blocks):
                inputs = [pacer.wait(hidden[rows]), *part]
                (logits,) = self.project(inputs)
                to_logits = self._gradient(
                    logits, targets[rows], classes.start, cotangent[rows], sums[rows]
                )
                found = pull_back(self.project, inputs, [to_logits], [k - 1 for k in of])
                to_hidden[i] = accumulate(to_hidden[i], found[0])
                alone = len(row_blocks) == 1
                to_part = [
                    accumulate(a, b, only=alone) for a, b in zip(to_part, found[1:], strict=True)
                ]
                if i == len(row_blocks) - 1:
                    to_part = [a.astype(b.dtype) for a, b in zip(to_part, found[1:], strict=True)]
                results = [to_hidden[i], *to_part]
                pacer.finish(
                    results, to_logits, sum(a.nbytes for a in [logits, to_logits, *found, *results])
                )
            to_head.append(to_part)
        pieces = [[block.astype(hidden.dtype) for block in to_hidden], *zip(*to_head, strict=True)]
        return [mx.concatenate(list(each)) for each in pieces]

    def __call__(self, arrays: Arrays) -> mx.array:
        floats = tuple(k for k, a in enumerate(arrays) if mx.issubdtype(a.dtype, mx.floating))

        def tiled(of: tuple[int, ...]) -> Pullback:
            return Pullback(of, lambda inputs, g, saved: self.backward(inputs, g[0], saved[0], of))

        # A trained head's gradient must be made tile by tile beside hidden's, and a frozen one's
        # not at all. So we assume a frozen head, whose gradient is there but never evaluated,
        # until we learn otherwise.
        of_head = floats[1:]
        unused = Pullback(
            of_head, lambda inputs, g, _: pull_back(self.reference, inputs, g, of_head)
        )
        pullbacks = [tiled((1,)), unused] if of_head else [tiled((1,))]

        def head_is_trained() -> None:
            pullbacks[:] = [tiled(floats)]

        stream = self.context.stream
        function = differentiable(
            stream, self.forward, self.reference, pullbacks, saved=1, batching=one_by_one
        )
        return watch_gradients(
            arrays[2:], lambda head: function(arrays[:2] + head)[0], head_is_trained
        )
