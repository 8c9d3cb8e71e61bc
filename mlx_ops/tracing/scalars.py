"""Traces a function of scalars that may index some operands, and writes its statements in MSL.

Each element that the function looks up is an input of its graph, and its offset is an output. So
the graph holds only elementwise ops, and its VJP gives the gradient of each such element.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.runtime.autodiff import pull_back
from mlx_ops.runtime.dtypes import float_positions, is_float
from mlx_ops.runtime.launch import Arrays, Named
from mlx_ops.tracing import layout
from mlx_ops.tracing.expressions import Expression
from mlx_ops.tracing.graph import CannotTraceError, Spec, graph_of, results_of
from mlx_ops.tracing.operands import Operand, operand
from mlx_ops.tracing.translation import ScalarTranslation, check_primitives

MAX_OPERATIONS = 200  # A kernel repeats them for each score that a lane holds.
_NOT_INDEXED = "it uses an operand other than by indexing each of its axes"


class Lookup(NamedTuple):
    """An element that a function reads. `gradient` is None unless the result varies with it."""

    operand: str
    offset: Expression
    value: Expression
    gradient: Expression | None


class ResultTypeError(TypeError):
    """A function gives the wrong kind of result. The message says what it gives."""


class ScalarFunction:
    """A function with its expressions, for operands of fixed shapes and types.

    Args:
        function: Takes the scalars, and then the operands. It sees half types as float32.
        name: The start of the names of its run-time numbers.
        scalars: The type of each scalar, by its text in MSL. A first float one has a gradient.
        operands: The operands, by the names under which a kernel has them as flat arrays.
        kind: The kind of type that the function must give.

    Attributes:
        result: The expression of its result.
        gradient: That of the first scalar's gradient, from the result's `cotangent`, if it has one.
        lookups: What it reads of the operands.
        numbers: Its constants, which a kernel takes as settings.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        scalars: Mapping[str, mx.Dtype],
        operands: Mapping[str, Spec],
        kind: mx.Dtype | mx.DtypeCategory,
    ) -> None:
        self._function, self._kind, self._count = function, kind, len(scalars)
        self._operands = {
            key: Spec(shape, mx.float32 if is_float(dtype) else dtype)
            for key, (shape, dtype) in operands.items()
        }
        specs = [Spec((), dtype) for dtype in scalars.values()]
        read = self._operands_read(specs)
        specs += [Spec((), self._operands[key].dtype) for key in read]
        floats = [] if kind == mx.bool_ else float_positions(specs)
        graph = graph_of(partial(self._with_gradients, floats), [*specs, Spec((), mx.float32)])
        check_primitives(graph)
        if any(math.prod(each.shape) != 1 for each in graph.specs.values()):
            raise CannotTraceError("it makes an array that is no scalar")

        values, linear = ScalarTranslation(graph), layout.depending_on(graph, graph.inputs[-1:])
        self.result, *rest = [values[each] for each in graph.outputs]
        of_floats = zip(floats, rest[len(read) :], graph.outputs[1 + len(read) :], strict=True)
        gradients = {k: value for k, value, output in of_floats if output in linear}
        inputs = [values[each] for each in graph.inputs]
        self.gradient, self._cotangent = gradients.get(0), inputs[-1]
        self.lookups = [
            Lookup(key, rest[k], inputs[self._count + k], gradients.get(self._count + k))
            for k, key in enumerate(read)
        ]
        self._names = dict(zip(inputs, scalars, strict=False)) | {self._cotangent: "cotangent"}
        self._name_all(name, [self.result, *gradients.values(), *rest[: len(read)]])

    def _result(self, scalars: Arrays, load: Callable[[str, mx.array], mx.array]) -> mx.array:
        operands = [operand(*spec, partial(load, key)) for key, spec in self._operands.items()]
        try:
            found = self._function(*scalars, *operands)
        except (TypeError, ValueError, AttributeError) as error:
            if Operand.__name__ in str(error):
                raise CannotTraceError(_NOT_INDEXED) from error
            raise
        if isinstance(found, Operand):
            raise CannotTraceError(_NOT_INDEXED)
        found = mx.array(found) if isinstance(found, bool | float) else found
        if not isinstance(found, mx.array) or not mx.issubdtype(found.dtype, self._kind):
            raise ResultTypeError(getattr(found, "dtype", type(found).__name__))
        return found

    def _operands_read(self, scalars: Sequence[Spec]) -> list[str]:
        """The operand of each lookup, in order. This also refuses a captured array."""
        read: list[str] = []

        def function(arrays: Arrays) -> Arrays:
            def load(key: str, offset: mx.array) -> mx.array:
                read.append(key)
                return offset.astype(self._operands[key].dtype)

            read.clear()
            return [self._result(arrays, load)]

        results_of(function, scalars)
        return read

    def _with_gradients(self, floats: list[int], arrays: Arrays) -> Arrays:
        """From the scalars, the elements and a cotangent: the result, offsets and gradients."""

        def function(given: Arrays) -> Arrays:
            offsets: Arrays = []

            def load(_: str, offset: mx.array) -> mx.array:
                offsets.append(offset)
                return given[self._count + len(offsets) - 1]

            result = self._result(given[: self._count], load)
            return [result.astype(mx.float32) if floats else result, *offsets]

        found = function(arrays[:-1])
        if not floats:
            return found
        cotangent = mx.broadcast_to(arrays[-1], found[0].shape)
        return found + pull_back(
            lambda given: function(given)[:1], arrays[:-1], [cotangent], floats
        )

    def _in_order(self, results: Iterable[Expression]) -> list[Expression]:
        """The results and all that they are made from, each after those that it reads."""
        offsets, found = {x.value: (x.offset,) for x in self.lookups}, dict[Expression, None]()
        stack = [*results][::-1]
        while stack:
            top = stack[-1]
            if missing := [x for x in offsets.get(top, top.operands) if x not in found]:
                stack += missing[::-1]
            else:
                found[stack.pop()] = None
        return [*found]

    def _name_all(self, name: str, results: list[Expression]) -> None:
        self.numbers: dict[str, float] = {}
        for each in self._in_order(results):
            if each.kind == "number":
                self.numbers[number := f"{name}_number{len(self.numbers)}"] = each.number
                self._names[each] = f"{each.type}(args.{number})"
            else:
                self._names.setdefault(each, f"v{len(self._names)}")
        count = sum(x.kind == "formula" for x in self._in_order(results[:1]))
        if count > MAX_OPERATIONS:
            raise CannotTraceError(f"it has {count} operations, and the limit is {MAX_OPERATIONS}")

    @property
    def passes_its_gradient_on(self) -> bool:
        """Whether the result's derivative by the first scalar is 1, as where a bias is added."""
        return self.gradient is self._cotangent

    @property
    def differentiable(self) -> set[str]:
        """The operands with which the result varies."""
        return {each.operand for each in self.lookups if each.gradient is not None}

    def text_of(self, expression: Expression) -> str:
        """What stands for an expression after its statements."""
        return self._names[expression]

    def statements(self, results: Iterable[Expression]) -> list[str]:
        """The statements that compute these expressions. They read the operands from `args`."""
        lookups, lines = {each.value: each for each in self.lookups}, []
        for x in self._in_order(results):
            if x.kind == "formula":
                value = x.text.format(*map(self.text_of, x.operands))
            elif x in lookups:
                value = f"{x.type}(args.{lookups[x].operand}[{self.text_of(lookups[x].offset)}])"
            else:
                continue
            lines.append(f"const {x.type} {self.text_of(x)} = {value};")
        return lines

    def __call__(self, scalars: Arrays, flat: Named, wanted: mx.array | None = None) -> mx.array:
        """The function in plain MLX, for scalars that broadcast together and flat operands.

        Where `wanted` is False nothing gets a gradient, even if the function's is NaN there.
        """

        def load(key: str, offset: mx.array) -> mx.array:
            if not is_float((array := flat[key]).dtype):
                return array[offset]
            wide = array.astype(mx.result_type(array.dtype, mx.float32))
            return _with_gradient_where(wanted, wide[offset])

        given = [_with_gradient_where(wanted, x) if is_float(x.dtype) else x for x in scalars]
        return self._result(given, load)


def _with_gradient_where(wanted: mx.array | None, x: mx.array) -> mx.array:
    """The VJP of `mx.where` multiplies by its condition, and keeps a NaN. A gather's does not."""
    if wanted is None:
        return x
    x, wanted = mx.broadcast_arrays(x, wanted)
    both = mx.stack([mx.stop_gradient(x), x])
    return mx.take_along_axis(both, mx.stop_gradient(wanted)[None].astype(mx.uint8), 0)[0]
