"""Repeats a function's launches without planning them again.

MLX replays no trace under a gradient, so a step that is not compiled would plan every launch of
every layer in Python. On a fast GPU, that takes as long as running them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.runtime import launch
from mlx_ops.runtime.launch import Arrays, Function, Named

_MAX_SHAPES = 256


class _Recording(NamedTuple):
    """Arrays are known by number: first the function's own, and then the results of each launch.

    Attributes:
        steps: For each launch, its launcher, the numbers of its inputs and its other arguments.
        results: The numbers of the function's results.
    """

    steps: list[tuple[Callable[..., Named], dict[str, int], tuple[Any, ...]]]
    results: list[int]

    def replay(self, arrays: Arrays) -> Arrays:
        arrays = [*arrays]
        for launcher, inputs, arguments in self.steps:
            named = {name: arrays[number] for name, number in inputs.items()}
            arrays += launcher(named, *arguments).values()
        return [arrays[number] for number in self.results]


def _record(function: Function, arrays: Arrays) -> tuple[Arrays, _Recording]:
    arrays = [*map(mx.array, arrays)]  # One array may be given twice now, and not the next time.
    launches: list[Any] = []
    token = launch.log.set(launches)
    try:
        results = function([*arrays])
    finally:
        launch.log.reset(token)
    arrays += [array for *_, made in launches for array in made.values()]
    numbers = {id(array): number for number, array in enumerate(arrays)}
    steps = [
        (launcher, {name: numbers[id(array)] for name, array in inputs.items()}, arguments)
        for launcher, inputs, arguments, _ in launches
    ]
    return results, _Recording(steps, [numbers[id(array)] for array in results])


def replayed(function: Function) -> Function:
    """`function`, run once for each set of shapes and types. It may use no op but `launch`."""
    recordings: dict[Any, _Recording] = {}

    def call(arrays: Arrays) -> Arrays:
        key = tuple([(array.shape, array.dtype) for array in arrays])
        if (recording := recordings.get(key)) is not None:
            return recording.replay(arrays)
        if len(recordings) >= _MAX_SHAPES:
            recordings.clear()
        results, recordings[key] = _record(function, arrays)
        return results

    return call
