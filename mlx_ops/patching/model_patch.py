"""`patch` and `unpatch`, and the steps that a library's own `patch` shares with them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import mlx.nn as nn

from mlx_ops.patching import patcher, saved
from mlx_ops.patching.layers import quantized
from mlx_ops.patching.layers.attention import ATTENTION
from mlx_ops.patching.layers.table import HEAD_NORMS, QUANTIZED, TABLE, TOKEN_NORMS
from mlx_ops.patching.levers import model_levers
from mlx_ops.patching.patcher import Patcher, parts_in
from mlx_ops.patching.report import Report
from mlx_ops.patching.subclasses import labels_in
from mlx_ops.patching.table import Parts, Run, Table
from mlx_ops.runtime.backends import backend
from mlx_ops.runtime.internals.random_state import restoring_the_state

SETTINGS = "_mlx_ops_settings"  # a model's attribute, for what a library's `patch` must remember


def check_model(op: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an nn.Module, got {type(model).__name__}.")


def checked_skip(skip: str | Iterable[str], allowed: tuple[str, ...]) -> Parts:
    names = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    if unknown := [name for name in names if name not in allowed]:
        raise ValueError(f"[patch] skip takes names from {allowed}, got {unknown[0]!r}.")
    return Parts(names)


def example_run(inputs: tuple[Any, ...], keywords: Mapping[str, Any]) -> Run | None:
    """The run on the user's example, if there is one. Neither it nor the random state changes."""

    def call(model: nn.Module) -> Any:
        args, options = deepcopy((inputs, keywords))
        with restoring_the_state():
            return model(*args, **options)

    return Run(call, gradients=True) if inputs or keywords else None


def _limits(labels: Collection[str], notes: Mapping[str, str]) -> Iterator[str]:
    """Where the replacements do less than their names suggest."""
    if labels and backend() == "reference":
        yield "no kernel runs on this backend, so expect less memory but no more speed"
        return
    if ATTENTION in labels and backend() == "metal":
        yield "on Metal, attention stays with MLX wherever MLX has a fused kernel for it"
    yield from (note for label, note in notes.items() if label in labels)


def patched(
    model: nn.Module,
    table: Table,
    parts: Parts,
    example: Run | None,
    verify: bool,
    only_kernels: Collection[str] = (),
    limits: Mapping[str, str] = {},
) -> Report:
    """Give the model these parts of a table, and report on that.

    Args:
        model: The model.
        table: What to replace.
        parts: All others become stock.
        example: As from `example_run`.
        verify: As in `patch`.
        only_kernels: The labels of replacements that do nothing on the reference backend.
        limits: A note for each label that needs one.
    """
    earlier = ["it was already patched"] if parts_in(model) else []
    changes, notes = Patcher(model, table, example).patch(parts, verify)
    idle = {TOKEN_NORMS, *only_kernels} if backend() == "reference" else set()
    labels = sorted(changes.keys() - idle - (set() if quantized.is_ours() else {QUANTIZED}))
    changed = [each if changes[each] == 1 else f"{each} (x{changes[each]})" for each in labels]
    return Report(saved.name_of(model), (*changed,), (*earlier, *notes, *_limits(changes, limits)))


def patch(
    model: nn.Module,
    *example_inputs: Any,
    skip: Collection[str] = (),
    verify: bool = True,
    **example_keywords: Any,
) -> Report:
    """Make this one model use our kernels. No class, module or other model is touched.

    Its calls of `mx.fast.scaled_dot_product_attention`, as in `nn.MultiHeadAttention`, then train
    without an array of scores, and also take a `block_mask`. Frozen RMS norms and quantized layers
    use our kernels where those are faster. For mlx-lm and mlx-vlm, `mlx_ops.lm.patch` does more.

    Args:
        model: Any module, which is changed in place. Its weights keep their names.
        *example_inputs: Arguments for one call of the model. Small ones are enough. Without any,
            only the layers of `mlx.nn` are patched, since no other code can be run.
        skip: The parts to have as stock, from `"attention"`, `"norms"` and `"quantized"`.
        verify: Compare values and gradients with and without each part. One that raises, or changes
            a result by more than rounding does, stays stock, with a warning. Whatever this says,
            each kernel is verified just before its first use.
        **example_keywords: More arguments for that call.

    Returns:
        One line that says what changed, and what did not and why. It is false if nothing changed.

    Raises:
        ValueError: The model does not run on the example.

    Example:
        >>> import mlx.nn as nn
        >>> mlx_ops.patch(nn.TransformerEncoder(2, 64, 2)).changed
        ('attention (x2)',)
    """
    check_model("patch", model)
    parts = Parts(TABLE.parts) - checked_skip(skip, TABLE.parts)
    example = example_run(example_inputs, example_keywords)
    limits = dict.fromkeys((HEAD_NORMS, TOKEN_NORMS), "norms gain only in training, when frozen")
    report = patched(model, TABLE, parts, example, verify, (HEAD_NORMS,), limits)
    has_attention = any(ATTENTION in labels_in(type(each)) for each in model.modules())
    if example is None or "attention" not in parts or has_attention:
        return report
    return report.adding(
        "only attention by mx.fast.scaled_dot_product_attention, outside mx.compile, is replaced"
    )


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, `lm.patch` and `lm.fit`, for a model or any module of it.

    Args:
        model: A model or a module, which is changed in place. Any other is left as it is.

    Example:
        >>> import mlx.nn as nn
        >>> _ = mlx_ops.patch(layer := nn.MultiHeadAttention(64, 2))
        >>> mlx_ops.unpatch(layer)
        >>> type(layer) is nn.MultiHeadAttention
        True
    """
    check_model("unpatch", model)
    for module in model.modules():
        vars(module).pop(SETTINGS, None)
        model_levers.remove(module)
    patcher.unpatch(model)
