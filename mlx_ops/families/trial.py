"""What the tuner times, and how it judges the results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_ops.measure.accuracy import Floats, exact, largest_error
from mlx_ops.runtime import tuned
from mlx_ops.runtime.device import gpu_memory
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.tuned import Tunable

Run = Callable[..., Any]

TUNED_FLOATS = (mx.bfloat16, mx.float32)  # A launch config serves all types of one size.
SMALL_SIZE = 1 << 18


class Trial(NamedTuple):
    """One bucket of shapes of one kernel.

    Attributes:
        tunable: What is chosen.
        dtype: The type that the choice is for.
        bucket: The bucket, as the op names it.
        candidates: The choices to try beside the default, as the tuning file holds them.
        inputs: Makes arrays of the bucket.
        function: Runs the op on them.
        judge: From inputs, makes the function that gives a candidate's error against float64.
    """

    tunable: Tunable[Any]
    dtype: mx.Dtype
    bucket: str
    candidates: Sequence[Any]
    inputs: Callable[[], Arrays]
    function: Run
    judge: Callable[[Arrays], Callable[[Run], float]]

    @property
    def key(self) -> str:
        return self.tunable.key(self.dtype)


def large_size() -> int:
    """The elements of an array that no cache of this device holds."""
    return min(max(1 << (gpu_memory() >> 9).bit_length() - 1, tuned.LARGE), 1 << 27)


def compared_sizes() -> dict[str, int]:
    """The elements at which each bucket of `tuned.size_bucket` is compared with MLX."""
    return {"small": SMALL_SIZE, "large": large_size()}


def judge_of(
    true: Callable[..., Sequence[Floats]],
    sample: Callable[[mx.array], mx.array],
    inputs: Arrays,
    axes: tuple[int, ...] = (-1,),
) -> Callable[[Run], float]:
    """Compares the same part of each result with what `true` makes of that part of the inputs."""
    with np.errstate(all="ignore"):
        wanted = true(*(exact(sample(array)) for array in inputs))

    def error_of(run: Run) -> float:
        mx.eval(results := run(*inputs))
        return max(
            largest_error(sample(got), want, axes)
            for got, want in zip(results, wanted, strict=True)
        )

    return error_of


def some_rows(x: mx.array) -> mx.array:
    """The first rows and the last, which are enough to judge by."""
    return mx.concatenate([x[:3], x[-1:]])
