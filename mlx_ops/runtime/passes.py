"""Binds the launches of a forward or backward pass, so that later calls only repeat them.

A pass is an ordinary function of arrays that uses `launch` for kernels and `apply` for MLX's ops.
To bind it, we run it once on placeholders, which have a shape and a type but no values. Those two
functions then note a step instead of running it. The pass's arithmetic on shapes, its choice of
launch configs and its kernels' settings are thus all done once.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

import mlx.core as mx

Arrays = list[mx.array]
Function = Callable[[Arrays], Arrays]
Result = TypeVar("Result", mx.array, Arrays)


class KernelName(NamedTuple):
    """What people call a kernel, and the compiled name, which stands for all of its source."""

    name: str
    compiled: str


class Step(NamedTuple):
    """A launch of one of our kernels, or some of MLX's ops."""

    function: Callable[..., Arrays]
    inputs: list["Placeholder"]
    outputs: list["Placeholder"]
    kernel: KernelName | None


class Placeholder:
    """Stands for an array while a pass is bound. MLX's functions refuse it, so use `apply`."""

    def __init__(self, shape: Sequence[int], dtype: mx.Dtype, steps: list[Step]) -> None:
        self.shape, self.dtype, self.steps = tuple(shape), dtype, steps
        self.ndim, self.size, self.itemsize = len(shape), prod(shape), dtype.size
        self.nbytes = self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def _view(self, function: Callable[[mx.array], mx.array]) -> mx.array:
        return apply(function, cast(mx.array, self))

    def __getitem__(self, index: Any) -> mx.array:
        return self._view(lambda x: x[index])

    def astype(self, dtype: mx.Dtype) -> mx.array:
        return (
            cast(mx.array, self) if dtype == self.dtype else self._view(lambda x: x.astype(dtype))
        )

    def reshape(self, *shape: Any) -> mx.array:
        return self._view(lambda x: x.reshape(*shape))

    def swapaxes(self, first: int, second: int) -> mx.array:
        return self._view(lambda x: x.swapaxes(first, second))


def add_step(
    function: Callable[..., Arrays],
    inputs: Sequence[Any],
    outputs: Iterable[tuple[Sequence[int], mx.Dtype]],
    kernel: KernelName | None = None,
) -> Arrays:
    """Note that `function` makes arrays of these shapes and types from some placeholders."""
    steps = inputs[0].steps
    steps.append(Step(function, [*inputs], [Placeholder(*each, steps) for each in outputs], kernel))
    return cast(Arrays, [*steps[-1].outputs])


def apply(function: Callable[..., Result], *arrays: mx.array) -> Result:
    """`function(*arrays)`, which gives an array or a list of them by MLX's ops.

    On placeholders it becomes a step of their pass. The function must then capture none of them.
    """
    if isinstance(arrays[0], mx.array):
        return function(*arrays)
    run: Any = function
    example = run(*(mx.zeros(each.shape, each.dtype) for each in arrays))  # It is never evaluated.
    if isinstance(example, mx.array):
        found = add_step(lambda *given: [run(*given)], arrays, [(example.shape, example.dtype)])
        return cast(Result, found[0])
    specs = [(each.shape, each.dtype) for each in example]
    return cast(Result, add_step(run, arrays, specs))


def after(array: mx.array, others: Sequence[mx.array]) -> mx.array:
    """`array`, but evaluated only once `others` are."""
    return apply(lambda x, *rest: cast(mx.array, mx.depends(x, rest)), array, *others)


def contiguous(array: mx.array) -> mx.array:
    return apply(mx.contiguous, array)


def broadcast(array: mx.array, shape: Sequence[int]) -> mx.array:
    return (
        array if array.shape == tuple(shape) else apply(lambda x: mx.broadcast_to(x, shape), array)
    )


def concatenated(arrays: Arrays, axis: int) -> mx.array:
    return arrays[0] if len(arrays) == 1 else apply(lambda *x: mx.concatenate([*x], axis), *arrays)


def needed(steps: list[Step], results: Iterable[Placeholder]) -> list[Step]:
    """The steps on which the results depend, in order."""
    wanted, found = set(results), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            found.append(step)
            wanted.update(step.inputs)
    return found[::-1]


class Trace(NamedTuple):
    """The steps that a pass needs, in order, to make its results from its inputs."""

    inputs: list[Placeholder]
    steps: list[Step]
    results: list[Placeholder]

    def compiled_names(self) -> set[str]:
        return {step.kernel.compiled for step in self.steps if step.kernel is not None}


def trace(function: Function, arrays: Arrays) -> Trace:
    """Run a pass on placeholders for these arrays. Nothing is compiled or launched."""
    steps: list[Step] = []
    inputs = [Placeholder(each.shape, each.dtype, steps) for each in arrays]
    results: Any = function(cast(Arrays, [*inputs]))
    return Trace(inputs, needed(steps, results), results)


def _picker(numbers: list[int]) -> Callable[[Arrays], Sequence[mx.array]]:
    """A quick function that picks these arrays from a list."""
    return (
        itemgetter(*numbers) if len(numbers) > 1 else itemgetter(slice(numbers[0], numbers[0] + 1))
    )


class BoundPass:
    """A pass, for arrays with the shapes and types of its first call."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._steps: list[tuple[Callable[..., Arrays], Callable[..., Any]]] = []
        self._results: Callable[..., Any] | None = None

    def _bind(self, arrays: Arrays) -> Callable[..., Any]:
        """Arrays are known by number: first the inputs, and then the outputs of each step."""
        inputs, steps, results = trace(self._function, arrays)
        known = [*inputs, *(each for step in steps for each in step.outputs)]
        number = {each: k for k, each in enumerate(known)}
        self._steps = [(s.function, _picker([number[each] for each in s.inputs])) for s in steps]
        self._results = _picker([number[each] for each in results])
        return self._results

    def __call__(self, arrays: Arrays) -> Arrays:
        results, known = self._results or self._bind(arrays), [*arrays]
        for function, inputs in self._steps:
            known += function(*inputs(known))
        return [*results(known)]
