"""The one factory of subclasses. A module is patched by giving it one of them as its class."""

from collections.abc import Callable, Mapping
from functools import cache
from operator import itemgetter
from types import FunctionType
from typing import Any

import mlx.nn as nn

from mlx_ops.ops.layers import STOCK_ATTRIBUTE, stock_class
from mlx_ops.patching.rebinding import Rebinding, is_library
from mlx_ops.patching.table import Function, Replacement

Replacements = tuple[Replacement, ...]


def _methods(cls: type) -> dict[str, Any]:
    own = vars(cls).items()
    found = {
        name: each for name, each in own if isinstance(each, FunctionType) and name != "__init__"
    }
    kinds = staticmethod | classmethod
    return found | {n: each for n, each in own if isinstance(each, kinds) and n[:2] != "__"}


def subclass(
    base: type,
    mixins: tuple[type, ...] = (),
    functions: Mapping[str, Callable[..., Any]] = {},
    **attributes: Any,
) -> type:
    """A subclass in which the mixins' methods come first, and those of `base` call other functions.

    `functions` is as in `Rebinding`.
    """
    rebinding = Rebinding(functions)

    @cache
    def rebound(cls: type) -> type:
        if not functions or not issubclass(cls, nn.Module) or is_library(cls.__module__):
            return cls
        # The rebound bases follow the class, so that its calls of super() reach them.
        bases = [new for each in cls.__bases__ if (new := rebound(each)) is not each]
        methods = {name: rebinding(method) for name, method in _methods(cls).items()}
        return type(cls.__name__, (cls, *bases), methods)

    return type(
        base.__name__, (*mixins, rebound(base)), {"__module__": base.__module__, **attributes}
    )


class _MissingMemberError(KeyError, AttributeError):
    """A module lacks a layer or an array, whether it was asked for as a key or as an attribute."""


def _member(name: str) -> property:
    """Reads a module's layer or array with no Python call. Other values live in its `__dict__`."""
    return property(
        itemgetter(name),
        lambda module, value: vars(module).__setitem__(name, value),
        lambda module: vars(module).__delitem__(name),
    )


class _QuickMembers(nn.Module):
    """In a decode step the host sets the pace, and this saves it as much as our wrappers cost.

    `nn.Module` finds a layer or an array only after the usual lookup has failed.
    """

    def __missing__(self, name: str) -> Any:
        raise _MissingMemberError(name)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self):  # Another module of this class has a member by that name.
            return vars(self)[name]
        if name in self:
            setattr(type(self), name, _member(name))
        return super().__getattr__(name)


def _reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
    """Pickle cannot find a patched class by its name, so it makes the class again."""
    arguments = stock_class(cls := type(module)), replacements_in(cls)
    return _new, arguments, vars(module), None, iter(module.items())


def _new(stock: type, replacements: Replacements) -> nn.Module:
    return nn.Module.__new__(patched_class(stock, replacements))


@cache
def _patched_class(stock: type, replacements: Replacements, _: tuple[Any, ...]) -> type:
    mixins = tuple(dict.fromkeys(each.mixin for each in replacements if each.mixin))
    mixins = tuple(a for a in mixins if not any(b is not a and issubclass(b, a) for b in mixins))
    functions = {each.path: each.ours for each in replacements if isinstance(each, Function)}
    for mixin in mixins:
        functions |= getattr(mixin, "FUNCTIONS", {})
    marks = {STOCK_ATTRIBUTE: stock, "_mlx_ops_replacements": replacements}
    return subclass(stock, (*mixins, _QuickMembers), functions, __reduce_ex__=_reduce, **marks)


def patched_class(stock: type, replacements: Replacements) -> type:
    """The class of a module that has these replacements."""
    if not replacements:
        return stock
    # The methods are part of the key, since gradient checkpointing replaces one.
    return _patched_class(stock, replacements, tuple(_methods(stock).values()))


def replacements_in(cls: type) -> Replacements:
    found: Replacements = getattr(cls, "_mlx_ops_replacements", ())
    return found


def labels_in(cls: type) -> set[str]:
    return {each.label for each in replacements_in(cls)}


def has_functions(cls: type) -> bool:
    return any(isinstance(each, Function) for each in replacements_in(cls))
