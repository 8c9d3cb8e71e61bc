"""The objective behind cross entropy, entropy and log-probabilities.

Its kernels are in `kernels/losses/cross_entropy.h` and `cross_entropy_step.h`.
"""

import math
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops.losses.objective import Tile, field, logits_gradient, shifted_moment, weighted
from mlx_ops.ops.rows.kernel import Output, RowKernel
from mlx_ops.ops.rows.program import RowOp
from mlx_ops.ops.scores import Scoring, max_and_sum, scores, widen
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays

# Probabilities are multiplied by this before a matmul, so that small ones survive in float16.
GAIN = 64.0


class Sums(NamedTuple):
    """One value of each for every row. Kernels keep them packed along a last axis.

    Attributes:
        max: The largest score, which carries no gradient.
        sum: The sum of `exp(score - max)`.
        target_score: The target's score, or the mean score under the target's probabilities.
        score_sum: The sum of the scores, for label smoothing.
        moment: The sum of `exp(score - max) * (score - max)`, for the entropy.
    """

    max: mx.array
    sum: mx.array
    target_score: mx.array
    score_sum: mx.array
    moment: mx.array

    @staticmethod
    def unpack(packed: mx.array) -> "Sums":
        return Sums(*(field(packed, i) for i in range(SUMS)))


SUMS = len(Sums._fields)


class Likelihood(NamedTuple):
    """The cross entropy of each row, and optionally its entropy. See `Objective`.

    Without targets, the first result is the logsumexp.
    """

    classes: int
    scoring: Scoring
    ignore: int | None = None
    smoothing: float = 0.0
    z_loss: float = 0.0
    soft: bool = False  # whether the targets are probabilities
    entropy: bool = False  # whether that is a second result; not with `smoothing` or `soft`

    @property
    def passes(self) -> int:
        return 1

    def kept(self, targets: mx.array) -> mx.array | None:
        """Which rows count, or None if all do."""
        if self.ignore is None:
            return None
        return mx.not_equal(targets.astype(mx.int64), mx.array(self.ignore, mx.int64))

    def nan_if_invalid(self, targets: mx.array) -> mx.array:
        """NaN for each target that is neither a class nor ignored, and 1 for any other."""
        labels = mx.stop_gradient(targets).astype(mx.int64)
        invalid, kept = (labels < 0) | (labels >= self.classes), self.kept(labels)
        return mx.where(invalid if kept is None else invalid & kept, math.nan, 1.0)

    def _on_kernels(self, context: Context, tile: Tile) -> bool:
        floats = tile.logits + (tile.targets if self.soft else [])
        return context.has_kernels(*(array.dtype for array in floats))

    def _run(self, context: Context, role: str, tile: Tile, **rows: mx.array) -> Arrays:
        names = ("x", "y" if self.soft else "targets")
        arrays = dict(zip(names, tile.logits + tile.targets, strict=False)) | rows
        inputs = tuple([(name, array.dtype) for name, array in arrays.items()])
        kernel = cached(_kernel, context, self, role, inputs, tile.first)
        return list(kernel(arrays).values())

    def loss_and_sums(self, context: Context, tile: Tile) -> Arrays:
        """The forward kernel's results. Its loss is right only if the tile has every class."""
        return self._run(context, "forward", tile)

    def step(self, context: Context, tile: Tile, earlier: mx.array | None) -> Arrays:
        """One online step: the tile's probabilities, the running sums, and the correction."""
        return self._run(context, "step", tile, **({} if earlier is None else {"earlier": earlier}))

    def sums(self, context: Context | None, tile: Tile, earlier: mx.array | None) -> mx.array:
        if context is not None and self._on_kernels(context, tile):
            return self.loss_and_sums(context, tile)[1]
        (logits,), indices = tile.logits, [] if self.soft else tile.targets
        for targets in indices:
            if (kept := self.kept(targets)) is not None:
                logits = mx.where(kept[..., None], logits, 0)
            logits = logits * self.nan_if_invalid(targets)[..., None]
        z = scores(logits, None, self.scoring)
        row_max, total = max_and_sum(z, (-1,))
        target_score = score_sum = moment = 0 * row_max  # Zeros would fix the shape of an export.
        if self.soft:
            p = widen(tile.targets[0])
            target_score = mx.sum(p * mx.where((p == 0) & mx.isinf(z), 0, z), -1, keepdims=True)
        elif indices:
            columns, here = columns_in(tile, indices[0][..., None])
            target_score = mx.where(here, mx.take_along_axis(z, columns, -1), 0)
        if self.smoothing:
            score_sum = mx.sum(z, -1, keepdims=True)
        if self.entropy:
            moment = mx.sum(weighted(mx.exp(z - row_max), z - row_max), -1, keepdims=True)
        return mx.concatenate([row_max, total, target_score, score_sum, moment], -1)

    def merged(self, stacked: mx.array, earlier: mx.array | None) -> mx.array:
        each = Sums.unpack(stacked)
        row_max = mx.stop_gradient(mx.max(each.max, 0))
        shift = mx.stop_gradient(each.max - row_max)
        correction, moment = mx.exp(shift), each.moment
        if self.entropy:
            moment = shifted_moment(moment, each.sum, shift, correction)
        terms = mx.stack([each.sum * correction, each.target_score, each.score_sum, moment], -1)
        return mx.concatenate([row_max[..., None], mx.sum(terms, 0)], -1)

    def results(self, sums: mx.array, targets: Arrays) -> Arrays:
        s, kept = Sums.unpack(sums), self.kept(targets[0]) if targets else None
        total = s.sum if kept is None else mx.where(kept, s.sum, 1)
        log_sum = mx.log(total)
        loss = (1 - self.smoothing) * (s.max - s.target_score) + log_sum
        if self.smoothing:
            loss = loss + self.smoothing * (s.max - s.score_sum / self.classes)
        if self.z_loss:
            loss = loss + self.z_loss * mx.square(s.max + log_sum)
        found = [loss, log_sum - s.moment / total] if self.entropy else [loss]
        return [(a if kept is None else mx.where(kept, a, 0)).astype(mx.float32) for a in found]

    def gradient(
        self, context: Context, tile: Tile, side: int, cotangents: Arrays, sums: mx.array
    ) -> mx.array:
        if self._on_kernels(context, tile):
            named = dict(zip(("cotangent", "entropy_cotangent"), cotangents, strict=False))
            return self._run(context, "backward", tile, sums=sums, **named)[0]
        # Only tiles come here, and their targets are never probabilities.
        (logits,), s = tile.logits, Sums.unpack(sums[..., None, :])
        g = [widen(cotangent)[..., None] for cotangent in cotangents]
        shifted = scores(logits, None, self.scoring) - s.max
        p = mx.exp(shifted) / s.sum
        factor = 1 + 2 * self.z_loss * (s.max + mx.log(s.sum))
        dscores = g[0] * (p * factor - self.smoothing / self.classes)
        if self.entropy:
            dscores = dscores - g[1] * weighted(p, shifted - s.moment / s.sum)
        for targets in tile.targets:
            columns, here = columns_in(tile, targets[..., None])
            one_hot = here & (columns == mx.arange(logits.shape[-1]))
            dscores = dscores - mx.where(one_hot, g[0] * (1 - self.smoothing), 0)
            dscores = dscores * self.nan_if_invalid(targets)[..., None]
            if (kept := self.kept(targets)) is not None:
                dscores = mx.where(kept[..., None], dscores, 0)
        return logits_gradient(logits, self.scoring, dscores)


def columns_in(tile: Tile, targets: mx.array) -> tuple[mx.array, mx.array]:
    """The column of each target, or 0 if it is not in the tile, and whether it is."""
    # As a scalar, `first` would be built into mx.compile's code, anew for each tile.
    columns = mx.stop_gradient(targets).astype(mx.int64) - mx.array([tile.first], mx.int64)
    here = (columns >= 0) & (columns < tile.logits[0].shape[-1])
    return mx.where(here, columns, 0), here


def corrected_sum(
    context: Context, total: mx.array | None, correction: mx.array, part: mx.array
) -> mx.array:
    """`total * correction + part` in float32, with the correction of a `step`."""
    if total is None or part.size == 0:
        return part.astype(mx.float32)
    kernel = cached(_corrected_sum, context, part.dtype)
    return kernel({"x": part, "y": total, "correction": correction})["out"]


def _corrected_sum(context: Context, dtype: mx.Dtype) -> RowKernel:
    op = RowOp("corrected_sum", "losses/cross_entropy_step.h", "CorrectedSum", 0)
    inputs = {"x": dtype, "y": mx.float32, "correction": mx.float32}
    return RowKernel(context, op, inputs, [Output("out", mx.float32)], Scoring())


def _kernel(
    context: Context,
    objective: Likelihood,
    role: str,
    inputs: tuple[tuple[str, mx.Dtype], ...],
    first: int,
) -> RowKernel:
    o, file = objective, "losses/cross_entropy.h"
    optional = ("targets", "entropy_cotangent", "earlier")
    out, sums = Output("out", inputs[0][1]), Output("sums", mx.float32, (SUMS,))
    online, floats = ("OnlineEntropy", 3) if o.entropy else ("OnlineSoftmax", 2)
    if o.soft or o.smoothing:
        online, floats = f"OnlineSoftmaxAndScores<{int(o.soft)}>", 4
    if role == "forward":
        op = RowOp("cross_entropy", file, f"CrossEntropy<Config, {online}>", floats, optional, True)
        outputs = [Output("loss", mx.float32), sums]
    elif role == "backward":
        struct = f"CrossEntropyBackward<{int(o.soft)}, {int(o.entropy)}>"
        op, outputs = RowOp("cross_entropy_backward", file, struct, 0, optional, True), [out]
    else:
        struct = f"CrossEntropyStep<{online}, Config, {int(o.scoring.cap is not None)}>"
        op = RowOp("cross_entropy_step", "losses/cross_entropy_step.h", struct, floats, optional)
        outputs = [out, sums, Output("correction", mx.float32)]
    settings: dict[str, Any] = {
        "smoothing": o.smoothing,
        "z_loss": o.z_loss,
        "gain": GAIN,
        "classes": o.classes,
        "first_class": first,
        "ignores": o.ignore is not None,
        "ignore_index": o.ignore or 0,
    }
    return RowKernel(context, op, dict(inputs), outputs, o.scoring, **settings)
