"""`compare`, which checks and times a function beside a baseline."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_ops.measure import timing
from mlx_ops.measure.accuracy import Floats, exact, largest_error
from mlx_ops.measure.tables import markdown
from mlx_ops.ops import checks as check
from mlx_ops.runtime.autodiff import pull_back
from mlx_ops.runtime.backends import use_backend
from mlx_ops.runtime.dtypes import float_positions, is_float
from mlx_ops.runtime.launch import Arrays

_MAX_BATCH = 40  # calls in one `mx.eval`


class Side(NamedTuple):
    """One way to compute the result.

    Attributes:
        error: The largest error of an element, over its own size plus the typical size.
        seconds: The median time of a call, with Python's.
        peak_bytes: The most memory that a call takes beyond its inputs.
        share_of_copy: The time of a copy of the bytes that must move, over `seconds`.
    """

    error: float
    seconds: float
    peak_bytes: int
    share_of_copy: float


@dataclass(frozen=True)
class Comparison:
    """A function, its baseline, and that baseline under `mx.compile`. It prints as a table."""

    function: Side
    baseline: Side
    compiled: Side

    @property
    def speedup(self) -> float:
        """The function's speed over that of the faster baseline."""
        return min(self.baseline.seconds, self.compiled.seconds) / self.function.seconds

    def table(self, function: str = "function", baseline: str = "baseline") -> str:
        names = function, baseline, f"{baseline}, compiled"
        rows = [
            [
                name,
                f"{x.error:.1e}",
                f"{x.seconds * 1e6:,.1f}",
                f"{x.peak_bytes / 2**20:,.1f}",
                f"{x.share_of_copy:.0%}",
            ]
            for name, x in zip(names, vars(self).values(), strict=True)
        ]
        return markdown(["", "Error", "Time, us", "Peak, MiB", "Of a copy's speed"], rows)

    def __repr__(self) -> str:
        return f"{self.table()}\nSpeed over the faster baseline: {self.speedup:.2f}x"


def _results(function: Callable[..., Any], *arrays: mx.array) -> Arrays:
    return [*dict(tree_flatten(function(*arrays))).values()]


def _with_gradients(function: Callable[..., Any], inputs: int, *arrays: mx.array) -> Arrays:
    """The results and the gradients, from the inputs and a cotangent for each float result."""
    results: Arrays = []

    def floats(given: Arrays) -> Arrays:
        results.extend(_results(function, *given))
        return [y for y in results if is_float(y.dtype)]

    of = float_positions(arrays[:inputs])
    gradients = pull_back(floats, [*arrays[:inputs]], [*arrays[inputs:]], of)
    return results + gradients


def _in_float64(function: Callable[..., Arrays], arrays: Arrays) -> list[Floats]:
    with mx.stream(mx.cpu), use_backend("reference"):
        wide = (x.astype(mx.float64) if is_float(x.dtype) else x for x in arrays)
        return [exact(y) for y in function(*wide)]


def compare(
    function: Callable[..., Any],
    baseline: Callable[..., Any],
    *arrays: mx.array,
    grad: bool = False,
) -> Comparison:
    """Check and time a function beside a baseline, on the default device.

    Errors are against the baseline in float64, which runs on the CPU.

    Args:
        function: Takes the arrays, and gives an array or a tree of them.
        baseline: The same in plain MLX. It is timed as it is, and under `mx.compile`.
        *arrays: The inputs.
        grad: Whether to include the gradients of all float inputs, for random cotangents.

    Returns:
        The figures, which print as a table. `function`, `baseline` and `compiled` each have
        `error`, `seconds`, `peak_bytes` and `share_of_copy`, and `speedup` is over the faster one.

    Example:
        >>> x = mx.random.normal((64, 256))
        >>> mlx_ops.compare(mlx_ops.exp, mx.exp, x).function.error < 1e-6
        True
    """
    if not (callable(function) and callable(baseline)):
        raise TypeError("[compare] function and baseline must be callable.")
    inputs = [check.real("compare", "an input", x) for x in arrays]
    if not inputs or not all(x.size for x in inputs):
        raise ValueError("[compare] needs one or more arrays, none of them empty.")
    calls = [partial(_results, each) for each in (function, baseline)]
    results, expected = (call(*inputs) for call in calls)
    ours, theirs = [y.shape for y in results], [y.shape for y in expected]
    if ours != theirs:
        raise ValueError(f"[compare] function gives shapes {ours}, and baseline gives {theirs}.")
    read = sum(x.nbytes for x in inputs)
    moved = read + sum(y.nbytes for y in results)
    if grad:
        floats = [y for y in results if is_float(y.dtype)]
        if not floats or not any(is_float(x.dtype) for x in inputs):
            raise ValueError("[compare] grad=True needs a float input and a float result.")
        moved += read + sum(x.nbytes for x in inputs + floats if is_float(x.dtype))
        calls = [partial(_with_gradients, each, len(inputs)) for each in (function, baseline)]
        inputs += [
            mx.random.normal(y.shape, key=mx.random.key(k)).astype(y.dtype)
            for k, y in enumerate(floats)
        ]
    mx.eval(inputs)
    sides: list[timing.Call] = [*calls, mx.compile(calls[1])]
    wanted = _in_float64(calls[1], inputs)
    errors = [max(map(largest_error, side(*inputs), wanted)) for side in sides]
    peaks = [timing.peak_bytes(side, inputs) for side in sides]
    timed = [*((side, inputs) for side in sides), timing.copy_of(moved)]
    batch = timing.batch_within_memory(_MAX_BATCH, max(peaks))
    *times, copy = timing.seconds(timed, batch, rounds=5)
    return Comparison(*map(Side, errors, times, peaks, (copy / each for each in times)))
