"""`round`, the one map whose argument changes how integers are treated."""

import mlx.core as mx
import numpy as np

from mlx_ops.ops import checks as check
from mlx_ops.ops.elementwise.map import UNCHANGED, ZERO, Map
from mlx_ops.runtime.backends import StreamOrDevice
from mlx_ops.runtime.cache import cached

_WHOLE = Map("round", "rint(x)", ZERO, mx.round, UNCHANGED, mx.round, builtin=mx.round)


def _round_floats(x: mx.array, decimals: int) -> mx.array:
    x, wide = mx.stop_gradient(x), x.dtype == mx.float64
    unit = _unit(decimals, 308 if wide else 38)
    steps = x * unit if decimals > 0 else x / unit
    whole = mx.round(steps)
    rounded = mx.where(whole == 0, whole, whole / unit if decimals > 0 else whole * unit)
    return mx.where(mx.abs(steps) < 2.0 ** (52 if wide else 23), rounded, x)


def _unit(decimals: int, largest: int) -> float:
    """10 ** |decimals|. Past the type's range it saturates: all is kept, or all becomes 0."""
    return float("inf") if abs(decimals) > largest else 10.0 ** abs(decimals)


def _round_integers(x: mx.array, unit: int) -> mx.array:
    if unit == 0:
        return x ^ x
    zero, step = mx.array(0, mx.uint64), mx.array(np.array(unit, np.uint64))
    size = mx.where(x < 0, zero - x.astype(mx.uint64), x.astype(mx.uint64))
    steps, rest = size // step, size % step
    up = (rest > step // 2) | ((rest == step // 2) & (steps % 2 == 1))
    rounded = (steps + up) * step
    return mx.where(x < 0, zero - rounded, rounded).astype(x.dtype)


def _to_decimals(decimals: int, integers: bool) -> Map:
    if integers:
        unit = 10**-decimals if decimals > -20 else 0
        expression = "round_integer(x, uint64_t(args.unit))"
        return Map(
            "round",
            "",
            ZERO,
            lambda x: _round_integers(x, unit),
            expression,
            settings={"unit": unit},
        )
    return Map(
        "round",
        "round_to(x, args.unit, args.finer)",
        ZERO,
        lambda x: _round_floats(x, decimals),
        on_complex=lambda x: mx.round(x, decimals),
        settings={"unit": _unit(decimals, 38), "finer": decimals > 0},
    )


def round(a: mx.array, /, decimals: int = 0, stream: StreamOrDevice = None) -> mx.array:
    """`rint(a * 10 ** decimals) / 10 ** decimals`, with halves going to the even neighbour.

    Args:
        a: The input. Integers keep their type and never pass through float.
        decimals: How many decimal places to keep; negative for tens, hundreds and so on.
        stream: The stream or device to run on.

    Returns:
        An array of the same shape and type.

    Example:
        >>> mlx_ops.round(mx.array([15, 25]), -1)
        array([20, 20], dtype=int32)
    """
    if (decimals := check.integer("round", "decimals", decimals)) == 0:
        return _WHOLE.apply(stream, a)
    a = check.array("round", "the input", a)
    integers = not mx.issubdtype(a.dtype, mx.inexact)
    if integers and decimals > 0:
        return _WHOLE.apply(stream, a)
    return cached(_to_decimals, decimals, integers).apply(stream, a)
