"""`linear_cross_entropy`: the projection and the loss together, a tile of logits at a time."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops import _checks as check
from mlx_ops._autodiff import Function, Pullback, differentiable, one_by_one, pull_back
from mlx_ops._cross_entropy import (
    check_indices,
    check_reduction,
    checked_objective,
    reduced,
    row_losses,
)
from mlx_ops._heads import as_head
from mlx_ops._objective import Objective, Sums
from mlx_ops._tiles import accumulate, blocks, tile_elements
from mlx_ops.kernels.backends import Site, StreamOrDevice, site_of
from mlx_ops.kernels.launch import Arrays
from mlx_ops.kernels.pacing import Pacer

TILE_ELEMENTS = 1 << 26
TILE_ROWS = 8192
_ALLOWANCE = 640 << 20  # bytes of tiles alive at once
_ALIGNMENT = 128  # of a tile's edges, for the matmul kernels' sake


@dataclass(frozen=True)
class _Tiled:
    """The loss of `[targets, hidden, *head]`, where hidden is (N, D). No tile outlives its turn."""

    site: Site
    objective: Objective
    project: Function

    def _tiles(self, count: int) -> tuple[list[slice], list[slice]]:
        rows = blocks(count, TILE_ROWS, min(_ALIGNMENT, TILE_ROWS))
        most = max(tile_elements(self.site, TILE_ELEMENTS) // rows[0].stop, 1)
        return rows, blocks(self.objective.classes, most, min(_ALIGNMENT, most))

    def reference(self, arrays: Arrays) -> Arrays:
        sums = self.objective.plain_sums(self.project(arrays[1:])[0], arrays[0], 0)
        return [self.objective.loss(sums, arrays[0])]

    def forward(self, arrays: Arrays) -> Arrays:
        targets, hidden, *head = arrays
        row_blocks, class_blocks = self._tiles(len(hidden))
        pacer, slices = Pacer(self.site, _ALLOWANCE), []
        for classes in class_blocks:
            part, found = [array[classes] for array in head], []
            for rows in row_blocks:
                (logits,) = self.project([pacer.wait(hidden[rows]), *part])
                found.append(self.objective.sums(self.site, logits, targets[rows], classes.start))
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
        pacer = Pacer(self.site, _ALLOWANCE, cotangent, sums)
        to_hidden: list[Any] = [None] * len(row_blocks)
        to_head = []
        for classes in class_blocks:
            part = [array[classes] for array in head]
            to_part: list[Any] = [None] * (len(of) - 1)
            for i, rows in enumerate(row_blocks):
                inputs = [pacer.wait(hidden[rows]), *part]
                (logits,) = self.project(inputs)
                to_logits = self.objective.gradient(
                    self.site, logits, targets[rows], classes.start, cotangent[rows], sums[rows]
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

        # A trained head's gradient must be made tile by tile beside hidden's, and a frozen
        # one's not at all, but MLX does not tell a VJP which gradients are wanted. So we assume
        # a frozen head, whose gradient is there but never evaluated, until a probe says otherwise.
        of_head = floats[1:]
        unused = Pullback(
            of_head, lambda inputs, g, _: pull_back(self.reference, inputs, g, of_head)
        )
        pullbacks = [tiled((1,)), unused] if of_head else [tiled((1,))]

        def head_is_trained(_: Any, cotangent: mx.array, __: Any) -> mx.array:
            pullbacks[:] = [tiled(floats)]
            return cotangent

        # `tap` yields the head and a zero that depends on it, so MLX differentiates the probe
        # only if it differentiates the head; and does so first, as it is added last.
        tap: Any = mx.custom_function(lambda head: [*head, mx.array(0.0)])
        tap.vjp(lambda _, cotangents, __: cotangents[:-1])
        probe: Any = mx.custom_function(lambda zero: zero)
        probe.vjp(head_is_trained)
        *head, zero = tap(arrays[2:])
        function = differentiable(
            self.site.stream, self.forward, self.reference, pullbacks, saved=1, batching=one_by_one
        )
        loss: mx.array = function(arrays[:2] + head)[0] + probe(zero)
        return loss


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
    op, site = "linear_cross_entropy", site_of(stream)
    hidden = check.real(op, "hidden", check.array(op, "hidden", hidden))
    targets, parts = check.array(op, "targets", targets), as_head(op, head)
    if hidden.shape[-1:] != (parts.features,):
        raise ValueError(
            f"[{op}] hidden of shape {hidden.shape} does not match a head of shape "
            f"{(parts.classes, parts.features)}."
        )
    objective = checked_objective(op, parts.classes, softcap, label_smoothing, z_loss, ignore_index)
    check_indices(op, targets, hidden.shape[:-1])
    check_reduction(op, weights, reduction, targets.shape)

    with mx.stream(site.stream):
        hidden, kept = hidden.astype(check.promoted(hidden.dtype)), objective.kept(targets)
        if site.plain or targets.size * parts.classes <= tile_elements(site, TILE_ELEMENTS):
            if kept is not None:
                hidden = mx.where(mx.expand_dims(kept, -1), hidden, 0)
            loss = row_losses(site, objective, parts.project([hidden, *parts.arrays])[0], targets)
        else:
            arrays = [targets.reshape(-1), hidden.reshape(-1, parts.features), *parts.arrays]
            loss = _Tiled(site, objective, parts.project)(arrays).reshape(targets.shape)
        return reduced(loss, kept, weights, reduction)
