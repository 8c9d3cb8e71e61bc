"""`patch` and `unpatch`."""

from collections.abc import Collection, Iterable

import mlx.nn as nn

import mlx_ops
from mlx_ops.lm.layers import quantized, table
from mlx_ops.lm.layers.table import PARTS, TABLE
from mlx_ops.lm.losses import levers
from mlx_ops.lm.losses.head import find_head
from mlx_ops.patching import patcher, saved
from mlx_ops.patching.patcher import Patcher, parts_in
from mlx_ops.patching.report import Report
from mlx_ops.patching.table import Parts

LOSS = "loss"  # It changes no module, but `skip` can name it as it does the parts that do.
SKIPPABLE = (*PARTS, LOSS)
PACKING_PARTS = Parts(["attention", "recurrent"])
SKIPS_LOSS = "_mlx_ops_skips_loss"  # an attribute of a model whose patch skips the loss kernels
_DEFERRED = "_mlx_ops_deferred"  # a model's attribute: the parts that it gets once it is packed


def _check_model(op: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an nn.Module, got {type(model).__name__}.")


def _checked(skip: str | Iterable[str]) -> Parts:
    names = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    if unknown := [name for name in names if name not in SKIPPABLE]:
        raise ValueError(f"[patch] skip takes names from {SKIPPABLE}, got {unknown[0]!r}.")
    return Parts(names)


def _idle_labels() -> set[str]:
    """The replacements that run mlx-lm's own code on this backend."""
    only_kernels = {table.LORA, table.DORA, table.EXPERTS, table.TOKEN_NORMS}
    idle = only_kernels if mlx_ops.backend() == "reference" else set()
    return idle if quantized.is_ours() else idle | {table.QUANTIZED}


def _limits(labels: Collection[str]) -> Iterable[str]:
    """Where the replacements do less than their names suggest."""
    backend = mlx_ops.backend()
    if labels and backend == "reference":
        yield "no kernel runs on this backend, so expect less memory but no more speed"
        return
    if table.ATTENTION in labels and backend == "metal":
        yield "on Metal, attention stays with MLX wherever MLX has a fused kernel for it"
    if table.GATED_DELTA in labels and backend == "metal":
        yield "on Metal, mlx-lm's kernel keeps the gated delta rule in prefill"
    if "swiglu" in labels:
        yield "swiglu gains only in training"


def patch(model: nn.Module, *, skip: Collection[str] = (), verify: bool = True) -> Report:
    """Make this one model use our kernels. No class, module or other model is touched.

    Weights and their names, KV caches, LoRA layers, quantization and gradient checkpointing work
    as before, whether they come before or after the patch. LoRA layers get faster only if they
    are there by then, so patch again after adding them. Parts that `python -m mlx_ops.lm compare
    --save` found slower for this model on this device stay stock.

    Args:
        model: An mlx-lm model of any architecture, or the language model of an mlx-vlm one.
        skip: The parts to have as stock, from `"attention"`, `"activations"`, `"adapters"`,
            `"quantized"`, `"experts"` and `"recurrent"`. With `"loss"`, `loss` and the other
            functions of this module use MLX's ops in place of our loss kernels.
        verify: Run a few tokens through the model with and without each part. One that raises, or
            changes a result by more than rounding does, stays stock, with a warning. Whatever this
            says, each kernel is verified just before its first use.

    Returns:
        One line that says what changed, and what `loss` will do. It is false if nothing changed.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> mlx_ops.lm.patch(model, skip=["activations"]).changed
        ('attention', 'masks')
    """
    _check_model("patch", model)
    return patch_parts(model, _checked(skip), saved.losing_parts(model), verify)


def patch_parts(model: nn.Module, skip: Parts, losing: Collection[str], verify: bool) -> Report:
    """`patch`, for a caller that decides which of the saved results apply."""
    earlier = ["it was already patched"] if parts_in(model) else []
    vars(model)[_DEFERRED] = deferred = PACKING_PARTS.intersection(losing) - skip
    earlier += [
        f"{part} stays stock{' until rows are packed' * (part in deferred)}, "
        "as compare found it slower here"
        for part in losing
    ]
    vars(model).pop(SKIPS_LOSS, None)
    if LOSS in skip:
        vars(model)[SKIPS_LOSS] = True
        earlier.append("the losses use no kernel of ours")
    changes, notes = Patcher(model, TABLE).patch(Parts(PARTS) - skip - Parts(losing), verify)
    labels, (head, reason) = sorted(changes.keys() - _idle_labels()), find_head(model)
    changed = [each if changes[each] == 1 else f"{each} (x{changes[each]})" for each in labels]
    loss = "lm.loss needs no logits" if head else f"lm.loss takes its own logits, as {reason}"
    return Report(saved.name_of(model), tuple(changed), (*earlier, *notes, *_limits(changes), loss))


def has_been_patched(model: nn.Module) -> bool:
    """Whether `patch` has seen the model, even if it skipped every part."""
    return _DEFERRED in vars(model) or bool(parts_in(model))


def prepare_for_packing(model: nn.Module) -> None:
    """Add the parts that packing needs, if `patch` left them out only for their speed."""
    if deferred := vars(model).pop(_DEFERRED, None):
        # `compare` has verified them on this device, and in a compiled step nothing could.
        Patcher(model, TABLE).patch(parts_in(model) | deferred, verify=False)


def unpatch(model: nn.Module) -> None:
    """Undo `patch` and `fit`, for a model or any module of it. Any other is left as it is.

    Args:
        model: A model or a module, which is changed in place.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> _ = mlx_ops.lm.patch(model)
        >>> mlx_ops.lm.unpatch(model)
        >>> type(model.layers[0].self_attn) is llama.Attention
        True
    """
    _check_model("unpatch", model)
    for name in (_DEFERRED, SKIPS_LOSS):
        vars(model).pop(name, None)
    levers.remove(model)
    patcher.unpatch(model)
