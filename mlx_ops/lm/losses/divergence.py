"""The divergence between the predictions of two models."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm.losses import arguments
from mlx_ops.lm.losses.predictions import Predictions, counted
from mlx_ops.ops.checks import DivergenceKind
from mlx_ops.ops.linear_losses.heads import Head, read_module
from mlx_ops.ops.linear_losses.linear import linear_loss
from mlx_ops.ops.losses.divergence import Divergence, checked
from mlx_ops.ops.losses.objective import on_whole_rows
from mlx_ops.ops.scores import Scoring
from mlx_ops.runtime.backends import context_of, under
from mlx_ops.runtime.launch import Named

_OP = "lm.divergence"
_MAX_PADDING = 1024  # Vocabularies are padded to a multiple of this at most.


def _head(side: Predictions, classes: int) -> Head:
    """A side's head, cut to so many classes."""
    head = read_module(side.head)
    assert head is not None
    if head.classes == classes:
        return head
    return head._replace(arrays={name: array[:classes] for name, array in head.arrays.items()})


def _constant(arrays: Named) -> Named:
    return {name: mx.stop_gradient(array) for name, array in arrays.items()}


def _frozen(head: Head) -> Head:
    return head._replace(
        arrays=_constant(head.arrays),
        trained=frozenset(),
        features=lambda hidden: _constant(head.features(hidden)),
    )


def _logits(side: Predictions, classes: int) -> mx.array:
    project: Any = getattr(side.head, "as_linear", side.head)
    logits: mx.array = side.rows if project is None else project(side.rows)
    return logits[..., :classes]


def _values(objective: Divergence, s: Predictions, t: Predictions) -> mx.array:
    classes, context = min(s.classes, t.classes), context_of(None)
    if s.head is None or t.head is None:
        logits = [_logits(s, classes), mx.stop_gradient(_logits(t, classes))]
        return on_whole_rows(context, objective, logits)[0]
    projected = [(s.rows, _head(s, classes)), (t.rows, _frozen(_head(t, classes)))]
    return linear_loss(context, objective, projected, None, training=s.is_training())[0]


def divergence(
    student: nn.Module,
    teacher: nn.Module,
    tokens: mx.array,
    *,
    kind: DivergenceKind = "forward_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Any = None,
    segments: mx.array | None = None,
) -> mx.array:
    """`mlx_ops.divergence(student(tokens), teacher(tokens))`, without the logits of either.

    Each model keeps its own logit scale and cap. If one vocabulary is wider by under 1,024
    classes, as padded ones are, both are cut to the narrower. A larger difference is an error.

    Args:
        student: An mlx-lm model. Neither needs `patch`, except with `segments`.
        teacher: Another, with the same tokenizer. It gets no gradient.
        tokens: Token ids, `(B, T)`.
        kind: As in `mlx_ops.divergence`.
        beta: As in `mlx_ops.divergence`.
        temperature: Divides the logits of both.
        mask: As in `logprobs`.
        segments: As in `logprobs`.

    Returns:
        A float32 array of shape `(B, T - 1)`: the divergence of the predictions of each next
        token, or 0 where that does not count.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> mlx_ops.lm.divergence(model, model, mx.array([[5, 6, 7]]))
        array([[0, 0]], dtype=float32)
    """
    arguments.check_model(_OP, student, "student")
    arguments.check_model(_OP, teacher, "teacher")
    if student is teacher and hasattr(student, arguments.WITHOUT_ADAPTERS):
        raise ValueError(
            f"[{_OP}] the student and the teacher are one model, which is without its adapters "
            "here. Pass copy.copy(model), made before that block, as the one that has them."
        )
    tokens = arguments.batch_of_tokens(_OP, tokens)
    temperature = arguments.temperature(_OP, temperature)
    mask = arguments.counted_targets(_OP, mask, tokens)
    objective = checked(_OP, kind, beta, Scoring(), Scoring())
    if (nothing := mx.zeros(tokens[:, 1:].shape)).size == 0:
        return nothing
    # The teacher goes first, so that its arrays are freed before the student keeps any.
    other = counted(_OP, teacher, tokens, mask, segments, {})
    own = counted(_OP, student, tokens, mask, segments, {}, [other.predictions.rows])
    s, t = own.predictions, other.predictions
    objective = objective._replace(scorings=(s.scoring(temperature), t.scoring(temperature)))
    if abs(s.classes - t.classes) >= _MAX_PADDING:
        raise ValueError(
            f"[{_OP}] the student has {s.classes} classes and the teacher {t.classes}. "
            "They must share a tokenizer."
        )
    values = under(s.policy, _values)(objective, s, t)
    values = mx.where(own.targets == arguments.NO_CLASS, mx.nan, values)
    return own.spread(mx.where(own.targets == arguments.IGNORED, 0, values))
