"""Checks the candidates for a class of shape, times them, and picks one."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.runtime import tuned
from mlx_ops.runtime.launch import Arrays
from mlx_ops.testing import measure, parallel

Run = Callable[..., Any]

_MARGIN = 1.01  # by which a launch config must beat the default, so that noise changes little
_WRONG = 0.1  # an error that no rounding explains
_ROUNDS = 5
_FINALISTS = 3


class Trial(NamedTuple):
    """One class of shape.

    Attributes:
        shape: The class, as `runtime/tuned.py` names it.
        candidates: The choices to try beside the default.
        inputs: Makes arrays of the class.
        function: Runs the op on them.
        judge: From inputs, makes the function that gives a candidate's error against float64.
    """

    shape: str
    candidates: Sequence[Any]
    inputs: Callable[[], Arrays]
    function: Run
    judge: Callable[[Arrays], Callable[[Run], float]]


class Family(NamedTuple):
    """Trials whose kernels are much the same, and so are best compiled by one process."""

    name: str
    trials: Sequence[Trial]


class Finding(NamedTuple):
    """The outcome of a trial. Times are in seconds.

    Attributes:
        family: Its family's name.
        shape: Its class.
        choice: The fastest candidate that is as accurate as the default, or None for the default.
        before: The time of the default.
        after: That of the choice.
        builtin: That of MLX's own kernel, if it was a candidate and is as accurate.
        failures: Why any launch configs were thrown out.
    """

    family: str
    shape: str
    choice: Any
    before: float
    after: float
    builtin: float | None
    failures: tuple[str, ...]


class Deadlines(NamedTuple):
    """When to stop compiling and when to stop timing, by `time.time()`."""

    compiling: float
    timing: float


def _under(choices: tuned.Choices, function: Run) -> Run:
    """`function`, traced with these choices, so that calls of different ones can take turns."""

    def call(*inputs: mx.array) -> Any:
        with tuned.trying(choices):
            return function(*inputs)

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
    batch = 8 if inputs[-1].size >= tuned.LARGE else 40
    times = measure.seconds([(_chained(run), inputs) for run in runs], batch, 1)
    finalists = sorted({0, *sorted(range(len(runs)), key=times.__getitem__)[:_FINALISTS]})
    careful = measure.seconds([(_chained(runs[i]), inputs) for i in finalists], batch, _ROUNDS)
    found = dict(zip(finalists, careful, strict=True))
    return [found.get(i, math.inf) for i in range(len(runs))]


def _finding(
    family: str, trial: Trial, passed: list[tuple[Any, Run]], failures: list[str], deadline: float
) -> Finding | None:
    if time.time() > deadline:
        return None
    mx.eval(inputs := trial.inputs())
    choices, times = [choice for choice, _ in passed], _times([run for _, run in passed], inputs)
    best = min(range(len(times)), key=times.__getitem__)
    if choices[best] != tuned.BUILTIN and times[best] * _MARGIN > times[0]:
        best = 0
    builtin = times[choices.index(tuned.BUILTIN)] if tuned.BUILTIN in choices else None
    return Finding(
        family, trial.shape, choices[best], times[0], times[best], builtin, tuple(failures)
    )


def _prepared(
    family: str, trial: Trial, earlier: tuned.Choices, deadlines: Deadlines
) -> parallel.Timer[Finding | None]:
    """Compile and check each candidate. One that is less accurate than the default is not timed."""
    if time.time() > deadlines.compiling:
        return lambda: None
    error_of, default = trial.judge(trial.inputs()), _under(earlier, trial.function)
    limit, failures = error_of(default), []
    if not limit <= _WRONG:  # No candidate can be judged against it.
        failures.append(f"every candidate, since the default's own error is {limit:.1e}")
        trial = trial._replace(candidates=())
    passed: list[tuple[Any, Run]] = [(None, default)]
    for choice in trial.candidates:
        if time.time() > deadlines.compiling:
            return lambda: None
        run = _under({**earlier, family: {trial.shape: choice}}, trial.function)
        try:
            error = error_of(run)
        except (RuntimeError, ValueError) as refusal:  # The device cannot compile or launch it.
            failures.append(f"{choice}: {str(refusal).splitlines()[0]}")
            continue
        if error <= 1.25 * limit + 2e-6:
            passed.append((choice, run))
        elif choice != tuned.BUILTIN:
            failures.append(f"{choice}: its error is {error:.1e}, and the default's {limit:.1e}")
    measure.release()
    return partial(_finding, family, trial, passed, failures, deadlines.timing)


def _prepare(
    families: Callable[[], list[Family]],
    earlier: tuned.Choices,
    deadlines: Deadlines,
    rank: int,
    jobs: int,
) -> Iterator[parallel.Timer[Finding | None]]:
    # The costliest families come first, so dealing them back and forth evens out the processes.
    ranks = itertools.cycle([*range(jobs), *reversed(range(jobs))])
    for family in itertools.compress(families(), (each == rank for each in ranks)):
        for trial in family.trials:
            yield _prepared(family.name, trial, earlier, deadlines)


def search(
    families: Callable[[], list[Family]], earlier: tuned.Choices, deadlines: Deadlines, jobs: int
) -> list[Finding | None]:
    """A finding for each trial, or None where time ran out. `earlier` choices are in force."""
    if not (sizes := [len(family.trials) for family in families()]):
        return []
    return parallel.run(
        partial(_prepare, families, earlier, deadlines), sum(sizes), min(jobs, len(sizes))
    )
