"""Calls whose results are known, and the inputs that the families make them from."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_ops.measure.accuracy import Floats, exact
from mlx_ops.runtime.launch import Shape

# These are relative to each element. A half type is allowed one rounding.
_FLOAT32 = 2e-5
_TOLERANCE = {mx.float32: _FLOAT32, mx.bfloat16: 2**-8 + _FLOAT32, mx.float16: 2**-11 + _FLOAT32}
_UNDERFLOW = {mx.float16: 2.0**-24}

EXAMPLE_SHAPE = (8, 4)
SCORING: Any = {"scale": 0.7, "softcap": 2.0}

# Rows of odd lengths, for each schedule of the row engine.
ODD_ROWS = [(9, 37), (4099, 5), (5, 2500), (3, 70003), (17, 40003), (17, 90003)]

Call = tuple[Callable[..., Any], Sequence[Any]]  # a function and its arguments


class Check(NamedTuple):
    """`ours`, `stock` and `true` each give a list of results; `true` from float64 inputs.

    Only an op that rounds values on its way to the results needs a `tolerance` of its own.
    """

    name: str
    inputs: Sequence[mx.array]
    ours: Callable[..., Sequence[mx.array]]
    stock: Callable[..., Sequence[mx.array]]
    true: Callable[..., Sequence[Floats]]
    tolerance: float | None = None

    @property
    def limit(self) -> float:
        return self.tolerance or _TOLERANCE.get(self.inputs[-1].dtype, 0)

    def error(self, results: Sequence[mx.array], wanted: Sequence[Floats]) -> float:
        """The largest error of any element, over its own size. It passes up to `limit`."""
        return max(self._error(got, want) for got, want in zip(results, wanted, strict=True))

    def _error(self, got: mx.array, want: Floats) -> float:
        """Where terms cancel, an element's size includes theirs, which shows in its neighbours."""
        have, finite = exact(got), np.isfinite(want)
        if have.shape != want.shape or not np.array_equal(have[~finite], want[~finite], True):
            return math.inf
        have, want = (np.atleast_1d(np.where(finite, x, 0).astype(float)) for x in (have, want))
        allowed = _UNDERFLOW.get(got.dtype, 1e-37) + np.zeros(want.shape)
        if self.tolerance or want.min(initial=0) < 0:
            squares = np.maximum(np.mean(want**2, -1, keepdims=True), np.mean(want**2))
            allowed += 2 * (self.tolerance or _FLOAT32) * np.sqrt(squares)
        worst = (np.abs(have - want) / (np.abs(want) + allowed / (self.limit or 1))).max(initial=0)
        return math.inf if np.isnan(worst) else float(worst)


class Example(NamedTuple):
    """One function of two arrays of `EXAMPLE_SHAPE`, by our ops and in NumPy."""

    ours: Callable[[mx.array, mx.array], Any]
    true: Callable[[Floats, Floats], Any]


def normal(shape: Shape, dtype: mx.Dtype = mx.float32, std: float = 3.0) -> mx.array:
    return (mx.random.normal(shape) * std).astype(dtype)


def offset(shape: Shape, dtype: mx.Dtype, by: int) -> mx.array:
    """A random row-major array that starts `by` elements past an aligned address."""
    values = normal((by + math.prod(shape),))
    return (values > 0 if dtype == mx.bool_ else values.astype(dtype))[by:].reshape(shape)


def listed(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    return lambda *inputs: [function(*inputs)]


# Given a function that makes an array of any shape, each makes a view of shape (6, 24) that is
# not a fresh row-major array.
LAYOUTS: dict[str, Callable[[Callable[[Shape], mx.array]], mx.array]] = {
    "transposed": lambda make: make((24, 6)).T,
    "reversed": lambda make: make((6, 24))[::-1, ::-1],
    "broadcast rows": lambda make: mx.broadcast_to(make((24,)), (6, 24)),
    "broadcast columns": lambda make: mx.broadcast_to(make((6, 1)), (6, 24)),
    "broadcast scalar": lambda make: mx.broadcast_to(make(()), (6, 24)),
    "strided": lambda make: make((12, 72))[::2, ::3],
    "column slice": lambda make: make((6, 31))[:, 5:29],
    "odd offset": lambda make: make((145,))[1:].reshape(6, 24),
}
