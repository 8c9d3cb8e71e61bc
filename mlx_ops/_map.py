"""What a map is, and `define_map`, which makes one."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from mlx_ops import _checks as check
from mlx_ops._autodiff import Function, Pullback, differentiable, replayed
from mlx_ops.kernels.backends import Site, StreamOrDevice, site_of
from mlx_ops.kernels.elements import Formula, evaluate
from mlx_ops.kernels.launch import Arrays, Shape

Unary = Callable[[mx.array], mx.array]

FLAT = "0.0f"  # the derivative of a step function, which needs no kernel
UNCHANGED = "x"  # the integer form of a map that leaves integers as they are


class MapOp(Protocol):
    """An elementwise function of one array."""

    __name__: str

    def __call__(self, x: mx.array, *, stream: StreamOrDevice = None) -> mx.array: ...


class Map(NamedTuple):
    """An elementwise function of `x`, for every backend.

    Attributes:
        name: For errors and kernel names.
        msl: Its MSL expression for floats.
        derivative: That of its derivative.
        reference: The function in plain MLX. It is given float32 or float64, or an integer
            type if there is an `integer` form.
        integer: Its MSL expression for integers, if they keep their type.
        on_complex: The function for complex numbers, if it takes them.
        setting: The values of `setting.a` and `setting.b` in the expressions.
    """

    name: str
    msl: str
    derivative: str
    reference: Unary
    integer: str | None = None
    on_complex: Unary | None = None
    setting: tuple[float, float] | tuple[int, int] | None = None

    def __call__(self, x: mx.array, stream: StreamOrDevice) -> mx.array:
        x = check.array(self.name, "the input", x)
        return _prepared(self, site_of(stream), x.dtype, x.shape)(x)

    def plain(self, arrays: Arrays) -> Arrays:
        """The reference on a float array, rounded once."""
        (x,) = arrays
        result = self.reference(x if x.dtype == mx.float64 else x.astype(mx.float32))
        if not isinstance(result, mx.array) or result.shape != x.shape:
            got = f"shape {result.shape}" if isinstance(result, mx.array) else type(result).__name__
            raise ValueError(
                f"[{self.name}] reference must return an array of shape {x.shape}, got {got}."
            )
        return [result.astype(x.dtype)]


def _on_floats(entry: Map, site: Site) -> Function:
    setting = None if entry.setting is None else mx.array(entry.setting, mx.float32)
    forward = Formula(entry.name, ("x",), (entry.msl,))
    backward = Formula(
        f"{entry.name}_backward", ("x", "cotangent"), (f"cotangent * (\n{entry.derivative}\n)",)
    )
    pullback = Pullback((0,), lambda arrays, g, _: evaluate(site, backward, arrays + g, setting))
    return differentiable(
        site.stream,
        lambda arrays: evaluate(site, forward, arrays, setting),
        entry.plain,
        [] if entry.derivative == FLAT else [pullback],
    )


def _on_integers(entry: Map, integer: str, site: Site) -> Function:
    def reference(arrays: Arrays) -> Arrays:
        return [entry.reference(arrays[0])]

    if not site.has_kernels():
        return _on_stream(site, reference)
    setting = None if entry.setting is None else mx.array(np.array(entry.setting, np.uint64))
    formula = Formula(entry.name, ("x",), (integer,))
    return differentiable(
        site.stream, lambda arrays: evaluate(site, formula, arrays, setting), reference, []
    )


def _on_stream(site: Site, function: Function) -> Function:
    def on_stream(arrays: Arrays) -> Arrays:
        with mx.stream(site.stream):
            return function(arrays)

    return on_stream


@lru_cache(1024)
def _route(entry: Map, site: Site, dtype: mx.Dtype) -> Function:
    if dtype == mx.complex64:
        if (on_complex := entry.on_complex) is None:
            raise TypeError(f"[{entry.name}] the input must be real, got {dtype}.")
        return _on_stream(site, lambda arrays: [on_complex(arrays[0])])
    if mx.issubdtype(dtype, mx.floating):
        return _on_floats(entry, site) if site.has_kernels(dtype) else _on_stream(site, entry.plain)
    if entry.integer is None:
        on_floats = _route(entry, site, mx.float32)
        return lambda arrays: on_floats([arrays[0].astype(mx.float32, stream=site.stream)])
    if entry.integer == UNCHANGED:
        return lambda arrays: [
            mx.array(arrays[0])
        ]  # a new handle: assigning to it leaves the input
    return _on_integers(entry, entry.integer, site)


@lru_cache(1024)
def _prepared(entry: Map, site: Site, dtype: mx.Dtype, shape: Shape) -> Unary:
    function = _route(entry, site, dtype)
    integers = entry.integer not in (None, UNCHANGED) and mx.issubdtype(dtype, mx.integer)
    if site.has_kernels() if integers else site.has_kernels(dtype):
        return replayed(function)
    return lambda x: function([x])[0]


def publish(entry: Map, doc: str) -> MapOp:
    """The public function of a map."""

    def op(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
        return entry(x, stream)

    op.__name__ = op.__qualname__ = entry.name
    op.__doc__ = (
        f"{doc}\n\nArgs:\n    x: The input.\n    stream: The stream or device to run on.\n\n"
        "Returns:\n    An array of the same shape."
    )
    return op


def _expression(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"[define_map] {name} must be a string, got {type(value).__name__}.")
    if not value.strip():
        raise ValueError(
            f"[define_map] {name} must be an MSL expression in x, got an empty string."
        )
    if not value.isascii() or re.search(r"[;{}#]", value) or value.count("(") != value.count(")"):
        raise ValueError(
            f"[define_map] {name} must be one ASCII expression with balanced parentheses, "
            f"got {value!r}."
        )
    return value.strip()


def define_map(name: str, *, msl: str, derivative: str, reference: Unary) -> MapOp:
    """Make a differentiable elementwise kernel for Metal and CUDA.

    Args:
        name: An ASCII identifier, for errors and kernel names.
        msl: The function as an MSL expression in the float `x`. It may call Metal's math
            functions, and `erf`, `expm1`, `log1p` and `sigmoid`.
        derivative: Its derivative, likewise.
        reference: The function in MLX ops. It runs on the CPU, and gives JVPs and higher
            derivatives everywhere.

    Returns:
        `op(x, *, stream=None)`, which takes any real dtype, layout and transform.
    """
    if not isinstance(name, str):
        raise TypeError(f"[define_map] name must be a string, got {type(name).__name__}.")
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"[define_map] name must be an ASCII identifier, got {name!r}.")
    if not callable(reference):
        raise TypeError(f"[define_map] reference must be callable, got {type(reference).__name__}.")
    value, slope = _expression("msl", msl), _expression("derivative", derivative)
    # A map is a cache key, and some callables, such as nn.Module, do not hash.
    return publish(Map(name, value, slope, lambda x: reference(x)), f"`{value}`, elementwise.")
