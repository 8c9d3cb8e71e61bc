"""Lets the layers inside one module work together while that module runs.

Projections of one input can then read it once, a projection can make its input again instead of
keeping it, and experts can wait for their scores. Arrays are recognised by identity, so a module
that does something else with them gets each layer's plain result.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlx_ops.lm._attention import decoding
from mlx_ops.ops.matmul.activation import Activation


class Activated(NamedTuple):
    """`hidden` is `op(gate, up)`, which computes `activation`."""

    hidden: mx.array
    activation: Activation
    op: Callable[..., mx.array]
    gate: mx.array
    up: mx.array


class Scope:
    """One call of a module.

    Attributes:
        module: The module.
        may_defer: Whether its experts may give it a stand-in for their results.
        has_deferred: Whether they have.
        activated: Its latest gated activation.
        lows: For the `id` of an adapter's `lora_a`: an input, that input as `project_down` gave it
            back, and its product with `lora_a`.
    """

    __slots__ = ("activated", "has_deferred", "lows", "may_defer", "module")

    def __init__(self, module: nn.Module, may_defer: bool = False) -> None:
        self.module, self.may_defer, self.has_deferred = module, may_defer, False
        self.activated: Activated | None = None
        self.lows: dict[int, tuple[mx.array, mx.array, mx.array]] = {}


current: ContextVar[Scope | None] = ContextVar("scope", default=None)


def with_scope(cls: type, defers: bool) -> Callable[..., Any]:
    """The `__call__` of a subclass of `cls`. With `defers`, experts may wait for their scores."""

    @functools.wraps(cls.__call__)
    def call(self: nn.Module, *args: Any, **options: Any) -> Any:
        nonlocal defers
        if decoding.get():
            return cls.__call__(self, *args, **options)
        # A call with nothing but arrays has no cache to change, and so can be made again.
        may_defer = defers and not options and all(type(each) is mx.array for each in args)
        unchanged = [mx.array(each) for each in args] if may_defer else []
        token = current.set(scope := Scope(self, may_defer))
        try:
            result = cls.__call__(self, *args, **options)
        except (TypeError, ValueError):
            if not scope.has_deferred:
                raise
            defers = False  # The module gives the results to a function that takes only arrays.
            return call(self, *unchanged)
        finally:
            current.reset(token)
        return tree_map(_as_array, result) if scope.has_deferred else result

    return call


def _as_array(value: Any) -> Any:
    return value.__mlx_array__() if hasattr(value, "__mlx_array__") else value
