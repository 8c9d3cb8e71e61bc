"""`patch` and `unpatch`."""

from collections import Counter
from dataclasses import dataclass

import mlx.nn as nn
from mlx_lm.models import gemma2

from mlx_ops.lm import _gemma2
from mlx_ops.lm._loss import fused_head

# A stock class, ours, and what ours does.
_SWAPS: dict[type, tuple[type, str]] = {
    gemma2.Attention: (
        _gemma2.Attention,
        "attention: scale, cap, mask and softmax fused",
    ),
    gemma2.MLP: (_gemma2.MLP, "MLP: geglu"),
    gemma2.GemmaModel: (_gemma2.GemmaModel, "causal mask: named instead of built"),
    gemma2.Model: (_gemma2.Model, "final logits: softcap"),
}
_STOCK = {ours: stock for stock, (ours, _) in _SWAPS.items()}


@dataclass(frozen=True)
class Report:
    """What `patch` did. It is true if anything changed."""

    model: str
    changed: tuple[str, ...]
    unchanged: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.changed)

    def __str__(self) -> str:
        lines = [f"mlx_ops: {'patched' if self else 'changed nothing in'} {self.model}"]
        lines += [f"  changed: {line}" for line in self.changed]
        lines += [f"  unchanged: {line}" for line in self.unchanged]
        return "\n".join(lines)


def _modules(op: str, model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an nn.Module, got {type(model).__name__}.")
    modules: list[nn.Module] = model.modules()
    return modules


def _become(module: nn.Module, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)  # nn.Module's own __setattr__ is for parameters


def patch(model: nn.Module) -> Report:
    """Make this one model use our kernels. No class, module or other model is touched.

    Weights and their names, KV caches, LoRA layers and quantization work as before, whether
    they come before or after the patch.

    Args:
        model: An mlx-lm model. One that has no module that we know is left as it is.

    Returns:
        A report, whose `str` says what changed and what did not.
    """
    modules = _modules("patch", model)
    already = any(type(module) in _STOCK for module in modules)
    counts: Counter[str] = Counter()
    for module in modules:
        if type(module) in _SWAPS:
            ours, what = _SWAPS[type(module)]
            _become(module, ours)
            counts[what] += 1

    if already:
        unchanged = ["modules that were already patched"]
    elif counts:
        unchanged = ["embeddings, projections, norms and RoPE"]
    else:
        unchanged = ["every module: only those of Gemma 2 have a faster form here"]
    way = "works on tiles of its logits" if fused_head(model) else "takes the model's own logits"
    unchanged.append(f"the training loss, which is separate: mlx_ops.lm.loss {way}")
    changed = tuple(what if count == 1 else f"{what} (x{count})" for what, count in counts.items())
    return Report(
        str(getattr(model, "model_type", type(model).__name__)), changed, tuple(unchanged)
    )


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, for a model or any module of it. One that is not patched is left as it is."""
    for module in _modules("unpatch", model):
        if type(module) in _STOCK:
            _become(module, _STOCK[type(module)])
