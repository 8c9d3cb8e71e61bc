"""Asks how a model works by running a copy of it lazily, which computes nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn

T = TypeVar("T")


def copied(node: Any, replacement: Callable[[Any], Any]) -> Any:
    """A model or part of one, with each `replacement(part)` that is not None in that part's place.

    All that holds no replacement is shared with the original, which is left as it is.
    """
    if (new := replacement(node)) is not None:
        return new
    if not isinstance(node, dict | list | tuple):
        return node
    keys = list(node) if isinstance(node, dict) else range(len(node))
    children = [copied(node[key], replacement) for key in keys]
    if all(child is node[key] for key, child in zip(keys, children, strict=True)):
        return node
    if not isinstance(node, dict):
        return type(node)(children)
    new = _as_class(node, type(node)) if isinstance(node, nn.Module) else {}
    dict.update(new, zip(keys, children, strict=True))
    return new


def _as_class(module: nn.Module, cls: type) -> Any:
    """A shallow copy of `module`, of another class."""
    new: Any = nn.Module.__new__(cls)
    vars(new).update(vars(module))
    dict.update(new, module)
    return new


def intercepted(module: nn.Module, method: str, function: Callable[..., Any]) -> Any:
    """A copy of `module` that calls `function` in place of one method."""
    cls = type(type(module).__name__, (type(module),), {method: staticmethod(function)})
    return _as_class(module, cls)


def without_weights(model: nn.Module, marker: mx.array) -> Any:
    """A copy for inference whose every array is made from the scalar `marker`."""

    def replacement(node: Any) -> Any:
        if isinstance(node, mx.array):
            return mx.broadcast_to(marker.astype(node.dtype), node.shape)
        if isinstance(node, nn.Module):
            new = _as_class(node, type(node))
            dict.update(new, {key: copied(child, replacement) for key, child in node.items()})
            vars(new)["_training"] = False  # Otherwise dropout would use up random numbers.
            return new
        return None

    return copied(model, replacement)


def remembered(model: nn.Module, find: Callable[[nn.Module], T]) -> T:
    """`find(model)`, found again only when the kinds of its modules have changed."""
    kinds = hash(tuple(type(module) for module in model.modules()))
    known: dict[str, tuple[int, T]] = vars(model).setdefault("_mlx_ops_probes", {})
    if find.__name__ not in known or known[find.__name__][0] != kinds:
        known[find.__name__] = kinds, find(model)
    return known[find.__name__][1]
