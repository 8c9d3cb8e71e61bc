"""Which class each module of a model must have, for some parts to be ours."""

import functools
from typing import Any

import mlx.nn as nn

from mlx_ops.lm import _rebind
from mlx_ops.lm._mixers import as_mixer
from mlx_ops.lm._rebind import Parts, Uses
from mlx_ops.lm._scope import with_scope
from mlx_ops.lm._table import CLASSES, GATED_DELTA, SCAN, SCOPE, Replacement

_BY_OURS = {each.ours: each for each in CLASSES}


def stock_of(cls: type) -> type:
    stock: type = _BY_OURS[cls].stock if cls in _BY_OURS else _rebind.stock_of(cls) or cls
    return stock


def uses(cls: type) -> Uses:
    each = _BY_OURS.get(cls)
    return Uses({(each.part, each.label)}) if each else _rebind.uses(cls)


def is_tried_alone(cls: type) -> bool:
    return cls not in _BY_OURS or _BY_OURS[cls].tried_alone


def _replacement(stock: type) -> Replacement | None:
    return next((each for each in CLASSES if stock is each.stock), None)


def _reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
    """As in `_rebind`, for a class with a scope."""
    used = uses(cls := type(module))
    scoped = Parts(part for part, label in used if label == SCOPE)
    arguments = stock_of(cls), Parts(part for part, _ in used), scoped
    return _new, arguments, vars(module), None, iter(module.items())


def _new(stock: type, parts: Parts, scoped: Parts) -> nn.Module:
    return nn.Module.__new__(_class_for(stock, parts, scoped))


def _inherited(cls: type) -> Any:
    """It looks the method up on each call, since gradient checkpointing may replace that."""
    return functools.wraps(cls.__call__)(lambda *args, **options: cls.__call__(*args, **options))


@functools.cache
def _with_scope(cls: type, scoped: Parts) -> type:
    marks = {"_stock": stock_of(cls), "_uses": uses(cls) | {(part, SCOPE) for part in scoped}}
    call = with_scope(cls, "experts" in scoped) if scoped - {"recurrent"} else _inherited(cls)
    methods = {
        "__call__": as_mixer(call) if "recurrent" in scoped else call,
        "__reduce_ex__": _reduce,
    }
    return type(cls.__name__, (cls,), methods | marks | {"__module__": cls.__module__})


def _class_for(stock: type, parts: Parts, scoped: Parts) -> type:
    if each := _replacement(stock):
        cls: type = each.ours if each.part in parts else stock
    elif stock.__module__.endswith(".switch_layers"):
        cls = stock  # All mixtures of experts share one activation, as a default argument.
    else:
        cls = _rebind.patched(
            stock, parts | {_rebind.CONVOLVES} if "recurrent" in scoped else parts
        )
        if {label for _, label in uses(cls)} & {GATED_DELTA, SCAN}:
            scoped |= {"recurrent"}
    return _with_scope(cls, scoped) if scoped else cls


def _sums(stock: type) -> bool:
    """Only a module that may sum its experts' results is given them before they are made."""
    code = getattr(stock.__call__, "__code__", None)
    return code is not None and "sum" in _rebind.names_in(code)


def changes_for(modules: list[nn.Module], parts: Parts) -> dict[int, type]:
    """The new class of each module that must change, by its `id`, for exactly these parts."""
    stocks = {cls: stock_of(cls) for cls in set(map(type, modules))}
    replacements = {cls: _replacement(stock) for cls, stock in stocks.items()}
    class_for = functools.cache(_class_for)
    names = {id(child): name for module in modules for name, child in module.items()}

    def part_of(module: Any) -> str | None:
        """The part for which a module takes a class of the table."""
        each = replacements.get(type(module))
        if each is None or (each.names and names.get(id(module)) not in each.names):
            return None
        return each.part if each.part in parts and each.supports(module) else None

    found = {}
    for module in modules:
        stock, inner = stocks[type(module)], set(map(part_of, module.values()))
        scoped = {"adapters", "recurrent"} & inner if callable(module) else set()
        if "experts" in inner and _sums(stock):
            scoped.add("experts")
        own = Parts() if replacements[type(module)] and not part_of(module) else parts
        if uses(new := class_for(stock, own, Parts(scoped))) != uses(type(module)):
            found[id(module)] = new
    return found
