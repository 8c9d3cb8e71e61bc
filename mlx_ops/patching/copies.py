"""Copies of a model in which modules are replaced or watched. They share its weights."""

import math
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops.layers import stock_class
from mlx_ops.patching.subclasses import subclass

T = TypeVar("T")
_CONTAINERS = dict, list
Rebuild = Callable[[nn.Module, nn.Module], nn.Module]

# Some models keep these from their last call, and they fit no other input.
_KEPT_FROM_A_CALL = {"_position_ids", "_rope_deltas"}


def copied(node: Any, replacement: Callable[[Any], Any], arrays: bool = False) -> Any:
    """A tree of modules, with each `replacement(node)` that is not None in that node's place.

    All that holds no replacement is shared with the original, which is left as it is. Only with
    `arrays` is `replacement` asked about those.
    """
    if (new := replacement(node)) is not None:
        return new
    if not isinstance(node, (dict, list, tuple)):
        return node
    changes: dict[Any, Any] = {}
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        is_skipped = type(child) is mx.array and not arrays
        if not is_skipped and (new := copied(child, replacement, arrays)) is not child:
            changes[key] = new
    if not changes:
        return node
    if not isinstance(node, dict):
        return type(node)([changes.get(i, child) for i, child in enumerate(node)])
    if isinstance(node, nn.Module):
        _remembered_of(node)  # The copy then shares it.
    new = as_class(node, type(node)) if isinstance(node, nn.Module) else dict(node)
    dict.update(new, changes)
    return new


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` in a tenth of the time, which counts in a step that is not compiled."""
    nodes: list[Any] = [model]
    for node in nodes:
        for child in node.values() if isinstance(node, dict) else node:
            if isinstance(child, _CONTAINERS):
                nodes.append(child)
    return [node for node in nodes if isinstance(node, nn.Module)]


def as_class(module: nn.Module, cls: type) -> Any:
    """A shallow copy of `module`, of another class."""
    new: Any = nn.Module.__new__(cls)
    vars(new).update(vars(module))
    dict.update(new, module)
    return new


def _unchanged(original: nn.Module, copy: nn.Module) -> nn.Module:
    return copy


def rebuilt(
    model: nn.Module,
    module: Rebuild = _unchanged,
    array: Callable[[str, mx.array], mx.array] = lambda name, array: array,
) -> Any:
    """A copy of every module, in evaluation mode so that dropout uses no random numbers.

    Args:
        model: What is copied.
        module: Gives what takes a module's place, from the original and its finished copy.
        array: Gives what takes an array's place, from its name in its module and the array.
    """

    def replacement(name: str, node: Any) -> Any:
        if isinstance(node, mx.array):
            return array(name, node)
        if type(node) in _CONTAINERS and not node:
            return type(node)()  # A module may fill it as it runs, which the original must not see.
        if not isinstance(node, nn.Module):
            return None
        new = as_class(node, type(node))
        for key, child in node.items():
            new[key] = copied(child, partial(replacement, key), arrays=True)
        for key in _KEPT_FROM_A_CALL & new.keys():
            setattr(new, key, None)
        vars(new).update(_training=False, _no_grad=set(vars(node).get("_no_grad", ())))
        return module(node, new)

    return replacement("", model)


def has_positions_for(module: Any, tokens: mx.array) -> bool:
    """Whether a module has kept positions that have the shape of these tokens."""
    kept = module.get("_position_ids")
    return kept is not None and kept.shape[-2:] == tokens.shape


def without_last_call(module: nn.Module) -> Any:
    """A shallow copy of `module` that has forgotten its last call."""
    _remembered_of(module)
    new = as_class(module, type(module))
    for key in _KEPT_FROM_A_CALL & new.keys():
        setattr(new, key, None)
    if isinstance(inner := new.get("language_model"), nn.Module):
        new["language_model"] = without_last_call(inner)
    return new


@cache
def _intercepting(cls: type, method: str) -> type:
    """One class serves all calls. A class that held the function would keep its arrays alive."""
    key = f"_mlx_ops_{method}_of_{id(cls)}"

    def call(self: nn.Module, *args: Any, **options: Any) -> Any:
        return vars(self)[key](MethodType(getattr(cls, method), self), *args, **options)

    return subclass(cls, (), {}, **{method: call}, _intercepted=_plain(cls), _key=key)


def _plain(cls: type) -> type:
    found: type = vars(cls).get("_intercepted", cls)
    return found


def intercepted(module: nn.Module, method: str, function: Callable[..., Any]) -> Any:
    """A copy of `module` that calls `function(original, ...)` in place of one method."""
    own: type = type(module)
    cls: Any = _intercepting(own, method)
    new = as_class(module, cls)
    vars(new)[cls._key] = function
    return new


def stock_of(module: nn.Module) -> type:
    """The class that a module had before it was patched or intercepted."""
    return stock_class(_plain(type(module)))


def without_weights(model: nn.Module, module: Rebuild = _unchanged) -> Any:
    """A copy whose arrays take no memory. Floats are NaN, so any result that uses one shows it."""

    def blank(_: str, array: mx.array) -> mx.array:
        value = math.nan if mx.issubdtype(array.dtype, mx.inexact) else 0
        return mx.broadcast_to(mx.array(value, array.dtype), array.shape)

    return rebuilt(model, module, blank)


def _remembered_of(model: nn.Module) -> dict[Any, Any]:
    known: dict[Any, Any] = vars(model).setdefault("_mlx_ops_remembered", {})
    return known


def remembered(model: nn.Module, find: Callable[[nn.Module], T]) -> T:
    """`find(model)`, found once for each set of kinds that its modules have had."""
    key = find.__name__, hash(tuple(map(type, modules_of(model))))
    known: dict[Any, T] = _remembered_of(model)
    if key not in known:
        known[key] = find(model)
    return known[key]
