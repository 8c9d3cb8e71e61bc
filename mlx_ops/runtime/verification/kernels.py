"""Decides whether the kernels of a pass are sound, by comparing them with plain MLX."""

import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_ops.runtime.backends import Context, state, use_backend
from mlx_ops.runtime.launch import LARGE_ARRAY
from mlx_ops.runtime.passes import Arrays, Function, Trace, needed, trace
from mlx_ops.runtime.verification import record
from mlx_ops.runtime.verification.examples import Maker, makers

Example = Callable[[Arrays, Maker], Arrays]

# How far a result may be from the oracle's, relative to its size. The first table is for kernels
# that round their partial results, by the coarsest type of their inputs. On CUDA and on an M5 the
# oracle multiplies with 10 bits. The second is for kernels that round once, by their results.
_TOLERANCES = {mx.bfloat16: 2**-5, mx.float16: 2**-7, mx.float32: 2**-7}
_EXACT_TOLERANCES = {mx.bfloat16: 2**-7, mx.float16: 2**-10, mx.float32: 2**-13}
_ELEMENT_MARGIN = 4  # One element may be this many times as far off as the whole.

# MLX raises RuntimeError for a lack of memory, as it does for a kernel that does not compile.
_OUT_OF_MEMORY = re.compile("malloc|out of memory|insufficient memory", re.IGNORECASE)

_verdicts: dict[tuple[Context, str], bool] = {}
_blamed: dict[str, str] = {}  # what a warning has said, by each kernel that it has named


class Verification(NamedTuple):
    """How to verify an op, and how to do without its kernels.

    Attributes:
        example: Makes arrays that can stand for the arrays of a call. It reads none of its values.
        fallback: What takes the op's place, if its reference is too slow or too large for that.
        oracle: The right results from float32 arrays, if the fallback cannot be trusted for them.
        backward_oracle: The oracle to differentiate, if its derivative has jumps. It first takes
            the outputs that the kernels saved, which tell on which side of a jump they were.
        case: Tells apart calls that take the same kernels down different paths.
        exact: Whether the kernels round only their results.
    """

    example: Example
    fallback: Function | None = None
    oracle: Function | None = None
    backward_oracle: Callable[[Arrays, Arrays], Arrays] | None = None
    case: str = ""
    exact: bool = False


class _Fault(NamedTuple):
    kernels: set[str]
    symptom: str


def are_sound(
    context: Context, ours: Function, oracle: Function, how: Verification, arrays: Arrays
) -> bool:
    """Whether the kernels that the pass `ours` launches for these arrays give right results.

    They run on the smallest example for which the pass takes the very same kernels. That happens
    once, and a failure gets a warning. It works inside any transform, since no example depends on
    a tracer.

    Raises:
        Exception: Any error that is not a kernel's fault. It decides nothing.
    """
    if not (kernels := (real := trace(ours, arrays)).compiled_names()):
        return True
    key = " ".join((how.case, *sorted(kernels)))
    if (context, key) not in _verdicts and record.has_passed(context, key):
        _verdicts[context, key] = True
    if (context, key) not in _verdicts:
        traced, example = _smallest_example(ours, how, arrays, real)
        fault = _find_fault(traced, oracle, example, how.exact)
        _verdicts[context, key] = fault is None
        if fault is None:
            record.add(context, key)
        else:
            _blame(fault)
    return _verdicts[context, key]


def _smallest_example(
    ours: Function, how: Verification, arrays: Arrays, real: Trace
) -> tuple[Trace, Arrays]:
    """The trace and the arrays of an example that launches the kernels of the `real` call."""
    sizes = (x.size for step in real.steps for x in (*step.inputs, *step.outputs))
    state.wide_offsets = max(sizes) >= LARGE_ARRAY  # An example of that size would take gigabytes.
    try:
        for maker in makers(arrays):
            traced = trace(ours, example := how.example(arrays, maker))
            if traced.compiled_names() == real.compiled_names():
                break
    finally:
        state.wide_offsets = False
    return traced, example


def detached(arrays: Arrays) -> Arrays:
    """The values of the arrays in float32, without the graph that made them.

    A backward pass is verified inside a VJP. There MLX keeps every array of a graph that it has
    evaluated, for as long as the results live.
    """
    mx.eval(floats := [x.astype(mx.float32) for x in arrays])
    return [mx.array(np.asarray(x)) for x in floats]


def _find_fault(traced: Trace, oracle: Function, example: Arrays, exact: bool) -> _Fault | None:
    mx.eval(example)
    with use_backend("reference"):
        wanted = detached(
            oracle([x.astype(mx.float32) if x.dtype in _TOLERANCES else x for x in example])
        )
    values = dict(zip(traced.inputs, example, strict=True))
    for step in traced.steps:
        try:
            mx.eval(outputs := step.function(*(values[each] for each in step.inputs)))
        except Exception as error:
            if (
                step.kernel is None
                or type(error) is MemoryError
                or _OUT_OF_MEMORY.search(str(error))
            ):
                raise
            cause = " ".join(str(error).split())[:500]
            return _Fault({step.kernel.name}, f"cannot run on this device ({cause})")
        values.update(zip(step.outputs, outputs, strict=True))

    coarsest = max(_TOLERANCES.get(x.dtype, 0) for x in (*example, *values.values()))
    for result, want in zip(traced.results, wanted, strict=True):
        tolerance = _EXACT_TOLERANCES.get(result.dtype, 0) if exact else coarsest
        if not (error_size := _error(values[result], want)) <= tolerance:
            steps = needed(traced.steps, [result])
            names = {step.kernel.name for step in steps if step.kernel is not None}
            return _Fault(names, f"is wrong on this device, by {error_size:.2g} of a result's size")
    return None


def _error(got: mx.array, want: mx.array) -> float:
    """The error of the whole, or a share of the worst element's if that is more. It may be NaN.

    An element that is small because its terms cancel is judged by the size of its neighbours.
    """
    got, want = (x.astype(mx.float32)[None] for x in (got, want))
    errors, squares = mx.abs(got - want), mx.square(want)
    typical = mx.sqrt(squares.mean()) + 1e-30
    sizes = mx.abs(want) + mx.sqrt(squares.mean(-1, keepdims=True)) + typical
    whole = mx.sqrt(mx.square(errors).mean()) / typical
    return float(mx.maximum(whole, (errors / sizes).max() / _ELEMENT_MARGIN))


def _blame(fault: _Fault) -> None:
    """Warn, unless the fault may be that of a kernel which has been named already."""
    if fault.kernels.isdisjoint(_blamed):
        finding = f"our kernel {' or '.join(sorted(fault.kernels))} {fault.symptom}"
        _blamed.update(dict.fromkeys(fault.kernels, finding))
        warnings.warn(
            f"[mlx_ops] {finding}. MLX's own ops take its place, so results are right but slower. "
            "The fault is ours, not your model's: please report it, with the output of "
            "python -m mlx_ops.",
            stacklevel=1,
        )


def findings() -> list[str]:
    """The faults that this process has found."""
    return [*dict.fromkeys(_blamed.values())]


def forget() -> None:
    """Forget this process's verdicts. Plans keep theirs, so clear those too."""
    _verdicts.clear()
    _blamed.clear()
