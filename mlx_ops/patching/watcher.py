"""Compares two runs of a model on a few tokens, module by module.

In the second run, each watched module's output is replaced by what it was in the first. So rounding
errors do not add up over the layers, and a tight tolerance suits a model of any depth.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.patching.copies import intercepted
from mlx_ops.patching.notes import Noted
from mlx_ops.runtime.internals.transforms import without_compile


class Watcher:
    """Records the outputs of modules in the order of their calls.

    Attributes:
        outputs: The outputs of the run so far. Of a tuple, only the first array counts.
        expected: What takes the place of each, if this is a second run.
    """

    def __init__(self) -> None:
        self.outputs: list[mx.array] = []
        self.expected: Sequence[mx.array] = ()

    def watch(self, module: nn.Module) -> nn.Module:
        """A copy of `module` whose outputs are recorded."""
        watched: nn.Module = intercepted(module, "__call__", self._call)
        return watched

    def _call(self, call: Callable[..., Any], *args: Any, **options: Any) -> Any:
        output = call(*args, **options)
        if type(output) is tuple and isinstance(output[0], mx.array):
            return self.record(output[0]), *output[1:]
        if not isinstance(output, mx.array):
            return output
        expected = self.record(output)
        return output if isinstance(output, Noted) else expected  # What uses a note is checked too.

    def record(self, output: mx.array) -> mx.array:
        number = len(self.outputs)
        self.outputs.append(mx.array(output))  # The model may change its own in place.
        return mx.array(self.expected[number]) if number < len(self.expected) else output

    def run(self, function: Callable[[], Any], expected: Sequence[mx.array] = ()) -> list[mx.array]:
        """The watched outputs during `function()`, and then its own result, all evaluated."""
        self.outputs, self.expected = [], expected
        with without_compile():  # Fusing would take far longer than a run on a few tokens.
            self.record(function())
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
