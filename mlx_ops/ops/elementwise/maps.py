"""The built-in maps: for each, its MSL expression, its derivative and its plain-MLX reference.

The functions that the expressions call are in `kernels/elementwise/`.
"""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops import checks as check
from mlx_ops.ops.elementwise import activations
from mlx_ops.ops.elementwise.define import define_map
from mlx_ops.ops.elementwise.examples import example_of
from mlx_ops.ops.elementwise.map import UNCHANGED, ZERO, Map, MapOp, Unary, publish
from mlx_ops.ops.scores import widen
from mlx_ops.runtime.backends import StreamOrDevice, context_of

_FORMULAS = {"log1p": "log(1 + x)", "rsqrt": "1 / sqrt(x)", "reciprocal": "1 / x"}
_ROUNDED = ", computed in float32 and rounded once."


def _with_builtin(entry: Map, doc: str) -> MapOp:
    """Publish a map that `mlx.core` may have too, under the same name."""
    return publish(
        replace(entry, builtin=getattr(mx, entry.name, None)), doc, example_of(entry.name)
    )


def _elementary(name: str, msl: str, derivative: str, takes_complex: bool = True) -> MapOp:
    """A map whose reference is MLX's function of the same name."""
    builtin: Unary = getattr(mx, name)
    entry = Map(
        name, msl, derivative, lambda x: builtin(widen(x)), None, builtin if takes_complex else None
    )
    return _with_builtin(entry, f"`{_FORMULAS.get(name, name + '(x)')}`" + _ROUNDED)


def _activation(
    name: str, formula: str, msl: str, derivative: str, on_complex: Unary | None = None
) -> MapOp:
    entry = Map(name, msl, derivative, getattr(activations, name), on_complex=on_complex)
    return _with_builtin(entry, f"`{formula}`, with full relative accuracy for negative `x`.")


def _fast_for_halves(function: str) -> str:
    return f"TO_HALF ? fast_{function}(x) : {function}(x)"


def _expm1(x: mx.array) -> mx.array:
    """MLX differentiates expm1 as expm1 + 1, which cancels on the left."""
    left = (x := widen(x)) < -1
    return mx.where(left, mx.exp(mx.where(left, x, 0)) - 1, mx.expm1(x))


exp = _elementary("exp", "exp(x)", "exp(x)")
expm1 = _with_builtin(Map("expm1", "expm1(x)", "exp(x)", _expm1), "`exp(x) - 1`" + _ROUNDED)
log = _elementary("log", "log(x)", "1.0f / x")
log1p = _elementary("log1p", _fast_for_halves("log1p"), "1.0f / (1.0f + x)")
sqrt = _elementary("sqrt", "sqrt(x)", "0.5f * rsqrt(x)")
rsqrt = _elementary("rsqrt", "rsqrt(x)", "-0.5f * rsqrt(x) * rsqrt(x) * rsqrt(x)")
reciprocal = _elementary("reciprocal", "1.0f / x", "-(1.0f / x) * (1.0f / x)")
erf = _elementary("erf", "erf(x)", "1.12837917f * exp(-x * x)", takes_complex=False)

_ARCSIN_DERIVATIVE = "rsqrt((1.0f - x) * (1.0f + x))"
sin = _elementary("sin", "sin(x)", "cos(x)")
cos = _elementary("cos", "cos(x)", "-sin(x)")
tan = _elementary("tan", "tan(x)", "fma(tan(x), tan(x), 1.0f)")
arcsin = _elementary("arcsin", "asin(x)", _ARCSIN_DERIVATIVE)
arccos = _elementary("arccos", "acos(x)", f"-{_ARCSIN_DERIVATIVE}")
arctan = _elementary("arctan", "atan(x)", "fast_reciprocal(fma(x, x, 1.0f))")
sinh = _elementary("sinh", "sinh(x)", "cosh(x)")
cosh = _elementary("cosh", "cosh(x)", "sinh(x)")
tanh = _elementary("tanh", "tanh(x)", "softcap(x, 1.0f, 1.0f).derivative")
arcsinh = _elementary(
    "arcsinh",
    _fast_for_halves("asinh"),
    "fabs(x) > 1e9f ? fast_reciprocal(fabs(x)) : rsqrt(fma(x, x, 1.0f))",
)
arccosh = _elementary("arccosh", _fast_for_halves("acosh"), "rsqrt(x - 1.0f) * rsqrt(x + 1.0f)")
arctanh = _elementary(
    "arctanh", _fast_for_halves("atanh"), "fast_reciprocal((1.0f - x) * (1.0f + x))"
)

sigmoid = _activation(
    "sigmoid", "1 / (1 + exp(-x))", "logistic(x, TO_HALF).value", "logistic(x, TO_HALF).derivative"
)
silu = _activation(
    "silu", "x * sigmoid(x)", "silu(x, TO_HALF).value", "silu(x, TO_HALF).derivative"
)
gelu = _activation("gelu", "x * (1 + erf(x / sqrt(2))) / 2", "gelu(x).value", "gelu(x).derivative")
gelu_approx = _activation(
    "gelu_approx",
    "x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2",
    "gelu_approx(x).value",
    "gelu_approx(x).derivative",
    on_complex=nn.gelu_approx,
)
hardswish = _activation(
    "hardswish",
    "x * clip(x + 3, 0, 6) / 6",
    "x >= 3.0f ? x : x <= -3.0f ? -0.0f : x * ((x + 3.0f) * 0.166666667f)",
    "x >= 3.0f ? 1.0f : x <= -3.0f ? 0.0f : (x + 1.5f) * 0.333333333f",
    on_complex=nn.hardswish,
)


def _sign(x: mx.array) -> mx.array:
    return mx.where(mx.isnan(x), mx.stop_gradient(x), mx.sign(x))


def _half_away(x: mx.array) -> mx.array:
    size = mx.abs(x := mx.stop_gradient(x))
    whole = mx.floor(size) + (size - mx.floor(size) >= 0.5)
    return mx.where(x == 0, x, mx.where(x < 0, -whole, whole))


_SIGN = "x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x == 0.0f ? 0.0f : x"
_NEGATED = "Stored(Unsigned(0) - Unsigned(x))"
_KEEPS = " Integers keep their type, and wrap as in MLX."
abs = _with_builtin(
    Map("abs", "fabs(x)", _SIGN, mx.abs, f"x < 0 ? {_NEGATED} : x", mx.abs), "`|x|`." + _KEEPS
)
square = _with_builtin(
    Map("square", "x * x", "2.0f * x", mx.square, "Unsigned(x) * Unsigned(x)", mx.square),
    "`x * x`." + _KEEPS,
)
sign = _with_builtin(
    Map("sign", _SIGN, ZERO, _sign, "x > 0 ? 1 : x == 0 ? 0 : -1", mx.sign),
    "`x / |x|`, but 0 for 0 and NaN for NaN. Integers keep their type.",
)
ceil = _with_builtin(
    Map("ceil", "ceil(x)", ZERO, mx.ceil, UNCHANGED), "`ceil(x)`: the least integer not below `x`."
)
floor = _with_builtin(
    Map("floor", "floor(x)", ZERO, mx.floor, UNCHANGED),
    "`floor(x)`: the greatest integer not above `x`.",
)
round_half_away = _with_builtin(
    Map("round_half_away", "round(x)", ZERO, _half_away, UNCHANGED),
    "`sign(x) * floor(|x| + 0.5)`: the nearest integer, with halves away from zero.",
)

_NEGATIVE = Map("negative", "-x", "-1.0f", mx.negative, _NEGATED, mx.negative, builtin=mx.negative)
_INVERT = Map("bitwise_invert", "", ZERO, mx.bitwise_invert, "~x")
_NOT = replace(_INVERT, integer="!x")


def negative(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`-x`. Integers keep their type, and wrap as in MLX.

    Args:
        x: The input, of any type but bool.
        stream: The stream or device to run on.

    Returns:
        An array of the same shape and type.

    Example:
        >>> mlx_ops.negative(mx.array([1, -2]))
        array([-1, 2], dtype=int32)
    """
    if check.array("negative", "the input", x).dtype == mx.bool_:
        raise ValueError("[negative] the input must not be bool; use bitwise_invert.")
    return _NEGATIVE.apply(stream, x)


def bitwise_invert(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`~x`, for integers and bools.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        An array of the same shape and type.

    Example:
        >>> mlx_ops.bitwise_invert(mx.array([0, 5], mx.uint8))
        array([255, 250], dtype=uint8)
    """
    dtype = check.array("bitwise_invert", "the input", x).dtype
    if mx.issubdtype(dtype, mx.inexact):
        raise ValueError(
            f"[bitwise_invert] the input must be an integer or bool array, got {dtype}."
        )
    return (_NOT if dtype == mx.bool_ else _INVERT).apply(stream, x)


_softcap = define_map(
    "softcap",
    parameters=("cap", "inverse_cap"),
    msl="softcap(x, cap, inverse_cap).value",
    derivative="softcap(x, cap, inverse_cap).derivative",
    reference=lambda x, cap, inverse_cap: mx.tanh(widen(x) / cap) * cap,
)


def softcap(x: mx.array, cap: float, *, stream: StreamOrDevice = None) -> mx.array:
    """`cap * tanh(x / cap)`: bounds `x` smoothly to `(-cap, cap)`.

    Args:
        x: The input.
        cap: A finite, positive number.
        stream: The stream or device to run on.

    Returns:
        An array of the same shape.

    Example:
        >>> mlx_ops.softcap(mx.array([0.0, 1500.0]), 30.0)
        array([0, 30], dtype=float32)
    """
    cap = check.cap("softcap", "cap", cap)
    if (x := check.array("softcap", "the input", x)).dtype != mx.complex64:
        return _softcap(x, cap=cap, inverse_cap=1 / cap, stream=stream)
    with mx.stream(context_of(stream).stream):
        return mx.tanh(x / cap) * cap
