"""Tells floats, which have gradients, from the other types."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx

HALVES = (mx.bfloat16, mx.float16)


def is_float(dtype: mx.Dtype) -> bool:
    return bool(mx.issubdtype(dtype, mx.floating))


def is_float_array(value: Any) -> bool:
    return isinstance(value, mx.array) and is_float(value.dtype)


def float_positions(arrays: Iterable[Any]) -> list[int]:
    """The positions of the floats among arrays, or among other things that have a `dtype`."""
    return [k for k, each in enumerate(arrays) if is_float(each.dtype)]
