"""Cross entropy in parts that work on a slice of the vocabulary.

A row's loss comes from four sums: its largest score, the sum of `exp(score - largest)`, the
target's score, and the sum of all scores. Those of slices merge into those of the whole, whether
the slices are tiles on one machine or shards on several.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_ops._autodiff import pull_back
from mlx_ops._scores import scores, shifted_sum, widen
from mlx_ops.kernels.backends import Site
from mlx_ops.kernels.launch import Arrays
from mlx_ops.kernels.row_programs import Output, RowOp, Scoring, Span
from mlx_ops.kernels.rows import RowKernel


class Sums(NamedTuple):
    """One value of each for every row. Kernels keep them packed, along a last axis of four."""

    top: mx.array  # carries no gradient
    total: mx.array
    picked: mx.array
    everything: mx.array

    @staticmethod
    def unpack(packed: mx.array) -> "Sums":
        return Sums(*(mx.squeeze(field, -1) for field in mx.split(packed, 4, -1)))

    def pack(self) -> mx.array:
        return mx.stack(list(self), -1)

    def against(self, top: mx.array) -> "Sums":
        """The same sums, with `total` counted from another top."""
        return self._replace(top=top, total=self.total * mx.stop_gradient(mx.exp(self.top - top)))

    def merged(self) -> "Sums":
        """The sums of the whole, from those of its slices along the first axis."""
        top = mx.stop_gradient(mx.max(self.top, 0))
        return Sums(top, *(mx.sum(field, 0) for field in self.against(top)[1:]))


class Objective(NamedTuple):
    """The options of a loss. Logits have their classes last; `first` is a slice's first class."""

    classes: int
    cap: float | None
    smoothing: float
    z_loss: float
    ignore: int | None
    soft: bool = False  # the targets are probabilities

    def kept(self, targets: mx.array) -> mx.array | None:
        """Which rows count, or None if all do."""
        return (
            None
            if self.ignore is None
            else targets.astype(mx.int64) != mx.array(self.ignore, mx.int64)
        )

    def plain_sums(self, logits: mx.array, targets: mx.array, first: int) -> Sums:
        """The sums of a slice, in plain MLX."""
        if self.soft:
            z = scores(logits, None, Scoring(cap=self.cap))
            picked = mx.sum(
                widen(targets) * mx.where((targets == 0) & mx.isinf(z), 0, z), -1, keepdims=True
            )
        else:
            labels = mx.expand_dims(mx.stop_gradient(targets).astype(mx.int64), -1)
            invalid = (labels < 0) | (labels >= self.classes)
            if (kept := self.kept(labels)) is not None:
                logits, invalid = mx.where(kept, logits, 0), invalid & kept
            z = scores(logits * mx.where(invalid, math.nan, 1.0), None, Scoring(cap=self.cap))
            # As a scalar, `first` would be built into mx.compile's code, anew for each slice.
            column = labels - mx.array([first], mx.int64)
            here = (column >= 0) & (column < z.shape[-1])
            picked = mx.where(here, mx.take_along_axis(z, mx.where(here, column, 0), -1), 0)
        fields = (*shifted_sum(z, (-1,)), picked, mx.sum(z, -1, keepdims=True))
        return Sums(*(mx.squeeze(field, -1) for field in fields))

    def loss(self, sums: Sums, targets: mx.array) -> mx.array:
        """Each row's loss from the sums of the whole vocabulary."""
        top, total, picked, everything = sums
        kept = self.kept(targets)
        log_total = mx.log(total if kept is None else mx.where(kept, total, 1))
        loss = (1 - self.smoothing) * (top - picked) + log_total
        if self.smoothing:
            loss = loss + self.smoothing * (top - everything / self.classes)
        if self.z_loss:
            loss = loss + self.z_loss * mx.square(top + log_total)
        return (loss if kept is None else mx.where(kept, loss, 0)).astype(mx.float32)

    def forward(self, site: Site, logits: mx.array, targets: mx.array, first: int) -> Arrays:
        """By kernel: the loss, which holds only if the slice is the whole, and the packed sums."""
        return _forward(self, site)([logits, targets, _labels(self, first)])

    def sums(self, site: Site, logits: mx.array, targets: mx.array, first: int) -> mx.array:
        """The sums of a slice, packed."""
        if site.has_kernels(logits.dtype):
            return self.forward(site, logits, targets, first)[1]
        return self.plain_sums(logits, targets, first).pack()

    def gradient(
        self,
        site: Site,
        logits: mx.array,
        targets: mx.array,
        first: int,
        cotangent: mx.array,
        whole: mx.array,
    ) -> mx.array:
        """The gradient of a slice of logits, given the packed sums of the `whole` vocabulary."""
        if site.has_kernels(logits.dtype):
            arrays = [logits, targets, _labels(self, first), cotangent, whole]
            return _backward(self, site, logits.dtype)(arrays)[0]

        def loss(arrays: Arrays) -> Arrays:
            # The value of `whole`, moving as this slice's share of it does.
            share = self.plain_sums(arrays[0], targets, first).against(whole[..., 0]).pack()
            share = mx.where(mx.isinf(share), 0, share)
            return [self.loss(Sums.unpack(whole + (share - mx.stop_gradient(share))), targets)]

        return pull_back(loss, [logits], [cotangent], (0,))[0]


@lru_cache(1024)
def _labels(objective: Objective, first: int) -> mx.array:
    ignore = objective.ignore
    return mx.array([first, objective.classes, int(ignore is not None), ignore or 0], mx.int64)


def _kernel(
    objective: Objective, site: Site, op: RowOp, more: tuple[str, ...], *outputs: Output
) -> RowKernel:
    inputs = ("x", "other" if objective.soft else "targets", "labels", *more)
    op, settings = (
        op._replace(skips_rows=True, needs=("target",)),
        (objective.smoothing, objective.z_loss),
    )
    return RowKernel(site, op, inputs, outputs, Scoring(cap=objective.cap), Span(), settings)


@lru_cache(256)
def _forward(objective: Objective, site: Site) -> RowKernel:
    op = RowOp("cross_entropy", extras=2 if objective.soft else int(objective.smoothing > 0))
    return _kernel(
        objective, site, op, (), Output("loss", mx.float32), Output("sums", mx.float32, (4,))
    )


@lru_cache(256)
def _backward(objective: Objective, site: Site, dtype: mx.Dtype) -> RowKernel:
    op = RowOp("cross_entropy_backward", reduces=False)
    return _kernel(objective, site, op, ("cotangent", "sums"), Output("out", dtype))
