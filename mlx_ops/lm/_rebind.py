"""Makes a subclass whose methods are those of a stock class, rebuilt over other globals.

mlx-lm's models reach attention, masks and swiglu through a few global names. In the rebuilt methods
those names mean our functions, so no module, class or other instance changes.
"""

import functools
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm import _latent, _masks, _mixers
from mlx_ops.lm._attention import (
    MAX_DECODED_TOKENS,
    decoding,
    for_builtin,
    in_inference,
    is_inference,
)
from mlx_ops.lm._probe import class_of, modules_of
from mlx_ops.lm._table import ATTENTION, DOCUMENTS, FUNCTIONS, LATENT, MASKS, NOTES, PARTS

Parts = frozenset[str]
Uses = frozenset[tuple[str, str]]  # the part and the label of each replacement

EVERY_PART = frozenset(PARTS)

_FAST = "scaled_dot_product_attention"
_MAKERS = {("attention", MASKS), ("recurrent", DOCUMENTS)}

# This is among the parts for a module that holds a short convolution. See `_mixers.py`.
CONVOLVES = "convolves"


@functools.cache
def _modules(attends: bool, convolves: bool, latent: bool) -> dict[int, Any]:
    """What stands for `mx` and `nn`, by their `id`."""
    fast = {"fast": SimpleNamespace(**vars(mx.fast) | {_FAST: for_builtin})} if attends else {}
    joins = {"concatenate": _mixers.concatenate, "pad": _mixers.pad} if convolves else {}
    where = {"where": _latent.where} if latent else {}
    found = {id(mx): SimpleNamespace(**vars(mx) | fast | joins | where)}
    return found | (
        {id(nn): SimpleNamespace(**vars(nn) | {"silu": _mixers.silu})} if convolves else {}
    )


def lacks_our_attention(module: nn.Module) -> bool:
    """Whether a module has attention that we could replace, and have not."""
    cls, wanted = class_of(module), ("attention", ATTENTION)
    return wanted in uses(patched(stock_of(cls) or cls)) and wanted not in uses(cls)


def _all_attention_is_ours(maker: nn.Module, latent: bool) -> bool:
    kinds = {type(module): module for module in modules_of(maker)}
    if latent:
        replaced = (uses(class_of(module)) for module in kinds.values())
        attending = [used for used in replaced if ("attention", ATTENTION) in used]
        if not attending or any(("attention", LATENT) not in used for used in attending):
            return False
    return not any(map(lacks_our_attention, kinds.values()))


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _rebuilt(function: Any, parts: Parts, callers: tuple[Any, ...] = ()) -> tuple[Any, Uses]:
    """`function` over our globals, and what it uses them for.

    It follows the functions that it calls by name or wraps, as gradient checkpointing does.
    """
    is_new = isinstance(function, FunctionType) and function not in callers
    if not is_new or function.__module__.split(".")[0] in ("mlx", "mlx_ops"):
        return function, Uses()
    used: set[tuple[str, str]] = set()
    table = [(each.stock, each) for each in FUNCTIONS if each.part in parts]

    def replaced(value: Any) -> Any:
        for stock, each in table:
            if value is stock and stock is not None:
                used.add((each.part, each.label))
                return each.function()
        value, more = _rebuilt(value, parts, (*callers, function))
        used.update(more)
        return value

    names, scope = set(names_in(function.__code__)), function.__globals__
    changes = {name: replaced(scope[name]) for name in names & scope.keys()}
    attends = {"fast", _FAST} <= names and "attention" in parts
    convolves = CONVOLVES in parts and not names.isdisjoint(("concatenate", "pad", "silu"))
    latent = (
        "attention" in parts
        and f"{function.__module__}.{function.__qualname__}".removesuffix(".__call__")
        in _latent.CLASSES
    )
    if attends or convolves or latent:
        modules = _modules(attends, convolves, latent)
        used.update([("attention", LATENT)] * latent)
        changes = {name: modules.get(id(value), value) for name, value in changes.items()}
        used.update([("attention", ATTENTION)] * attends + [("recurrent", NOTES)] * convolves)
    cells = tuple(CellType(replaced(cell.cell_contents)) for cell in function.__closure__ or ())
    if not used:
        return function, Uses()
    # Python specializes code for the globals that it sees, so the two functions must not share it.
    code = function.__code__.replace()
    new = FunctionType(code, scope | changes, None, function.__defaults__, cells)
    new.__kwdefaults__ = function.__kwdefaults__
    return new, Uses(used)


def _as_maker(method: Any) -> Any:
    """`method`, which tells masks and attention about the forward pass while it runs."""

    @functools.wraps(method)
    def making_masks(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        token = _masks.layers_take_ours.set(functools.partial(_all_attention_is_ours, self))
        inference = in_inference.set(infers := is_inference())
        ids = args[0] if args else None
        is_short = type(ids) is mx.array and ids.size <= MAX_DECODED_TOKENS
        few = decoding.set(infers and is_short and _masks.packing.get() is None)
        try:
            return method(self, *args, **kwargs)
        finally:
            decoding.reset(few)
            in_inference.reset(inference)
            _masks.layers_take_ours.reset(token)

    return making_masks


def _reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
    """Pickle cannot find a patched class by its name, so it makes the class again."""
    cls = type(module)
    parts = frozenset(part for part, _ in uses(cls))
    return _new, (stock_of(cls), parts), vars(module), None, iter(module.items())


def _new(stock: type, parts: Parts = EVERY_PART) -> nn.Module:
    return nn.Module.__new__(patched(stock, parts))


def _methods(cls: type) -> tuple[tuple[str, Any], ...]:
    return tuple((n, value) for n, value in vars(cls).items() if isinstance(value, FunctionType))


@functools.cache
def _patched(
    stock: type, parts: Parts, methods: tuple[tuple[str, Any], ...], bases: tuple[type, ...]
) -> type:
    """The methods are part of the key, since gradient checkpointing replaces one."""
    used = {use for each in bases for use in uses(each)}
    ours, makers = {}, set()
    for name, method in methods:
        new, more = _rebuilt(method, parts)
        if more and name != "__init__":
            new = _latent.with_noted_scale(new) if ("attention", LATENT) in more else new
            ours[name] = new
            used |= more
            if _MAKERS & more:  # Gemma 4 makes its masks in a method that `__call__` calls.
                makers |= {name, "__call__"}
    if not used:
        return stock
    ours |= {name: _as_maker(ours.get(name, each)) for name, each in methods if name in makers}
    marks = {"_stock": stock, "_uses": Uses(used), "__module__": stock.__module__}
    # Patched bases follow the stock class, so that its calls of super() reach them.
    return type(stock.__name__, (stock, *bases), ours | marks | {"__reduce_ex__": _reduce})


def patched(cls: type, parts: Parts = EVERY_PART) -> type:
    """The class to give an instance of `cls`. It is `cls` if these parts replace nothing in it."""
    if stock_of(cls) or not issubclass(cls, nn.Module) or cls is nn.Module:
        return cls
    bases = tuple(new for each in cls.__bases__ if (new := patched(each, parts)) is not each)
    return _patched(cls, parts, _methods(cls), bases)


def stock_of(cls: type) -> type | None:
    """The class that `cls` was made from, if it is a patched one."""
    return vars(cls).get("_stock")


def uses(cls: type) -> Uses:
    """What is replaced in a class."""
    found: Uses = vars(cls).get("_uses", Uses())
    return found
