"""`linear_divergence`: two projections and their divergence, a tile of logits at a time."""

from types import EllipsisType

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops import checks as check
from mlx_ops.ops.checks import DivergenceKind
from mlx_ops.ops.linear_losses.heads import as_head
from mlx_ops.ops.linear_losses.linear import linear_loss
from mlx_ops.ops.losses.divergence import checked
from mlx_ops.ops.losses.rows import check_classes
from mlx_ops.runtime.backends import StreamOrDevice, context_of


def linear_divergence(
    hidden: mx.array,
    head: mx.array | nn.Module,
    teacher_hidden: mx.array,
    teacher_head: mx.array | nn.Module,
    *,
    kind: DivergenceKind = "forward_kl",
    scale: float = 1.0,
    softcap: float | None = None,
    beta: float = 0.5,
    teacher_scale: float | None = None,
    teacher_softcap: float | EllipsisType | None = ...,
    training: bool = False,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`divergence(hidden @ head.T, teacher_hidden @ teacher_head.T)` without all the logits.

    Args:
        hidden: The student's features, of shape `(..., D)`.
        head: The student's head, as in `linear_cross_entropy`.
        teacher_hidden: The teacher's features for the same rows. Their width may differ.
        teacher_head: The teacher's head, over the same classes.
        kind: As in `divergence`.
        scale: As in `divergence`.
        softcap: As in `divergence`.
        beta: As in `divergence`.
        teacher_scale: The teacher's, if it is not `scale`.
        teacher_softcap: The teacher's, if it is not `softcap`. None is no cap.
        training: Says that a gradient will follow. That of `hidden` is then made in the forward
            pass, which saves making the logits again if `head` is frozen.
        stream: The stream or device to run on.

    Returns:
        The divergence of each row in nats, in float32.

    Example:
        >>> hidden, head = mx.ones((1, 1)), mx.array([[0.0], [0.0]])
        >>> mlx_ops.linear_divergence(hidden, head, hidden, mx.array([[0.0], [-99.0]]))
        array([0.693147], dtype=float32)
    """
    op, context = "linear_divergence", context_of(stream)
    hidden = check.real(op, "hidden", hidden)
    teacher_hidden = check.real(op, "teacher_hidden", teacher_hidden)
    student = as_head(op, "head", head, hidden)
    teacher = as_head(op, "teacher_head", teacher_head, teacher_hidden)
    if hidden.shape[:-1] != teacher_hidden.shape[:-1]:
        raise ValueError(
            f"[{op}] hidden and teacher_hidden must have the same rows, "
            f"got {hidden.shape} and {teacher_hidden.shape}."
        )
    if check_classes(op, student.classes) != teacher.classes:
        raise ValueError(
            f"[{op}] head and teacher_head must have the same classes, "
            f"got {student.classes} and {teacher.classes}."
        )
    scoring = theirs = check.scoring(op, scale, softcap)
    if teacher_scale is not None:
        theirs = theirs._replace(scale=check.scale(op, teacher_scale, "teacher_scale"))
    if teacher_softcap is not ...:
        theirs = theirs._replace(cap=check.softcap(op, teacher_softcap, "teacher_softcap"))
    objective = checked(op, kind, beta, scoring, theirs)
    with mx.stream(context.stream):
        projected = [(hidden, student), (teacher_hidden, teacher)]
        return linear_loss(context, objective, projected, None, training=bool(training))[0]
