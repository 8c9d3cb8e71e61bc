"""The activations and the maps that also take integers, as users call them."""

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.elementwise.define import define_map
from mlx_ops.ops.elementwise.definitions import INVERT, MAPS, NOT, public_map
from mlx_ops.ops.scores import widen
from mlx_ops.runtime.backends import StreamOrDevice, context_of


@public_map
def square(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`x * x`. Integers keep their type, and wrap as in MLX.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.square(mx.array([-2.0, 3.0]))
        array([4, 9], dtype=float32)
    """
    return MAPS["square"].apply(stream, x)


@public_map
def abs(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`|x|`. Integers keep their type, and wrap as in MLX.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.abs(mx.array([-2.0, 3.0]))
        array([2, 3], dtype=float32)
    """
    return MAPS["abs"].apply(stream, x)


@public_map
def sign(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`x / |x|`, but 0 for 0 and NaN for NaN. Integers keep their type.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.sign(mx.array([-2.0, 3.0]))
        array([-1, 1], dtype=float32)
    """
    return MAPS["sign"].apply(stream, x)


@public_map
def ceil(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`ceil(x)`: the least integer not below `x`.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.ceil(mx.array([-1.5, 1.5]))
        array([-1, 2], dtype=float32)
    """
    return MAPS["ceil"].apply(stream, x)


@public_map
def floor(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`floor(x)`: the greatest integer not above `x`.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.floor(mx.array([-1.5, 1.5]))
        array([-2, 1], dtype=float32)
    """
    return MAPS["floor"].apply(stream, x)


@public_map
def round_half_away(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`sign(x) * floor(|x| + 0.5)`: the nearest integer, with halves away from zero.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.round_half_away(mx.array([-0.5, 2.5]))
        array([-1, 3], dtype=float32)
    """
    return MAPS["round_half_away"].apply(stream, x)


@public_map
def sigmoid(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`1 / (1 + exp(-x))`, with full relative accuracy for negative `x`.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.sigmoid(mx.array([0.0, 1.0]))
        array([0.5, 0.731059], dtype=float32)
    """
    return MAPS["sigmoid"].apply(stream, x)


@public_map
def silu(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`x * sigmoid(x)`, with full relative accuracy for negative `x`.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.silu(mx.array([0.0, 1.0]))
        array([0, 0.731059], dtype=float32)
    """
    return MAPS["silu"].apply(stream, x)


@public_map
def hardswish(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`x * clip(x + 3, 0, 6) / 6`, with full relative accuracy for negative `x`.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.hardswish(mx.array([0.0, 1.0]))
        array([0, 0.666667], dtype=float32)
    """
    return MAPS["hardswish"].apply(stream, x)


@public_map
def gelu(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`x * (1 + erf(x / sqrt(2))) / 2`, with full relative accuracy for negative `x`.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.gelu(mx.array([0.0, 1.0]))
        array([0, 0.841345], dtype=float32)
    """
    return MAPS["gelu"].apply(stream, x)


@public_map
def gelu_approx(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`, with full relative accuracy for
    negative `x`.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.gelu_approx(mx.array([0.0, 1.0]))
        array([0, 0.841192], dtype=float32)
    """
    return MAPS["gelu_approx"].apply(stream, x)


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
    return MAPS["negative"].apply(stream, x)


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
    return (NOT if dtype == mx.bool_ else INVERT).apply(stream, x)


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
