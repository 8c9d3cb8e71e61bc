"""Compares two runs of a model on a few tokens, module by module.

In the second run, each watched module's output is replaced by what it was in the first. So rounding
errors do not add up over the layers, and a tight tolerance suits a model of any depth.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.lm._probe import intercepted
from mlx_ops.runtime.internals import without_compile

# While it is set, our replacements take even the small calls that they would leave to mlx-lm.
in_trial = ContextVar("in_trial", default=False)


@contextmanager
def trial() -> Iterator[None]:
    """Inside it nothing is fused, since compiling would take far longer than the trial."""
    token = in_trial.set(True)
    try:
        with without_compile():
            yield
    finally:
        in_trial.reset(token)


def some_tokens(count: int, first: int = 0) -> mx.array:
    """One row of ids that any vocabulary has."""
    return mx.array([[(first + i * i + 3 * i) % 13 for i in range(count)]])


class Watcher:
    """Notes the outputs of modules in the order of their calls.

    Attributes:
        outputs: Those of the run so far. Of a tuple, only the first array counts.
        expected: What takes the place of each, if this is a second run.
    """

    def __init__(self) -> None:
        self.outputs: list[mx.array] = []
        self.expected: Sequence[mx.array] = ()

    def watch(self, module: nn.Module) -> nn.Module:
        """A copy of `module` whose outputs are noted."""
        watched: nn.Module = intercepted(module, "__call__", partial(self._call, module))
        return watched

    def _call(self, module: Callable[..., Any], *args: Any, **options: Any) -> Any:
        output = module(*args, **options)
        if type(output) is tuple and isinstance(output[0], mx.array):
            return self.note(output[0]), *output[1:]
        if isinstance(output, mx.array):
            return self.note(output)
        if hasattr(output, "__mlx_array__"):  # Its own uses are on trial too, so it is passed on.
            self.note(output.__mlx_array__())
        return output

    def note(self, output: mx.array) -> mx.array:
        number = len(self.outputs)
        self.outputs.append(mx.array(output))  # The model may change its own in place.
        return mx.array(self.expected[number]) if number < len(self.expected) else output

    def build(self, function: Callable[[], Any], expected: Sequence[mx.array] = ()) -> None:
        """Note the watched outputs during `function()`, and then its own result."""
        self.outputs, self.expected = [], expected
        self.note(function())

    def run(self, function: Callable[[], Any], expected: Sequence[mx.array] = ()) -> list[mx.array]:
        """All that `build` notes, evaluated."""
        self.build(function, expected)
        mx.eval(self.outputs)
        return self.outputs


def distance(got: mx.array, want: mx.array) -> float:
    """The norm of the difference over that of `want`. Infinities and NaNs must match."""
    a, b = (np.array(x.astype(mx.float32), np.float64) for x in (got, want))
    finite = np.isfinite(b)
    if a.shape != b.shape or not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return math.inf
    found = np.linalg.norm(a[finite] - b[finite]) / (np.linalg.norm(b[finite]) + 1e-30)
    return float(np.nan_to_num(found, nan=math.inf, posinf=math.inf))


def largest_distance(got: Sequence[mx.array], want: Sequence[mx.array]) -> float:
    return max(map(distance, got, want)) if len(got) == len(want) else math.inf
