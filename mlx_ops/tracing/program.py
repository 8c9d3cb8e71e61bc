"""Turns the graphs of a function and of its VJP into expressions over rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlx_ops.runtime.autodiff import pull_back
from mlx_ops.runtime.dtypes import float_positions
from mlx_ops.runtime.launch import Arrays, Function, Shape
from mlx_ops.tracing import layout
from mlx_ops.tracing.expressions import Expression
from mlx_ops.tracing.graph import Spec, graph_of
from mlx_ops.tracing.layout import Axes, Domain
from mlx_ops.tracing.translation import Translation, check_primitives


class Result(NamedTuple):
    """An array that a program makes. Where its shape has a 1, `value` is summed along that axis."""

    value: Expression
    shape: Shape


class Program(NamedTuple):
    """What a kernel computes.

    The shapes of its inputs and results are those in the domain. An input that is not read has an
    empty shape, and so does a gradient that is zero.
    """

    domain: Domain
    inputs: list[Shape]
    results: list[Result]

    def batched(self, size: int) -> "Program":
        """The program for arrays with a new first axis."""
        return Program(
            self.domain._replace(rows=(size, *self.domain.rows)),
            [shape and (size, *shape) for shape in self.inputs],
            [Result(value, shape and (size, *shape)) for value, shape in self.results],
        )


def programs_of(function: Function, specs: Sequence[Spec]) -> tuple[Program, Program]:
    """The programs of a function and of its VJP, on arrays that are not empty.

    The VJP takes the inputs, and a cotangent for each float result. It gives the gradient of each
    float input.
    """
    check_primitives(graph := graph_of(function, specs))
    varying = layout.depending_on(graph, graph.inputs)
    used = [*graph.outputs, *(name for each in graph.primitives for name in each.inputs)]
    largest = max((graph.specs[name].shape for name in used), key=math.prod)
    length, size = layout.row_length(graph), math.prod(largest)
    results = [graph.specs[name] for name in graph.outputs]
    of_results = [layout.axes_of_result(each.shape, size, length or 1) for each in results]
    given = {
        name: own for name, own in zip(graph.outputs, of_results, strict=True) if name in varying
    }
    axes = layout.of_all(graph, given, length or 1)
    domain = layout.domain_of([axes.get(name, ()) for name in graph.inputs], largest, length)
    shapes = [domain.shape_of(axes[name]) if name in axes else () for name in graph.inputs]
    values = Translation(graph, axes, math.prod(domain.columns))
    made = zip(
        map(values.__getitem__, graph.outputs), map(domain.shape_of, of_results), strict=True
    )
    forward = Program(domain, shapes, [Result(*each) for each in made])
    return forward, _of_vjp(function, specs, forward, results, of_results)


def _of_vjp(
    function: Function,
    specs: Sequence[Spec],
    forward: Program,
    results: list[Spec],
    of_results: list[Axes],
) -> Program:
    inputs, outputs = float_positions(specs), float_positions(results)
    if not (inputs and outputs):
        return forward._replace(results=[])

    def floats(arrays: Arrays) -> Arrays:
        return [*map(function(arrays).__getitem__, outputs)]

    graph = graph_of(
        lambda arrays: pull_back(floats, arrays[: len(specs)], arrays[len(specs) :], inputs),
        [*specs, *(results[k] for k in outputs)],
    )
    columns = math.prod(forward.domain.columns)
    cotangents = zip(graph.inputs[len(specs) :], (of_results[k] for k in outputs), strict=True)
    linear = layout.of_cotangents(graph, dict(cotangents), columns)
    values = Translation(graph, layout.of_all(graph, linear, columns, linear), columns, linear)
    gradients = [
        Result(values[name], forward.inputs[k] * (name in linear))
        for name, k in zip(graph.outputs, inputs, strict=True)
    ]
    shapes = forward.inputs + [forward.results[k].shape for k in outputs]
    return Program(forward.domain, shapes, gradients)
