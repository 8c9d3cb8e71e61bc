"""The built-in maps: for each, its MSL expression, its derivative and its plain-MLX reference.

The functions that the expressions call are in `kernels/elementwise/`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops.elementwise import activations
from mlx_ops.ops.elementwise.map import UNCHANGED, ZERO, Map, Unary
from mlx_ops.ops.scores import widen

Function = TypeVar("Function", bound=Callable[..., mx.array])


def _elementary(name: str, msl: str, derivative: str, takes_complex: bool = True) -> Map:
    """A map whose reference is MLX's function of the same name."""
    builtin: Unary = getattr(mx, name)
    return Map(
        name, msl, derivative, lambda x: builtin(widen(x)), None, builtin if takes_complex else None
    )


def _activation(name: str, msl: str, derivative: str, on_complex: Unary | None = None) -> Map:
    return Map(name, msl, derivative, getattr(activations, name), on_complex=on_complex)


def _fast_for_halves(function: str) -> str:
    return f"TO_HALF ? fast_{function}(x) : {function}(x)"


def _expm1(x: mx.array) -> mx.array:
    """MLX differentiates expm1 as expm1 + 1, which cancels on the left."""
    left = (x := widen(x)) < -1
    return mx.where(left, mx.exp(mx.where(left, x, 0)) - 1, mx.expm1(x))


def _sign(x: mx.array) -> mx.array:
    return mx.where(mx.isnan(x), mx.stop_gradient(x), mx.sign(x))


def _half_away(x: mx.array) -> mx.array:
    size = mx.abs(x := mx.stop_gradient(x))
    whole = mx.floor(size) + (size - mx.floor(size) >= 0.5)
    return mx.where(x == 0, x, mx.where(x < 0, -whole, whole))


_SIGN = "x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x == 0.0f ? 0.0f : x"
_NEGATED = "Stored(Unsigned(0) - Unsigned(x))"
_ARCSIN_DERIVATIVE = "rsqrt((1.0f - x) * (1.0f + x))"

_MAPS = (
    _elementary("exp", "exp(x)", "exp(x)"),
    Map("expm1", "expm1(x)", "exp(x)", _expm1),
    _elementary("log", "log(x)", "1.0f / x"),
    _elementary("log1p", _fast_for_halves("log1p"), "1.0f / (1.0f + x)"),
    _elementary("sqrt", "sqrt(x)", "0.5f * rsqrt(x)"),
    _elementary("rsqrt", "rsqrt(x)", "-0.5f * rsqrt(x) * rsqrt(x) * rsqrt(x)"),
    _elementary("reciprocal", "1.0f / x", "-(1.0f / x) * (1.0f / x)"),
    _elementary("erf", "erf(x)", "1.12837917f * exp(-x * x)", takes_complex=False),
    _elementary("sin", "sin(x)", "cos(x)"),
    _elementary("cos", "cos(x)", "-sin(x)"),
    _elementary("tan", "tan(x)", "fma(tan(x), tan(x), 1.0f)"),
    _elementary("arcsin", "asin(x)", _ARCSIN_DERIVATIVE),
    _elementary("arccos", "acos(x)", f"-{_ARCSIN_DERIVATIVE}"),
    _elementary("arctan", "atan(x)", "fast_reciprocal(fma(x, x, 1.0f))"),
    _elementary("sinh", "sinh(x)", "cosh(x)"),
    _elementary("cosh", "cosh(x)", "sinh(x)"),
    _elementary("tanh", "tanh(x)", "softcap(x, 1.0f, 1.0f).derivative"),
    _elementary(
        "arcsinh",
        _fast_for_halves("asinh"),
        "fabs(x) > 1e9f ? fast_reciprocal(fabs(x)) : rsqrt(fma(x, x, 1.0f))",
    ),
    _elementary("arccosh", _fast_for_halves("acosh"), "rsqrt(x - 1.0f) * rsqrt(x + 1.0f)"),
    _elementary("arctanh", _fast_for_halves("atanh"), "fast_reciprocal((1.0f - x) * (1.0f + x))"),
    _activation("sigmoid", "logistic(x, TO_HALF).value", "logistic(x, TO_HALF).derivative"),
    _activation("silu", "silu(x, TO_HALF).value", "silu(x, TO_HALF).derivative"),
    _activation("gelu", "gelu(x).value", "gelu(x).derivative"),
    _activation("gelu_approx", "gelu_approx(x).value", "gelu_approx(x).derivative", nn.gelu_approx),
    _activation(
        "hardswish",
        "x >= 3.0f ? x : x <= -3.0f ? -0.0f : x * ((x + 3.0f) * 0.166666667f)",
        "x >= 3.0f ? 1.0f : x <= -3.0f ? 0.0f : (x + 1.5f) * 0.333333333f",
        nn.hardswish,
    ),
    Map("abs", "fabs(x)", _SIGN, mx.abs, f"x < 0 ? {_NEGATED} : x", mx.abs),
    Map("square", "x * x", "2.0f * x", mx.square, "Unsigned(x) * Unsigned(x)", mx.square),
    Map("sign", _SIGN, ZERO, _sign, "x > 0 ? 1 : x == 0 ? 0 : -1", mx.sign),
    Map("ceil", "ceil(x)", ZERO, mx.ceil, UNCHANGED),
    Map("floor", "floor(x)", ZERO, mx.floor, UNCHANGED),
    Map("round_half_away", "round(x)", ZERO, _half_away, UNCHANGED),
    Map("negative", "-x", "-1.0f", mx.negative, _NEGATED, mx.negative),
)
# Where `mlx.core` has a map of the same name, tuning may find that one faster.
MAPS = {each.name: replace(each, builtin=getattr(mx, each.name, None)) for each in _MAPS}

INVERT = Map("bitwise_invert", "", ZERO, mx.bitwise_invert, "~x")
NOT = replace(INVERT, integer="!x")


def public_map(function: Function) -> Function:
    """Give a function the map of its name as its `definition`, which `check_map` reads."""
    vars(function)["definition"] = MAPS[function.__name__]
    return function
