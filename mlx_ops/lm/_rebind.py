"""Makes a subclass whose methods are those of a stock class, rebuilt over other globals.

mlx-lm's models reach attention, masks and swiglu through a few global names. In the rebuilt methods
those names mean our functions, so no module, class or other instance changes.
"""

import functools
from collections.abc import Iterator
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import activations, base

from mlx_ops.lm._activations import swiglu
from mlx_ops.lm._attention import attend, attend_without_cache
from mlx_ops.lm._masks import create_mask

ATTENTION, MASKS = "attention", "masks"

_FAST = "scaled_dot_product_attention"
_MX = SimpleNamespace(
    **vars(mx) | {"fast": SimpleNamespace(**vars(mx.fast) | {_FAST: attend_without_cache})}
)

# The module that is making masks for its layers.
_maker: ContextVar[nn.Module] = ContextVar("maker")


def _all_attention_is_ours() -> bool:
    kinds = {type(module) for module in _maker.get().modules()}
    return all(ATTENTION not in uses(kind) or stock_of(kind) for kind in kinds)


def _replacement(value: Any) -> tuple[str, Any] | None:
    """What a global is used for and our form of it, if it is one that we replace."""
    if value is base.scaled_dot_product_attention:
        return ATTENTION, attend
    if value is activations.swiglu:
        return "swiglu", swiglu
    if value is base.create_attention_mask:
        return MASKS, functools.partial(create_mask, _all_attention_is_ours)
    if isinstance(value, FunctionType) and value.__module__ == "mlx_lm.models.gear":
        return (ATTENTION, attend_without_cache) if value.__name__ == "_softcap_attention" else None
    return None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _rebuilt(function: Any, callers: tuple[Any, ...] = ()) -> tuple[Any, set[str]]:
    """`function` over our globals, and what it uses them for.

    It follows the functions that it calls by name or wraps, as gradient checkpointing does.
    """
    is_new = isinstance(function, FunctionType) and function not in callers
    if not is_new or function.__module__.split(".")[0] in ("mlx", "mlx_ops"):
        return function, set()
    used: set[str] = set()

    def replaced(value: Any) -> Any:
        if (found := _replacement(value)) is not None:
            used.add(found[0])
            return found[1]
        value, more = _rebuilt(value, (*callers, function))
        used.update(more)
        return value

    names, scope = set(_names(function.__code__)), function.__globals__
    changes = {name: replaced(scope[name]) for name in names & scope.keys()}
    if {"fast", _FAST} <= names:
        changes |= {name: _MX for name, value in changes.items() if value is mx}
        used.add(ATTENTION)
    cells = tuple(CellType(replaced(cell.cell_contents)) for cell in function.__closure__ or ())
    if not used:
        return function, used
    new = FunctionType(function.__code__, scope | changes, None, function.__defaults__, cells)
    new.__kwdefaults__ = function.__kwdefaults__
    return new, used


def _as_maker(method: Any) -> Any:
    """`method`, which notes its module while it runs, for `_all_attention_is_ours`."""

    @functools.wraps(method)
    def making_masks(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        token = _maker.set(self)
        try:
            return method(self, *args, **kwargs)
        finally:
            _maker.reset(token)

    return making_masks


def _reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
    """Pickle cannot find a patched class by its name, so it makes the class again."""
    return _new, (stock_of(type(module)),), vars(module), None, iter(module.items())


def _new(stock: type) -> nn.Module:
    return nn.Module.__new__(patched(stock))


def _methods(cls: type) -> tuple[tuple[str, Any], ...]:
    return tuple((n, value) for n, value in vars(cls).items() if isinstance(value, FunctionType))


@functools.cache
def _patched(stock: type, methods: tuple[tuple[str, Any], ...], bases: tuple[type, ...]) -> type:
    """The methods are part of the key, since gradient checkpointing replaces one."""
    used = {use for each in bases for use in uses(each)}
    ours = {}
    for name, method in methods:
        new, more = _rebuilt(method)
        if more and name != "__init__":
            ours[name] = _as_maker(new) if MASKS in more else new
            used |= more
    if not used:
        return stock
    marks = {"_stock": stock, "_uses": used, "__module__": stock.__module__}
    # Patched bases follow the stock class, so that its calls of super() reach them.
    return type(stock.__name__, (stock, *bases), ours | marks | {"__reduce_ex__": _reduce})


def patched(cls: type) -> type:
    """The class to give an instance of `cls`. It is `cls` if that has nothing to replace."""
    if stock_of(cls) or not issubclass(cls, nn.Module) or cls is nn.Module:
        return cls
    bases = tuple(new for each in cls.__bases__ if (new := patched(each)) is not each)
    return _patched(cls, _methods(cls), bases)


def stock_of(cls: type) -> type | None:
    """The class that `cls` was made from, if it is a patched one."""
    return vars(cls).get("_stock")


def uses(cls: type) -> set[str]:
    """Which of attention, masks and swiglu a class has, whether it is patched or not."""
    found: set[str] = vars(patched(cls)).get("_uses", set())
    return found
