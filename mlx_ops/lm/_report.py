"""The line in which `patch` says what it did."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import mlx.nn as nn

import mlx_ops
from mlx_ops.lm import _quantized
from mlx_ops.lm._head import find_head
from mlx_ops.lm._saved import name_of
from mlx_ops.lm._table import ATTENTION, DORA, EXPERTS, GATED_DELTA, LORA, QUANTIZED, UNREPORTED


class Report(str):
    """What `patch` did, as one line. It is true if anything changed.

    Attributes:
        model: The model's type.
        changed: What was replaced, with a count if there are several.
        unchanged: The notes that follow.
    """

    model: str
    changed: tuple[str, ...]
    unchanged: tuple[str, ...]

    def __new__(cls, model: str, changed: tuple[str, ...], unchanged: tuple[str, ...]) -> "Report":
        start = (
            f"patched {model}: {', '.join(changed)}" if changed else f"changed nothing in {model}"
        )
        report = super().__new__(cls, "; ".join((f"mlx_ops: {start}", *unchanged)))
        report.model, report.changed, report.unchanged = model, changed, unchanged
        return report

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.model, self.changed, self.unchanged

    def __bool__(self) -> bool:
        return bool(self.changed)


def _limits(changes: list[tuple[str, nn.Module]]) -> Iterable[str]:
    """Where the replacements do less than their names suggest."""
    labels, backend = {label for label, _ in changes}, mlx_ops.backend()
    if labels and backend == "reference":
        yield "no kernel runs on this backend, so expect less memory but no more speed"
        return
    if ATTENTION in labels and backend == "metal":
        yield "on Metal, attention stays with MLX wherever MLX has a fused kernel for it"
    if GATED_DELTA in labels and backend == "metal":
        yield "on Metal, the gated delta rule stays with MLX or mlx-lm where they have a kernel"
    if "swiglu" in labels:
        yield "swiglu gains only in training"


def report(model: nn.Module, changes: list[tuple[str, nn.Module]], notes: list[str]) -> Report:
    """`changes` has the label and the module of each replacement."""
    counts = Counter(label for label, _ in changes if label not in UNREPORTED)
    if mlx_ops.backend() == "reference":
        del counts[LORA], counts[DORA], counts[EXPERTS]  # Without kernels, ours are mlx-lm's.
    if not _quantized.is_ours():
        del counts[QUANTIZED]
    head, reason = find_head(model)
    loss = "lm.loss needs no logits" if head else f"lm.loss takes its own logits, as {reason}"
    changed = [what if n == 1 else f"{what} (x{n})" for what, n in sorted(counts.items())]
    return Report(name_of(model), tuple(changed), (*notes, *_limits(changes), loss))
