"""The elementary functions, as users call them."""

import mlx.core as mx

from mlx_ops.ops.elementwise.definitions import MAPS, public_map
from mlx_ops.runtime.backends import StreamOrDevice


@public_map
def exp(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`exp(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.exp(mx.array([0.0, 1.0]))
        array([1, 2.71828], dtype=float32)
    """
    return MAPS["exp"].apply(stream, x)


@public_map
def expm1(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`exp(x) - 1`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.expm1(mx.array([0.0, 1.0]))
        array([0, 1.71828], dtype=float32)
    """
    return MAPS["expm1"].apply(stream, x)


@public_map
def log(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`log(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.log(mx.array([1.0, 10.0]))
        array([0, 2.30259], dtype=float32)
    """
    return MAPS["log"].apply(stream, x)


@public_map
def log1p(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`log(1 + x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.log1p(mx.array([0.0, 1.0]))
        array([0, 0.693147], dtype=float32)
    """
    return MAPS["log1p"].apply(stream, x)


@public_map
def sqrt(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`sqrt(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.sqrt(mx.array([4.0, 2.0]))
        array([2, 1.41421], dtype=float32)
    """
    return MAPS["sqrt"].apply(stream, x)


@public_map
def rsqrt(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`1 / sqrt(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.rsqrt(mx.array([4.0, 16.0]))
        array([0.5, 0.25], dtype=float32)
    """
    return MAPS["rsqrt"].apply(stream, x)


@public_map
def reciprocal(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`1 / x`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.reciprocal(mx.array([2.0, -4.0]))
        array([0.5, -0.25], dtype=float32)
    """
    return MAPS["reciprocal"].apply(stream, x)


@public_map
def erf(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`erf(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.erf(mx.array([0.0, 1.0]))
        array([0, 0.842701], dtype=float32)
    """
    return MAPS["erf"].apply(stream, x)


@public_map
def sin(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`sin(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.sin(mx.array([0.0, 1.0]))
        array([0, 0.841471], dtype=float32)
    """
    return MAPS["sin"].apply(stream, x)


@public_map
def cos(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`cos(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.cos(mx.array([0.0, 1.0]))
        array([1, 0.540302], dtype=float32)
    """
    return MAPS["cos"].apply(stream, x)


@public_map
def tan(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`tan(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.tan(mx.array([0.0, 1.0]))
        array([0, 1.55741], dtype=float32)
    """
    return MAPS["tan"].apply(stream, x)


@public_map
def arcsin(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`arcsin(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.arcsin(mx.array([0.0, 0.5]))
        array([0, 0.523599], dtype=float32)
    """
    return MAPS["arcsin"].apply(stream, x)


@public_map
def arccos(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`arccos(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.arccos(mx.array([1.0, 0.5]))
        array([0, 1.0472], dtype=float32)
    """
    return MAPS["arccos"].apply(stream, x)


@public_map
def arctan(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`arctan(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.arctan(mx.array([0.0, 1.0]))
        array([0, 0.785398], dtype=float32)
    """
    return MAPS["arctan"].apply(stream, x)


@public_map
def sinh(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`sinh(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.sinh(mx.array([0.0, 1.0]))
        array([0, 1.1752], dtype=float32)
    """
    return MAPS["sinh"].apply(stream, x)


@public_map
def cosh(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`cosh(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.cosh(mx.array([0.0, 1.0]))
        array([1, 1.54308], dtype=float32)
    """
    return MAPS["cosh"].apply(stream, x)


@public_map
def tanh(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`tanh(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.tanh(mx.array([0.0, 1.0]))
        array([0, 0.761594], dtype=float32)
    """
    return MAPS["tanh"].apply(stream, x)


@public_map
def arcsinh(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`arcsinh(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.arcsinh(mx.array([0.0, 1.0]))
        array([0, 0.881374], dtype=float32)
    """
    return MAPS["arcsinh"].apply(stream, x)


@public_map
def arccosh(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`arccosh(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.arccosh(mx.array([1.0, 2.0]))
        array([0, 1.31696], dtype=float32)
    """
    return MAPS["arccosh"].apply(stream, x)


@public_map
def arctanh(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`arctanh(x)`, computed in float32 and rounded once.

    Args:
        x: The input.
        stream: The stream or device to run on.

    Returns:
        The result for each element.

    Example:
        >>> mlx_ops.arctanh(mx.array([0.0, 0.5]))
        array([0, 0.549306], dtype=float32)
    """
    return MAPS["arctanh"].apply(stream, x)
