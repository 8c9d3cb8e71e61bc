"""`patch` and `unpatch`."""

import warnings
from collections.abc import Collection, Iterable

import mlx.nn as nn

from mlx_ops.lm import _lora, _rebind, _saved, _table, _verify
from mlx_ops.lm._probe import class_of
from mlx_ops.lm._rebind import Parts, Uses
from mlx_ops.lm._report import Report, report
from mlx_ops.lm._table import CLASSES, PARTS

_BY_OURS = {each.ours: each for each in CLASSES}


def _modules(op: str, model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an nn.Module, got {type(model).__name__}.")
    modules: list[nn.Module] = model.modules()
    return modules


def _become(module: nn.Module, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)  # nn.Module's own __setattr__ is for parameters


def _stock_of(cls: type) -> type:
    stock: type = _BY_OURS[cls].stock if cls in _BY_OURS else _rebind.stock_of(cls) or cls
    return stock


def _uses(cls: type) -> Uses:
    each = _BY_OURS.get(cls)
    return Uses({(each.part, each.label)}) if each else _rebind.uses(cls)


def _class_for(stock: type, parts: Parts) -> type:
    for each in CLASSES:
        if stock is each.stock:
            ours: type = each.ours
            return ours if each.part in parts else stock
    if stock.__module__.endswith(".switch_layers"):
        return stock  # All mixtures of experts share one activation, as a default argument.
    return _rebind.patched(stock, parts)


def _changes(modules: list[nn.Module], parts: Parts) -> dict[int, type]:
    """The new class of each module that must change, for exactly these parts to be ours."""
    classes = {cls: _class_for(_stock_of(cls), parts) for cls in set(map(type, modules))}
    classes = {cls: new for cls, new in classes.items() if _uses(new) != _uses(cls)}
    return {
        id(module): new
        for module in modules
        if (new := classes.get(type(module)))
        and (new is not _lora.LoRALinear or _lora.suits(module))
    }


def parts_in(model: nn.Module, recurse: bool = True) -> Parts:
    """The parts that are ours in a model, or only in its outermost module."""
    classes = set(map(class_of, model.modules() if recurse else [model]))
    return Parts(part for cls in classes for part, _ in _uses(cls))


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
    others = _changes(modules, present)  # Layers that were added since an earlier patch.
    for part in (each for each in PARTS if verify and each in parts and each not in found):
        classes = {
            key: cls
            for key, cls in _changes(modules, present | {part}).items()
            if key not in others or any(part == used for used, _ in _uses(cls))
        }
        try:
            if classes and (why := _verify.objection(model, classes)):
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

    classes, changes = _changes(modules, parts), []
    for module in modules:
        if (new := classes.get(id(module))) is not None:
            changes += [(label, module) for _, label in _uses(new) - _uses(type(module))]
            _become(module, new)
    left = sum(type(module) is _lora.StockLoRALinear for module in modules)
    if left and "adapters" in parts:
        notes.append(f"{left} LoRA layers stay stock, as {_lora.LIMITS}")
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
        _become(module, _stock_of(type(module)))
