"""`linear_logprobs`: log-probabilities of chosen classes, a tile of logits at a time."""

from typing import Literal, NamedTuple, overload

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops import checks as check
from mlx_ops.ops.linear_losses.heads import as_head
from mlx_ops.ops.linear_losses.linear import linear_loss
from mlx_ops.ops.losses import rows
from mlx_ops.ops.losses.likelihood import SUMS, Likelihood, Sums, columns_in
from mlx_ops.ops.losses.objective import Tile, logits_gradient
from mlx_ops.ops.scores import Scoring, scores, widen
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.launch import Arrays


@overload
def linear_logprobs(
    hidden: mx.array,
    head: mx.array | nn.Module,
    targets: mx.array,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    return_entropy: Literal[False] = False,
    training: bool = False,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
) -> mx.array: ...


@overload
def linear_logprobs(
    hidden: mx.array,
    head: mx.array | nn.Module,
    targets: mx.array,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    return_entropy: Literal[True],
    training: bool = False,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
) -> tuple[mx.array, mx.array]: ...


def linear_logprobs(
    hidden: mx.array,
    head: mx.array | nn.Module,
    targets: mx.array,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    return_entropy: bool = False,
    training: bool = False,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
) -> mx.array | tuple[mx.array, mx.array]:
    """`log_softmax(hidden @ head.T)` at `targets`, without ever holding all the logits.

    Args:
        hidden: The features, of shape `(..., D)`.
        head: As in `linear_cross_entropy`.
        targets: Class indices, of shape `hidden.shape[:-1]`, or with one more axis for several
            classes a row. An index outside the classes gives NaN.
        scale: Multiplies the logits; the inverse of a temperature.
        softcap: Bounds the scaled logits by `softcap * tanh(z / softcap)`.
        ignore_index: A target with this value gives 0 and no gradient. So does the entropy of a
            row that has no other.
        return_entropy: Also return the entropy of each row.
        training: Says that a gradient will follow. With one class a row, that of `hidden` is then
            made in the forward pass. This saves making the logits again if the head is frozen and
            the entropy is not differentiated.
        group: As in `linear_cross_entropy`.
        stream: The stream or device to run on.

    Returns:
        The log-probabilities in the shape of `targets`, in float32. With `return_entropy`, those
        and the entropies.

    Example:
        >>> hidden, head = mx.zeros((2, 8)), mx.ones((4, 8))
        >>> mlx_ops.linear_logprobs(hidden, head, mx.array([1, 3]))
        array([-1.38629, -1.38629], dtype=float32)
    """
    op, context = "linear_logprobs", context_of(stream)
    hidden = check.real(op, "hidden", hidden)
    targets, parts = check.array(op, "targets", targets), as_head(op, "head", head, hidden)
    several = targets.ndim == hidden.ndim
    rows.check_indices(op, targets, hidden.shape[:-1] + targets.shape[-1:] * several)
    group, ranks = rows.checked_group(op, group)
    objective = Likelihood(
        rows.check_classes(op, parts.classes * ranks),
        check.scoring(op, scale, softcap),
        rows.checked_ignore_index(op, ignore_index),
        entropy=bool(return_entropy),
    )
    with mx.stream(context.stream):
        shape, targets = targets.shape, rows.signed_indices(targets, objective.ignore)
        if several and shape[-1] == 1:
            targets, several = targets.squeeze(-1), False
        kept = objective.kept(targets)
        kept = mx.any(kept, -1) if several and kept is not None else kept
        losses, *entropy = linear_loss(
            context,
            _SeveralTargets(objective) if several else objective,
            [(rows.without_ignored(hidden, kept), parts)],
            targets,
            training=bool(training) and not several,
            group=group,
        )
        logprobs = 0 - (losses if losses.ndim == len(shape) else losses[..., None])
    return (logprobs, entropy[0]) if return_entropy else logprobs


class _SeveralTargets(NamedTuple):
    """The objective `one`, with a loss for each of a row's targets.

    A row's sums are those of `one`, followed by the score of each target.
    """

    one: Likelihood

    @property
    def scoring(self) -> Scoring:
        return self.one.scoring

    @property
    def passes(self) -> int:
        return 1

    def sums(self, context: Context | None, tile: Tile, earlier: mx.array | None) -> mx.array:
        sums = self.one.sums(context, tile._replace(targets=[]), None)
        columns, here = columns_in(tile, tile.targets[0])
        chosen = scores(mx.take_along_axis(tile.logits[0], columns, -1), None, self.scoring)
        return mx.concatenate([sums, mx.where(here, chosen, 0).astype(sums.dtype)], -1)

    def merged(self, stacked: mx.array, earlier: mx.array | None) -> mx.array:
        sums = self.one.merged(stacked[..., :SUMS], None)
        return mx.concatenate([sums, mx.sum(stacked[..., SUMS:], 0)], -1)

    def _counted(self, targets: mx.array, per_target: mx.array, per_row: Arrays) -> Arrays:
        """Results or cotangents, with 0 for what is ignored and NaN for an invalid target."""
        per_target = per_target * self.one.nan_if_invalid(targets)
        if (kept := self.one.kept(targets)) is None:
            return [per_target, *per_row]
        return [mx.where(kept, per_target, 0), *(mx.where(kept.any(-1), a, 0) for a in per_row)]

    def results(self, sums: mx.array, targets: Arrays) -> Arrays:
        s = Sums.unpack(sums[..., None, :SUMS])
        losses = ((s.max - sums[..., SUMS:]) + mx.log(s.sum)).astype(mx.float32)
        return self._counted(targets[0], losses, self.one.results(sums[..., :SUMS], [])[1:])

    def gradient(
        self, context: Context, tile: Tile, side: int, cotangents: Arrays, sums: mx.array
    ) -> mx.array:
        each, *more = self._counted(tile.targets[0], cotangents[0], cotangents[1:])
        # A target's two terms may cancel, so they are rounded only once they are added.
        dtype = tile.logits[0].dtype
        logits = tile.logits[0].astype(mx.result_type(dtype, mx.float32))
        plain, total = Tile([logits], [], tile.first), mx.sum(each, -1)
        gradient = self.one.gradient(context, plain, 0, [total, *more], sums[..., :SUMS])
        columns, here = columns_in(tile, tile.targets[0])
        chosen = mx.take_along_axis(logits, columns, -1)
        dchosen = logits_gradient(chosen, self.scoring, widen(mx.where(here, each, 0)))
        return gradient.at[mx.arange(len(logits))[:, None], columns].subtract(dchosen).astype(dtype)
