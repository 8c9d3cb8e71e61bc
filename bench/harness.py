"""Checks a case, then times it beside its baseline and a copy of as many bytes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from bench.tables import Result
from mlx_ops.families.benchmark import Case
from mlx_ops.measure import timing
from mlx_ops.measure.accuracy import exact
from mlx_ops.runtime.verification.kernels import findings

Timer = Callable[[], Result]


def _bytes_moved(case: Case) -> float:
    return math.prod(case.shape) * case.dtype.size * case.passes


def rounds_of(case: Case, rounds: int) -> int:
    """How many rounds to time. On the CPU no case is short enough to need more than the usual."""
    return rounds if mx.default_device().type == mx.cpu else rounds * case.repeats


def leaves(tree: Any) -> list[mx.array]:
    return list(dict(tree_flatten(tree)).values())


def _distance(ours: mx.array, stock: mx.array) -> float:
    """The norm of the difference over that of the stock result, on a sample from end to end."""
    step = max(ours.size >> 20, 1) | 1
    a, b = (exact(mx.contiguous(x.flatten()[(x.size - 1) % step :: step])) for x in (ours, stock))
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30))


def check(case: Case) -> None:
    """Raise unless our results are the baseline's, to within the baseline's own rounding."""
    known, inputs = len(findings()), case.inputs()
    mx.eval(inputs)
    theirs = None if case.stock is None else leaves((case.truth or case.stock)(*inputs))
    for function in filter(None, (case.ours, case.kernel)):
        ours = leaves(function(*inputs))
        mx.eval(ours)
        if theirs is None:  # too large for stock MLX; smaller cases compare the values
            worst = 0.0 if all(mx.isfinite(array).all() for array in ours) else math.nan
        else:
            worst = float(np.max([_distance(*pair) for pair in zip(ours, theirs, strict=True)]))
        if not worst <= (case.tolerance or (1e-3 if case.dtype == mx.float32 else 0.05)):
            raise ArithmeticError(f"{case.name} on {case.shape} is {worst:.2g} from stock MLX")
    if faults := findings()[known:]:  # The times would be those of MLX's ops.
        raise ArithmeticError(f"{case.name} on {case.shape}: {'; '.join(faults)}")


def _peak_mib(function: Callable[..., Any], inputs: Sequence[Any]) -> float:
    """The most of three calls. Once the allocator's cache is warm, the host runs further ahead."""
    return round(max(timing.peak_bytes(function, inputs) for _ in range(3)) / 2**20, 1)


def measured(case: Case, rounds: int) -> Result:
    inputs = case.inputs()
    functions = {"ours": case.ours, "stock": case.stock, "kernel": case.kernel}
    functions["checkpointed"] = case.checkpointed
    calls = {who: (function, inputs) for who, function in functions.items() if function}
    result: Result = {"group": case.group, "name": case.name, "shape": case.shape}
    result["dtype"] = timing.type_name(case.dtype)
    if case.flops:
        result["flops"] = case.flops
    if case.tokens:
        result["tokens"] = case.tokens
    if case.memory:
        result |= {f"{who}_mib": _peak_mib(*call) for who, call in calls.items()}
    if case.passes:
        calls["copy"] = timing.copy_of(_bytes_moved(case), case.dtype)
    mx.eval([arrays for _, arrays in calls.values()])
    result["batch"] = batch = timing.batch_within_memory(case.batch, _bytes_moved(case) / 2)
    rounds = rounds_of(case, rounds)
    times = dict(zip(calls, timing.round_times([*calls.values()], batch, rounds), strict=True))
    if "stock" in times:  # The noise is the interquartile range of the speed-up, over its median.
        low, middle, high = np.percentile(np.divide(times["stock"], times["ours"]), [25, 50, 75])
        result["noise"] = round(float((high - low) / middle), 3)
    return result | {
        f"{who}_us": round(float(np.median(each)) * 1e6 / case.calls, 2)
        for who, each in times.items()
    }
