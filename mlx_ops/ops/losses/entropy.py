"""`entropy`. It shares the reference and the kernels of cross entropy, in `likelihood.py`."""

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.losses.likelihood import Likelihood
from mlx_ops.ops.losses.objective import on_whole_rows
from mlx_ops.ops.losses.rows import check_classes, classes_last
from mlx_ops.runtime.backends import StreamOrDevice, context_of


def entropy(
    logits: mx.array,
    axis: int = -1,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`-sum(p * log(p))`, where `p` is the softmax of `logits` after any scale and softcap.

    Args:
        logits: The unnormalised scores. One of -inf has probability 0, and adds 0.
        axis: The axis of the classes.
        scale: Multiplies the logits; the inverse of a temperature.
        softcap: Bounds the scaled logits by `softcap * tanh(z / softcap)`.
        stream: The stream or device to run on.

    Returns:
        The entropy of each row in nats, in float32.

    Example:
        >>> mlx_ops.entropy(mx.array([[0.0, 0.0, -mx.inf]]))
        array([0.693147], dtype=float32)
    """
    op, context = "entropy", context_of(stream)
    logits = check.real(op, "logits", logits)
    axis, scoring = check.axis(op, axis, logits.ndim), check.scoring(op, scale, softcap)
    objective = Likelihood(check_classes(op, logits.shape[axis]), scoring, entropy=True)
    with mx.stream(context.stream):
        return on_whole_rows(context, objective, [classes_last(logits, axis)])[1]
