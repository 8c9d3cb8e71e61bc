"""`patch` and `unpatch`."""

from collections import Counter
from dataclasses import dataclass

import mlx.nn as nn
from mlx_lm.models import gemma2, gemma3_text, switch_layers
from mlx_lm.tuner import lora

from mlx_ops.lm import _gemma2, _lora, _rebind
from mlx_ops.lm._activations import Gemma3MLP
from mlx_ops.lm._head import find_head

# A stock class, the adapter that takes its place, and what that changes.
_ADAPTERS: dict[type, tuple[type, str]] = {
    gemma2.Attention: (_gemma2.Attention, _rebind.ATTENTION),
    gemma2.GemmaModel: (_gemma2.GemmaModel, _rebind.MASKS),
    gemma2.MLP: (_gemma2.MLP, "geglu"),
    gemma3_text.MLP: (Gemma3MLP, "geglu"),
    gemma2.Model: (_gemma2.Model, "final softcap"),
    lora.LoRALinear: (_lora.LoRALinear, "LoRA"),
}
_ADAPTED = {ours: stock for stock, (ours, _) in _ADAPTERS.items()}


@dataclass(frozen=True)
class Report:
    """What `patch` did. It is true if anything changed."""

    model: str
    changed: tuple[str, ...]
    unchanged: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.changed)

    def __str__(self) -> str:
        changed = f"patched {self.model}: {', '.join(self.changed)}"
        start = changed if self else f"changed nothing in {self.model}"
        return "; ".join((f"mlx_ops: {start}", *self.unchanged))


def _modules(op: str, model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an nn.Module, got {type(model).__name__}.")
    modules: list[nn.Module] = model.modules()
    return modules


def _become(module: nn.Module, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)  # nn.Module's own __setattr__ is for parameters


def _stock_of(cls: type) -> type | None:
    return _ADAPTED.get(cls) or _rebind.stock_of(cls)


def _ours(cls: type) -> tuple[type, list[str]]:
    """The class that takes the place of a stock one, and what it changes."""
    if cls in _ADAPTERS:
        return _ADAPTERS[cls][0], [_ADAPTERS[cls][1]]
    if cls is switch_layers.SwiGLU:  # All mixtures of experts share one, as a default argument.
        return cls, []
    return _rebind.patched(cls), sorted(_rebind.uses(cls))


def patch(model: nn.Module) -> Report:
    """Make this one model use our kernels. No class, module or other model is touched.

    Weights and their names, KV caches, LoRA layers, quantization and gradient checkpointing work
    as before, whether they come before or after the patch. LoRA layers get faster only if they
    are there by then, so patch again after adding them.

    Args:
        model: An mlx-lm model of any architecture.

    Returns:
        A report, whose `str` is one line that says what changed, and what `loss` will do.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> mlx_ops.lm.patch(model).changed
        ('attention', 'masks', 'swiglu')
    """
    modules = _modules("patch", model)
    stock = [module for module in modules if not _stock_of(type(module))]
    counts: Counter[str] = Counter()
    for module in stock:
        ours, changes = _ours(type(module))
        _become(module, ours)
        counts.update(changes)

    notes = ["it was already patched"] if len(stock) < len(modules) else []
    head, reason = find_head(model)
    notes.append(
        "lm.loss needs no logits" if head else f"lm.loss takes its own logits, as {reason}"
    )
    changed = [what if n == 1 else f"{what} (x{n})" for what, n in sorted(counts.items())]
    name = str(getattr(model, "model_type", type(model).__name__))
    return Report(name, tuple(changed), tuple(notes))


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, for a model or any module of it. One that is not patched is left as it is.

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
    for module in _modules("unpatch", model):
        _become(module, _stock_of(type(module)) or type(module))
