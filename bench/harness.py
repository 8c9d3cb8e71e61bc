"""Checks a case, then times it beside its baseline and a copy of as many bytes."""

import math
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from threading import BrokenBarrierError
from typing import Any

import mlx.core as mx
import numpy as np
from tqdm import tqdm

from bench.case import Case, batch_of, leaves
from bench.tables import Result
from mlx_ops._selfcheck import measure
from mlx_ops._selfcheck.oracle import exact

Timer = Callable[[], Result]


def _distance(ours: mx.array, stock: mx.array) -> float:
    """The norm of the difference over that of the stock result, on a sample from end to end."""
    step = max(ours.size >> 20, 1) | 1
    a, b = (exact(mx.contiguous(x.flatten()[(x.size - 1) % step :: step])) for x in (ours, stock))
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30))


def release() -> None:
    """Hand cached memory back to the driver, which takes it only at a synchronisation."""
    mx.synchronize()
    mx.clear_cache()
    mx.synchronize()


def check(case: Case) -> None:
    """Raise unless our results are the baseline's, to within the baseline's own rounding."""
    inputs = case.inputs()
    mx.eval(inputs)
    ours = leaves(case.ours(*inputs))
    mx.eval(ours)
    if case.stock is None:  # too large for stock MLX; smaller cases compare the values
        worst = 0.0 if all(mx.isfinite(array).all() for array in ours) else math.nan
    else:
        pairs = zip(ours, leaves(case.stock(*inputs)), strict=True)
        worst = float(np.max([_distance(*pair) for pair in pairs]))
    if not worst <= (case.tolerance or (1e-3 if case.dtype == mx.float32 else 0.05)):
        raise ArithmeticError(f"{case.name} on {case.shape} is {worst:.2g} from stock MLX")


def _peak_mib(function: Callable[..., Any], inputs: Sequence[Any]) -> float:
    """The most of three calls. Once the allocator's cache is warm, the host runs further ahead."""
    return round(max(measure.peak_bytes(function, inputs) for _ in range(3)) / 2**20, 1)


def measured(case: Case, rounds: int) -> Result:
    inputs = case.inputs()
    calls: dict[str, tuple[Callable[..., Any], Sequence[Any]]] = {"ours": (case.ours, inputs)}
    if case.stock is not None:
        calls["stock"] = (case.stock, inputs)
    result: Result = {"group": case.group, "name": case.name, "shape": case.shape}
    result["dtype"] = measure.type_name(case.dtype)
    if case.memory:
        result |= {f"{who}_mib": _peak_mib(*call) for who, call in calls.items()}
    if case.passes:
        elements = int(math.prod(case.shape) * case.passes / 2)
        calls["copy"] = (mx.negative, [mx.random.normal((elements,)).astype(case.dtype)])
    mx.eval([arrays for _, arrays in calls.values()])
    result["batch"] = batch = batch_of(case)
    times = measure.seconds(list(calls.values()), batch, rounds * case.repeats)
    return result | {
        f"{who}_us": round(time * 1e6, 2) for who, time in zip(calls, times, strict=True)
    }


def _timed(timers: list[Timer]) -> Iterator[Result]:
    for timer in timers:
        result = timer()
        release()
        yield result


def _worker(
    prepare: Callable[[int, int], Iterator[Timer]], rank: int, jobs: int, shared: Any
) -> list[Result]:
    barrier, lock, steps = shared
    try:
        timers = [steps.append(1) or timer for timer in prepare(rank, jobs)]
    except BaseException:
        barrier.abort()
        raise
    barrier.wait()
    with lock:
        return [steps.append(1) or result for result in _timed(timers)]


def run(prepare: Callable[[int, int], Iterator[Timer]], count: int, jobs: int) -> list[Result]:
    """Prepare `count` timers, then run them one at a time.

    `prepare(rank, jobs)` compiles and checks one process's share. NVRTC takes seconds for each
    kernel, so several processes may do that at once; none is timed until all are idle.
    """
    if jobs == 1:
        return [result for timer in tqdm(prepare(0, 1), total=count) for result in _timed([timer])]
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(jobs, context) as pool,
        tqdm(total=2 * count) as bar,
    ):
        shared = manager.Barrier(jobs), manager.Lock(), manager.list()
        futures = [pool.submit(_worker, prepare, rank, jobs, shared) for rank in range(jobs)]
        while wait(futures, 1).not_done:
            bar.update(len(shared[2]) - bar.n)
        for future in sorted(futures, key=lambda f: isinstance(f.exception(), BrokenBarrierError)):
            future.result()  # the first failure, before those that it caused
        return [result for future in futures for result in future.result()]
