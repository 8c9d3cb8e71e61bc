"""Compiles in several processes at once, then times in one at a time."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from threading import BrokenBarrierError
from typing import Any, TypeVar

from tqdm import tqdm

import mlx_ops
from mlx_ops.measure.timing import release
from mlx_ops.runtime.device import gpu_memory

_PROCESS_BYTES = 3 << 30  # of GPU memory

Result = TypeVar("Result")
Timer = Callable[[], Result]


def default_jobs() -> int:
    """CUDA takes up to a second to compile each kernel, so there every core helps."""
    if mlx_ops.backend() != "cuda":
        return 1
    room = gpu_memory() // _PROCESS_BYTES
    return max(min(len(os.sched_getaffinity(0)), room, 16), 1)


def _timed(timers: list[Timer[Result]]) -> Iterator[Result]:
    for timer in timers:
        result = timer()
        release()
        yield result


def _worker(
    prepare: Callable[[int, int], Iterator[Timer[Result]]], rank: int, jobs: int, shared: Any
) -> None:
    barrier, lock, steps, results = shared
    try:
        timers = [steps.append(1) or timer for timer in prepare(rank, jobs)]
    except BaseException:
        barrier.abort()
        raise
    barrier.wait()
    with lock:
        for result in _timed(timers):
            results.append(result)


def run(
    prepare: Callable[[int, int], Iterator[Timer[Result]]], count: int, jobs: int
) -> Iterator[Result]:
    """Prepare `count` timers, then run them one at a time, and give each result as it is made.

    `prepare(rank, jobs)` compiles and checks one process's part. Several processes may do that at
    once, but none is timed until all are idle.
    """
    if jobs == 1:
        for timer in tqdm(prepare(0, 1), total=count):
            yield from _timed([timer])
        return
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(jobs, context) as pool,
        tqdm(total=2 * count) as bar,
    ):
        shared = manager.Barrier(jobs), manager.Lock(), manager.list(), manager.list()
        futures = [pool.submit(_worker, prepare, rank, jobs, shared) for rank in range(jobs)]
        given, is_running = 0, True
        while is_running:
            is_running, latest = bool(wait(futures, 1).not_done), shared[3][given:]
            given += len(latest)
            bar.update(len(shared[2]) + given - bar.n)
            yield from latest
        for future in sorted(futures, key=lambda f: isinstance(f.exception(), BrokenBarrierError)):
            future.result()  # the first failure, before those that it caused
