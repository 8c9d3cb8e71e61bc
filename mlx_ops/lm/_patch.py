"""`patch` and `unpatch`."""

import warnings
from collections.abc import Collection, Iterable

import mlx.nn as nn

from mlx_ops.lm import _experts, _lora, _rebind, _saved, _table, _verify
from mlx_ops.lm._classes import changes_for, stock_of, uses
from mlx_ops.lm._probe import class_of
from mlx_ops.lm._rebind import Parts
from mlx_ops.lm._report import Report, report
from mlx_ops.lm._table import PARTS

# For the report on layers that a part leaves as they are.
_LEFT = (
    ("adapters", "LoRA layers", (_lora.StockLoRALinear, _lora.StockDoRALinear), _lora.LIMITS),
    ("experts", "layers of experts", (_experts.StockGLU, _experts.StockMLP), _experts.LIMITS),
)

# The parts whose kernels take only the type of the weights.
_ONE_TYPE = ("quantized", "experts", "recurrent")


def _modules(op: str, model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an nn.Module, got {type(model).__name__}.")
    modules: list[nn.Module] = model.modules()
    return modules


def _become(module: nn.Module, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)  # nn.Module's own __setattr__ is for parameters


def parts_in(model: nn.Module, recurse: bool = True) -> Parts:
    """The parts that are ours in a model, or only in its outermost module."""
    classes = set(map(class_of, model.modules() if recurse else [model]))
    return Parts(part for cls in classes for part, _ in uses(cls))


def _checked(skip: str | Iterable[str]) -> Parts:
    names = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    if unknown := [name for name in names if name not in PARTS]:
        raise ValueError(f"[patch] skip takes names from {PARTS}, got {unknown[0]!r}.")
    return Parts(names)


def _objections(model: nn.Module, parts: Parts, verify: bool, notes: list[str]) -> dict[str, str]:
    """Why some of these parts must stay stock."""
    modules, present = model.modules(), parts_in(model)
    known = _table.mismatches({type(module).__module__ for module in modules})
    found = {part: why for part, why in known.items() if part in parts}
    others = changes_for(modules, present)  # Layers that were added since an earlier patch.
    for part in (each for each in PARTS if verify and each in parts and each not in found):
        # An adapter may take over the activation before it, so the two are tried together.
        helped = {"activations"} & parts - found.keys() if part == "adapters" else set()
        classes = {
            key: cls
            for key, cls in changes_for(modules, present | {part} | helped).items()
            if key not in others or any(part == used for used, _ in uses(cls))
        }
        if not any(part == used for cls in classes.values() for used, _ in uses(cls)):
            continue
        try:
            if why := _verify.objection(model, classes, widens=part not in _ONE_TYPE):
                found[part] = why
        except _verify.CannotRunError as error:
            notes.append(f"it was not verified, as it does not run on tokens ({error})")
            break
    return found


def patch(model: nn.Module, *, skip: Collection[str] = (), verify: bool = True) -> Report:
    """Make this one model use our kernels. No class, module or other model is touched.

    Weights and their names, KV caches, LoRA layers, quantization and gradient checkpointing work
    as before, whether they come before or after the patch. LoRA layers get faster only if they
    are there by then, so patch again after adding them. Parts that `python -m mlx_ops.lm compare
    --save` found slower for this model on this device stay stock.

    Args:
        model: An mlx-lm model of any architecture, or the language model of an mlx-vlm one.
        skip: The parts to have as stock, from `"attention"`, `"activations"`, `"adapters"`,
            `"quantized"`, `"experts"` and `"recurrent"`.
        verify: Run a few tokens through the model with and without each part. One that raises, or
            changes a result by more than rounding does, stays stock, with a warning.

    Returns:
        One line that says what changed, and what `loss` will do. It is false if nothing changed.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> mlx_ops.lm.patch(model, skip=["activations"]).changed
        ('attention', 'masks')
    """
    _modules("patch", model)
    return patch_parts(model, _checked(skip), _saved.losing_parts(model), verify)


def patch_parts(model: nn.Module, skip: Parts, losing: Collection[str], verify: bool) -> Report:
    """`patch`, for a caller that decides which of the saved results apply."""
    modules, parts = model.modules(), _rebind.EVERY_PART - skip - Parts(losing)
    notes = ["it was already patched"] if parts_in(model) else []
    notes += [f"{part} stays stock, as compare found it slower here" for part in losing]
    for part, why in _objections(model, parts, verify, notes).items():
        warnings.warn(f"[mlx_ops.lm] {part} stays stock, as {why}.", stacklevel=3)
        notes.append(f"{part} stays stock, as it does not suit this model's code")
        parts -= {part}

    classes, changes = changes_for(modules, parts), []
    for module in modules:
        if (new := classes.get(id(module))) is not None:
            changes += [(label, module) for _, label in uses(new) - uses(type(module))]
            _become(module, new)
    for part, what, stock, why in _LEFT:
        if part in parts and (left := sum(type(module) in stock for module in modules)):
            notes.append(f"{left} {what} stay stock, as {why}")
    return report(model, changes, notes)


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
        _become(module, stock_of(type(module)))
