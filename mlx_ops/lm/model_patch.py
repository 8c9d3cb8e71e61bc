"""`lm.patch`: `mlx_ops.patch` with the table of mlx-lm and mlx-vlm."""

from collections.abc import Collection
from typing import Any, NamedTuple

import mlx.nn as nn

import mlx_ops
from mlx_ops.lm.layers import table
from mlx_ops.lm.layers.table import PARTS, TABLE
from mlx_ops.lm.losses.head import find_head
from mlx_ops.patching import saved
from mlx_ops.patching.model_patch import SETTINGS, check_model, checked_skip, example_run, patched
from mlx_ops.patching.patcher import Patcher, parts_in
from mlx_ops.patching.report import Report
from mlx_ops.patching.table import Parts, Run

LOSS = "loss"  # It changes no module, but `skip` can name it as it does the parts that do.
SKIPPABLE = (*PARTS, LOSS)
PACKING_PARTS = Parts(["attention", "recurrent"])


class _Settings(NamedTuple):
    """What a model remembers of its patch.

    Attributes:
        deferred: The parts that it gets once it is packed.
        skips_loss: Whether its losses go without our kernels.
    """

    deferred: Parts = Parts()
    skips_loss: bool = False


def _settings(model: Any) -> _Settings:
    found: _Settings = getattr(model, "__dict__", {}).get(SETTINGS, _Settings())
    return found


def skips_loss(model: Any) -> bool:
    """Of a vision-language model, only the language model may have been patched."""
    return any(_settings(m).skips_loss for m in (model, getattr(model, "language_model", None)))


def patch(
    model: nn.Module,
    *example_inputs: Any,
    skip: Collection[str] = (),
    verify: bool = True,
    **example_keywords: Any,
) -> Report:
    """Make this one model use our kernels. No class, module or other model is touched.

    Weights and their names, KV caches, LoRA layers, quantization and gradient checkpointing work
    as before, whether they come before or after the patch. LoRA layers get faster only if they
    are there by then, so patch again after adding them. Parts that `python -m mlx_ops.lm compare
    --save` found slower for this model on this device stay stock.

    Args:
        model: A model of mlx-lm or of mlx-vlm, of any architecture.
        *example_inputs: Arguments for one call of the model. They are needed only for what a few
            tokens do not reach, such as a vision tower.
        skip: The parts to have as stock, from `"attention"`, `"activations"`, `"adapters"`,
            `"quantized"`, `"experts"` and `"recurrent"`. With `"loss"`, `loss` and the other
            functions of this module use MLX's ops in place of our loss kernels.
        verify: Run a few tokens, and any example, with and without each part. One that raises, or
            changes a result by more than rounding does, stays stock, with a warning. Whatever this
            says, each kernel is verified just before its first use.
        **example_keywords: More arguments for that call.

    Returns:
        One line that says what changed, and what `loss` will do. It is false if nothing changed.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> mlx_ops.lm.patch(model, skip=["activations"]).changed
        ('attention', 'masks')
    """
    check_model("patch", model)
    skipped, example = checked_skip(skip, SKIPPABLE), example_run(example_inputs, example_keywords)
    return patch_parts(model, skipped, saved.losing_parts(model), verify, example)


def patch_parts(
    model: nn.Module, skip: Parts, losing: Collection[str], verify: bool, example: Run | None = None
) -> Report:
    """`patch`, for a caller that decides which of the saved results apply."""
    limits = {"swiglu": "swiglu gains only in training"}
    if mlx_ops.backend() == "metal":
        limits[table.GATED_DELTA] = (
            "on Metal, mlx-lm's kernel keeps the gated delta rule in prefill"
        )
    parts = Parts(PARTS) - skip - Parts(losing)
    only_kernels = table.LORA, table.DORA, table.EXPERTS
    report = patched(model, TABLE, parts, example, verify, only_kernels, limits)
    deferred = PACKING_PARTS.intersection(losing) - skip
    vars(model)[SETTINGS] = _Settings(deferred, LOSS in skip)
    notes = [
        f"{part} stays stock{' until rows are packed' * (part in deferred)}, "
        "as compare found it slower here"
        for part in losing
    ]
    notes += ["the losses use no kernel of ours"] * (LOSS in skip)
    head, reason = find_head(model)
    loss = "lm.loss needs no logits" if head else f"lm.loss takes its own logits, as {reason}"
    return report.adding(*notes, loss)


def has_been_patched(model: nn.Module) -> bool:
    """Whether `patch` has seen the model or its language model, even if it skipped every part."""
    return any(SETTINGS in vars(module) for module in model.modules())


def prepare_for_packing(model: nn.Module) -> None:
    """Add the parts that packing needs, if `patch` left them out only for their speed."""
    if deferred := (settings := _settings(model)).deferred:
        vars(model)[SETTINGS] = settings._replace(deferred=Parts())
        # `compare` has verified them on this device, and in a compiled step nothing could.
        Patcher(model, TABLE).patch(parts_in(model) | deferred, verify=False)
