"""Turns the graphs of a function and of its VJP into expressions over rows."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_ops.runtime.autodiff import pull_back
from mlx_ops.runtime.launch import Arrays, Function, Shape
from mlx_ops.tracing import layout, table
from mlx_ops.tracing.expressions import Builder, Expression
from mlx_ops.tracing.graph import CannotTraceError, Graph, Primitive, Spec, graph_of
from mlx_ops.tracing.layout import Axes, Domain

# The VJP of a power computes its exponent, which must be known to avoid `pow`.
_FOLDED: dict[str, Callable[..., float]] = {"Add": operator.add, "Subtract": operator.sub}
_SHIFTED_BY_A_MAX = {"Max", "Min", "Softmax", "LogSumExp"}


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


def _is_a_view(graph: Graph, primitive: Primitive) -> bool:
    if primitive.name == "Transpose":
        shape = graph.specs[primitive.inputs[0]].shape
        moved = [axis for axis in primitive.arguments[0] if shape[axis] > 1]
        return moved == sorted(moved)
    return primitive.name in table.RESHAPES or primitive.name == "Broadcast"


def _check_primitives(graph: Graph) -> None:
    for each in graph.primitives:
        if each.name not in layout.ROW_OPS and not _is_a_view(graph, each):
            table.text_of(table.name_of(each), graph.specs[each.output].dtype)


class _Translation:
    """The expression for each array of a graph.

    A constant stays a Python number until it is used. MLX merges equal constants, so each use gets
    a run-time number of its own, and new values then give the same text.
    """

    def __init__(
        self, graph: Graph, axes: Mapping[str, Axes], columns: int, linear: Collection[str] = ()
    ) -> None:
        """`linear` names the arrays that a VJP makes from its cotangents."""
        self._graph, self._axes, self._columns, self._linear = graph, axes, columns, linear
        self._builder, self._values = Builder(), dict[str, Expression | float](graph.constants)
        # An element must equal its row's max exactly, in whichever pass it is computed.
        has_max = any(table.name_of(each) in _SHIFTED_BY_A_MAX for each in graph.primitives)
        self._products = table.ROUNDED_PRODUCTS if has_max else {}
        for place, name in enumerate(graph.inputs):
            own, per_element = self._type(name), self._has_columns(name)
            self._values[name] = Expression("input", own, number=place, per_element=per_element)
        for each in graph.primitives:
            self._values[each.output] = self._translated(each)

    def __getitem__(self, name: str) -> Expression:
        if isinstance(value := self._values[name], Expression):
            return value
        own = self._type(name)
        return Expression("number", own, number=float(value) if own == "float" else int(value))

    def _type(self, name: str) -> str:
        return table.type_of(self._graph.specs[name].dtype)

    def _has_columns(self, name: str) -> bool:
        return layout.has_columns(self._axes.get(name, ()), self._columns)

    def _translated(self, primitive: Primitive) -> Expression | float:
        name, own = table.name_of(primitive), self._type(primitive.output)
        dtype, given = self._graph.specs[primitive.output].dtype, primitive.inputs
        numbers = [x for each in given if not isinstance(x := self._values[each], Expression)]
        widens = name == "AsType" and dtype == mx.float32 and self._type(given[0]) == "float"
        if widens or _is_a_view(self._graph, primitive):
            return self._values[given[0]]
        if primitive.name in layout.ROW_OPS:
            return self._row_op(name, given[0], primitive.output)
        text = table.text_of(name, dtype)
        if own == "float":
            if name in _FOLDED and len(numbers) == 2:
                return float(np.float32(_FOLDED[name](*numbers)))
            if name == "Power" and (power := table.POWERS.get(self._values[given[1]])):  # type: ignore[arg-type]
                return self._builder.formula(own, power, self[given[0]])
            text = self._products.get(name, text)
        return self._builder.formula(own, text, *map(self.__getitem__, given))

    def _row_op(self, name: str, source: str, output: str) -> Expression:
        x, own = self[source], self._type(output)
        formula, reduction = self._builder.formula, self._builder.reduction
        if source in self._linear and (self._has_columns(output) or not self._has_columns(source)):
            # This is the VJP of a broadcast across rows. All that follows is linear, so the sum
            # can wait until the end.
            return x
        if name == "Prod" or x.type not in ("float", "bool"):
            raise CannotTraceError.uses(name if name == "Prod" else f"{name} of integers")
        if name == "Sum":
            return formula(own, f"{own}({{0}}.sum)", reduction("Sum", x))
        if name in ("Max", "Any"):
            return formula(own, f"{own}({{0}}.value())", reduction("Max", x))
        if name in ("Min", "All"):
            negated = formula("float", "-float({0})", x)
            return formula(own, f"{own}(-{{0}}.value())", reduction("Max", negated))
        state = reduction("Exponentials", x)
        if name == "LogSumExp":
            return formula(own, "{0}.max + log({0}.sum)", state)
        factor = formula(own, "normalizer({0}.sum, false)", state)
        return formula(own, "fast_exp({0} - {1}.max) * {2}", x, state, factor)


def programs_of(function: Function, specs: Sequence[Spec]) -> tuple[Program, Program]:
    """The programs of a function and of its VJP, on arrays that are not empty.

    The VJP takes the inputs, and a cotangent for each float result. It gives the gradient of each
    float input.
    """
    _check_primitives(graph := graph_of(function, specs))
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
    values = _Translation(graph, axes, math.prod(domain.columns))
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
    inputs, outputs = (
        [k for k, spec in enumerate(each) if table.is_float(spec.dtype)]
        for each in (specs, results)
    )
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
    values = _Translation(graph, layout.of_all(graph, linear, columns, linear), columns, linear)
    gradients = [
        Result(values[name], forward.inputs[k] * (name in linear))
        for name, k in zip(graph.outputs, inputs, strict=True)
    ]
    shapes = forward.inputs + [forward.results[k].shape for k in outputs]
    return Program(forward.domain, shapes, gradients)
