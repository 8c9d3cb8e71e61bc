"""Checks the candidates for a bucket of shapes, times them, and stores the best."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.families.trial import Run, Trial
from mlx_ops.measure import parallel, timing
from mlx_ops.runtime import tuned
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import Arrays

_MARGIN = 1.01  # A launch config must beat the default by this, so that noise changes little.
_WRONG = 0.1  # an error that no rounding explains
_ROUNDS = 5
_FINALISTS = 3


class Finding(NamedTuple):
    """The outcome of a trial. Times are in seconds.

    Attributes:
        key: The kernel and type that it tuned.
        bucket: Its bucket.
        choice: The fastest candidate that is as accurate as the default, or None for the default.
        before: The time of the default.
        after: The time of the choice.
        builtin: The time of MLX's own kernel, if it was a candidate and is as accurate.
        failures: Why any launch configs were thrown out.
    """

    key: str
    bucket: str
    choice: Any
    before: float
    after: float
    builtin: float | None
    failures: tuple[str, ...]


class Deadlines(NamedTuple):
    """When to stop compiling and when to stop timing, by `time.time()`."""

    compiling: float
    timing: float


def _under(trial: Trial, choice: Any) -> Run:
    """The trial's function, traced with one choice, so that several choices can take turns."""
    choices = {trial.key: {} if choice is None else {trial.bucket: choice}}

    def call(*inputs: mx.array) -> Any:
        with tuned.trying(choices):
            return trial.function(*inputs)

    return mx.compile(call)


def _chained(run: Run) -> Run:
    """Each call is sent off by itself, and so runs after the one before, as those of a model do.

    Calls in one command buffer overlap, even under `mx.depends`. A launch that is too small for
    the GPU then fills it with its neighbours, shares their reads, and seems the fastest of all.
    """

    def call(*inputs: mx.array) -> Any:
        mx.async_eval(results := run(*inputs))
        return results

    return call


def _times(runs: list[Run], inputs: Arrays) -> list[float]:
    """All are timed briefly, and then the default and the fastest few with care."""
    # Small arrays are bound by the host, whose noise takes more calls to average out.
    batch = 8 if max(array.size for array in inputs) >= tuned.LARGE else 40
    times = timing.seconds([(_chained(run), inputs) for run in runs], batch, 1)
    finalists = sorted({0, *sorted(range(len(runs)), key=times.__getitem__)[:_FINALISTS]})
    careful = timing.seconds([(_chained(runs[i]), inputs) for i in finalists], batch, _ROUNDS)
    found = dict(zip(finalists, careful, strict=True))
    return [found.get(i, math.inf) for i in range(len(runs))]


def _finding(
    trial: Trial, passed: list[tuple[Any, Run]], failures: list[str], deadline: float
) -> Finding | None:
    if time.time() > deadline:
        return None
    mx.eval(inputs := trial.inputs())
    choices, times = [choice for choice, _ in passed], _times([run for _, run in passed], inputs)
    best = min(range(len(times)), key=times.__getitem__)
    if choices[best] != tuned.BUILTIN and times[best] * _MARGIN > times[0]:
        best = 0
    builtin = times[choices.index(tuned.BUILTIN)] if tuned.BUILTIN in choices else None
    trial.tunable.save(context_of(None), trial.dtype, trial.bucket, choices[best])
    return Finding(
        trial.key, trial.bucket, choices[best], times[0], times[best], builtin, tuple(failures)
    )


def _prepared(trial: Trial, deadlines: Deadlines) -> parallel.Timer[Finding | None]:
    """Compile and check each candidate. One that is less accurate than the default is not timed."""
    if time.time() > deadlines.compiling:
        return lambda: None
    error_of, default = trial.judge(trial.inputs()), _under(trial, None)
    limit, failures = error_of(default), []
    if not limit <= _WRONG:  # No candidate can be judged against it.
        failures.append(f"every candidate, since the default's own error is {limit:.1e}")
        trial = trial._replace(candidates=())
    passed: list[tuple[Any, Run]] = [(None, default)]
    for choice in trial.candidates:
        if time.time() > deadlines.compiling:
            return lambda: None
        run = _under(trial, choice)
        try:
            error = error_of(run)
        except (RuntimeError, ValueError) as refusal:  # The device cannot compile or launch it.
            failures.append(f"{choice}: {str(refusal).splitlines()[0]}")
            continue
        if error <= 1.25 * limit + 2e-6:
            passed.append((choice, run))
        elif choice != tuned.BUILTIN:
            failures.append(f"{choice}: its error is {error:.1e}, and the default's {limit:.1e}")
    timing.release()
    return partial(_finding, trial, passed, failures, deadlines.timing)


def _by_kernel(trials: Iterable[Trial]) -> list[list[Trial]]:
    """The trials of one kernel share most of their compiling, and so go to one process."""
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.key].append(trial)
    return list(groups.values())


def _prepare(
    trials: Callable[[], list[Trial]], deadlines: Deadlines, rank: int, jobs: int
) -> Iterator[parallel.Timer[Finding | None]]:
    # Dealing the kernels back and forth evens out the processes.
    ranks = itertools.cycle([*range(jobs), *reversed(range(jobs))])
    for group in itertools.compress(_by_kernel(trials()), (each == rank for each in ranks)):
        for trial in group:
            yield _prepared(trial, deadlines)


def search(
    trials: Callable[[], list[Trial]], deadlines: Deadlines, jobs: int
) -> list[Finding | None]:
    """A finding for each trial, or None where time ran out. Each is stored as soon as it is made.

    `trials` is a function, so that each process can make them for itself.
    """
    if not (groups := _by_kernel(trials())):
        return []
    count = sum(map(len, groups))
    return [*parallel.run(partial(_prepare, trials, deadlines), count, min(jobs, len(groups)))]
