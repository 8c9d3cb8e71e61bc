"""The divergences, against mlx-lm's. Needs mlx-lm."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from mlx_lm.tuner.losses import js_div_loss, kl_div_loss

import mlx_ops
from mlx_ops.families.benchmark import Case, in_float32
from mlx_ops.families.linear_losses.benchmarks import linear
from mlx_ops.families.losses.benchmarks import of_logits
from mlx_ops.families.stock import with_backward
from mlx_ops.ops.checks import DivergenceKind

_TOLERANCE = 0.5  # mlx-lm's round the log-probabilities to bfloat16, and then subtract them.


def divergence_cases() -> Iterator[Case]:
    kinds: list[tuple[str, DivergenceKind, Any]] = [
        ("KL", "forward_kl", kl_div_loss),
        ("Jensen-Shannon", "js", js_div_loss),
    ]
    for name, kind, builtin in kinds:
        case = of_logits(name, partial(mlx_ops.divergence, kind=kind), builtin, 2)
        yield case._replace(truth=partial(in_float32, with_backward(builtin)))
        yield linear(
            name,
            lambda h, w, t, _, k=kind: mlx_ops.linear_divergence(h, w, t, w, kind=k, training=True),
            lambda h, w, t, _, loss=builtin: loss(h @ w.T, t @ w.T),
        )._replace(tolerance=_TOLERANCE)
