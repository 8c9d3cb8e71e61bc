"""Argument checks. Each error names the op and the cause."""

import numbers
import operator
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from mlx_ops.ops.scores import Scoring
from mlx_ops.runtime.backends import StreamOrDevice
from mlx_ops.runtime.launch import Shape

Mask = mx.array | Literal["causal"] | None
Reduction = Literal["none", "mean", "sum"]
DivergenceKind = Literal["forward_kl", "reverse_kl", "js"]

FLOAT32_MAX = 3.4028234663852886e38


class UnsupportedTypeError(TypeError, ValueError):
    """An array's type is not one that the op takes. MLX raises ValueError for that."""


def array(op: str, name: str, value: Any) -> mx.array:
    """`value` as an array. Like MLX's ops, takes Python scalars and NumPy arrays too."""
    if isinstance(value, mx.array):
        return value
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc" or value.dtype.char in "gG":
            raise UnsupportedTypeError(
                f"[{op}] {name} must hold numbers of a type that MLX has, got {value.dtype}."
            )
        # MLX takes neither negative strides nor another byte order.
        native: Any = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        return mx.array(native.copy() if min(native.strides, default=0) < 0 else native)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"[{op}] {name} must fit in int64, got {value}.")
    if isinstance(value, bool | int | float | complex):
        return mx.array(value)
    raise TypeError(f"[{op}] {name} must be an mx.array, got {type(value).__name__}.")


def number(op: str, name: str, value: Any) -> float:
    """`value` as a Python float. An array is refused, since reading it would force it."""
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"[{op}] {name} must be a Python number, got {type(value).__name__}.")
    return float(value)


def integer(op: str, name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"[{op}] {name} must be an int, got {type(value).__name__}.")
    return operator.index(value)


def scale(op: str, value: Any, name: str = "scale") -> float:
    checked = number(op, name, value)
    if not -FLOAT32_MAX <= checked <= FLOAT32_MAX:
        raise ValueError(f"[{op}] {name} must be finite in float32, got {checked}.")
    return checked


def cap(op: str, name: str, value: Any) -> float:
    """A cap, moved if need be to where it and its inverse are both normal float32 numbers."""
    checked = number(op, name, value)
    if not 0 < checked < float("inf"):
        raise ValueError(f"[{op}] {name} must be finite and positive, got {checked}.")
    return min(max(checked, 1e-37), 1e37)


def softcap(op: str, value: Any, name: str = "softcap") -> float | None:
    return None if value is None else cap(op, name, value)


def scoring(op: str, given_scale: Any, given_cap: Any, causal: bool = False) -> Scoring:
    return Scoring(scale(op, given_scale), softcap(op, given_cap), causal)


def axis(op: str, value: Any, rank: int) -> int:
    """An axis, counted from the front."""
    index = integer(op, "axis", value)
    if not -rank <= index < rank:
        raise ValueError(f"[{op}] axis {index} is out of range for an array of {rank} dimensions.")
    return index % rank


def axes(op: str, value: Any, rank: int) -> tuple[int, ...]:
    """None, an axis or a tuple or list of them, as a sorted tuple."""
    if value is None:
        return tuple(range(rank))
    if isinstance(value, list):
        value = tuple(value)
    found = [axis(op, each, rank) for each in (value if isinstance(value, tuple) else (value,))]
    if len(set(found)) < len(found):
        raise ValueError(f"[{op}] axes must not repeat, got {value}.")
    return tuple(sorted(found))


def broadcasts(op: str, name: str, shape: Shape, what: str, target: Shape) -> None:
    aligned = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(have not in (1, want) for have, want in aligned):
        raise ValueError(f"[{op}] {name} of shape {shape} does not broadcast to {what}, {target}.")


def real_type(op: str, name: str, dtype: mx.Dtype) -> None:
    if dtype == mx.complex64:
        raise UnsupportedTypeError(f"[{op}] {name} must be real, got {dtype}.")


def real(op: str, name: str, value: Any) -> mx.array:
    """`value` as an array that is not complex."""
    checked = array(op, name, value)
    real_type(op, name, checked.dtype)
    return checked


def promoted(dtype: mx.Dtype) -> mx.Dtype:
    """The type in which MLX's float functions return: integers and bools give float32."""
    return dtype if mx.issubdtype(dtype, mx.inexact) else mx.float32


def result_dtype(op: str, wanted: Any, given: mx.Dtype) -> mx.Dtype:
    if wanted is None:
        return promoted(given)
    kind = mx.complexfloating if given == mx.complex64 else mx.floating
    if not isinstance(wanted, mx.Dtype) or not mx.issubdtype(wanted, kind):
        raise TypeError(f"[{op}] dtype must be a float type that can hold {given}, got {wanted}.")
    return wanted


def mask(op: str, value: Any, shape: Shape, stream: StreamOrDevice) -> tuple[mx.array | None, bool]:
    """A `mask=` for scores of this shape, as (an array of their rank or None, whether causal)."""
    if value is None:
        return None, False
    choices = f'[{op}] mask must be "causal", a bool array or a float array'
    if isinstance(value, str):
        if value != "causal":
            raise ValueError(f"{choices}, got {value!r}.")
        if len(shape) < 2:
            raise ValueError(
                f'[{op}] a "causal" mask needs scores of shape (..., L, S), got {shape}.'
            )
        return None, True
    if not isinstance(value, mx.array | np.ndarray | np.generic):
        raise TypeError(f"{choices}, got {type(value).__name__}.")
    value = array(op, "mask", value)
    if value.dtype != mx.bool_ and not mx.issubdtype(value.dtype, mx.floating):
        raise TypeError(f"{choices}, got an array of {value.dtype}.")
    broadcasts(op, "mask", value.shape, "the scores", shape)
    return mx.expand_dims(value, list(range(len(shape) - value.ndim)), stream=stream), False


def segments(op: str, value: Any, batch: int, length: int) -> mx.array:
    """A `segments=` with the shape (batch, length)."""
    ids = array(op, "segments", value)
    if not mx.issubdtype(ids.dtype, mx.integer):
        raise UnsupportedTypeError(f"[{op}] segments must be integers, got {ids.dtype}.")
    if ids.shape not in ((length,), (1, length), (batch, length)):
        raise ValueError(
            f"[{op}] segments must have shape {(length,)} or {(batch, length)}, got {ids.shape}."
        )
    return mx.broadcast_to(ids, (batch, length))
