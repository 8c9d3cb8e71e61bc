"""`linear_cross_entropy`: the projection and the loss together, a tile of logits at a time."""

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops import checks as check
from mlx_ops.ops.checks import Reduction
from mlx_ops.ops.linear_losses.heads import as_head
from mlx_ops.ops.linear_losses.linear import linear_loss
from mlx_ops.ops.losses import rows
from mlx_ops.ops.losses.cross_entropy import checked_objective
from mlx_ops.runtime.backends import StreamOrDevice, context_of


def linear_cross_entropy(
    hidden: mx.array,
    head: mx.array | nn.Module,
    targets: mx.array,
    weights: mx.array | None = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "none",
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
    training: bool = False,
    group: mx.distributed.Group | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`cross_entropy(hidden @ head.T, targets)` without ever holding all the logits.

    A head that is not being differentiated costs no gradient.

    Args:
        hidden: The features, of shape `(..., D)`.
        head: A `(V, D)` array, an `nn.Linear` or `nn.Embedding`, or a quantized or LoRA form.
        targets: Class indices, of shape `hidden.shape[:-1]`.
        weights: As in `cross_entropy`.
        label_smoothing: As in `cross_entropy`.
        reduction: As in `cross_entropy`.
        scale: As in `cross_entropy`.
        softcap: As in `cross_entropy`.
        ignore_index: As in `cross_entropy`.
        z_loss: As in `cross_entropy`.
        training: Says that a gradient will follow, which is then made in the forward pass. That
            saves making the logits again. For a trained head it needs `"sum"` or `"mean"`.
        group: The ranks over which the classes are split evenly, in rank order. `head` is this
            rank's shard, and every rank gets the whole loss and the whole gradient of `hidden`.
        stream: The stream or device to run on.

    Returns:
        The loss, in float32.

    Example:
        >>> hidden, head = mx.zeros((2, 8)), mx.ones((4, 8))
        >>> mlx_ops.linear_cross_entropy(hidden, head, mx.array([1, 3]), reduction="mean")
        array(1.38629, dtype=float32)
    """
    op, context = "linear_cross_entropy", context_of(stream)
    hidden = check.real(op, "hidden", hidden)
    targets, parts = check.array(op, "targets", targets), as_head(op, "head", head, hidden)
    group, ranks = rows.checked_group(op, group)
    scoring, classes = check.scoring(op, scale, softcap), parts.classes * ranks
    objective = checked_objective(op, classes, scoring, label_smoothing, z_loss, ignore_index)
    rows.check_indices(op, targets, hidden.shape[:-1])
    weights = rows.checked_weights(op, weights, reduction, targets.shape)

    with mx.stream(context.stream):
        targets = rows.signed_indices(targets, objective.ignore)
        kept, summed_with = objective.kept(targets), None
        if reduction != "none":
            summed_with = mx.ones(targets.shape) if weights is None else weights
            summed_with = summed_with if kept is None else mx.where(kept, summed_with, 0)
        (loss,) = linear_loss(
            context,
            objective,
            [(rows.without_ignored(hidden, kept), parts)],
            targets,
            training=bool(training),
            group=group,
            weights=summed_with,
        )
        return rows.reduced(loss, kept, weights, reduction)
