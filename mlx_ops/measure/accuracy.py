"""How far a result is from one in float64."""

import math
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]


def exact(array: mx.array) -> Floats:
    """The values of an array: floats in float64, anything else as it is."""
    if not mx.issubdtype(array.dtype, mx.floating):
        return np.array(array)
    return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array, np.float64)


def largest_error(got: mx.array, want: Floats, axes: tuple[int, ...] | None = None) -> float:
    """The largest error of an element, over its own size and the typical one along `axes`."""
    have, finite = exact(got), np.isfinite(want)
    if not np.array_equal(have[~finite], want[~finite], equal_nan=True):
        return math.inf
    want, have = np.where(finite, want, 0.0), np.where(finite, have, 0.0)
    size = np.abs(want) + np.sqrt(np.mean(want**2, axes, keepdims=True)) + 1e-30
    return float(np.nan_to_num(np.abs(have - want) / size, nan=math.inf, posinf=math.inf).max())
