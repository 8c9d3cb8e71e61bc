"""What a map is, and how it runs. Its loop is `kernels/elementwise/map.h`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from inspect import Parameter, Signature
from typing import Any, Protocol

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.elementwise.kernel import Formula, MapKernel
from mlx_ops.ops.elementwise.launch_configs import FILES
from mlx_ops.ops.fused.map_gradients import from_derivatives
from mlx_ops.ops.fused.traced import Traced
from mlx_ops.runtime.autodiff import Pullback
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, Function, Shape
from mlx_ops.runtime.passes import apply, broadcast
from mlx_ops.runtime.plan import Op, plan_of, run
from mlx_ops.runtime.tuned import Route, size_bucket
from mlx_ops.runtime.verification.examples import Maker
from mlx_ops.runtime.verification.kernels import Verification
from mlx_ops.tracing.graph import Spec

Unary = Callable[[mx.array], mx.array]

ZERO = "0.0f"  # the derivative of a step function, which needs no kernel
UNCHANGED = "x"  # the integer form of a map that leaves integers as they are


class MapOp(Protocol):
    """An elementwise function of its inputs. It takes its parameters and `stream` as keywords."""

    __name__: str

    def __call__(self, *inputs: Any, **keywords: Any) -> mx.array: ...


@dataclass(frozen=True, eq=False)
class Map:
    """An elementwise function, for every backend.

    Attributes:
        name: For errors and kernel names.
        msl: Its MSL expression for floats.
        derivative: The MSL expression of its derivative, or one for each input. With None, the
            gradient is fused from the reference.
        reference: The function in plain MLX. It is given float32 or float64, or an integer
            type if there is an `integer` form.
        integer: Its MSL expression for integers, if they keep their type.
        on_complex: The function for complex numbers, if it takes them.
        settings: Values that the expressions know as `args.NAME`.
        inputs: The names of its arrays.
        parameters: The names of the numbers that a call gives.
        builtin: MLX's own kernel for it, which tuning may find to be faster.
    """

    name: str
    msl: str
    derivative: str | tuple[str, ...] | None
    reference: Callable[..., mx.array]
    integer: str | None = None
    on_complex: Unary | None = None
    settings: Mapping[str, float] = field(default_factory=dict)
    inputs: tuple[str, ...] = ("x",)
    parameters: tuple[str, ...] = ()
    builtin: Unary | None = None

    def apply(
        self, stream: StreamOrDevice, x: Any, *more: Any, values: tuple[float, ...] = ()
    ) -> mx.array:
        """Run it on its inputs, with these `values` of its parameters."""
        if more and not _alike(x, more):
            with mx.stream(context_of(stream).stream):
                arrays = self._promoted_to_one_rank(x, *more)
            x, more = arrays[0], tuple(arrays[1:])
        elif type(x) is not mx.array:
            x = check.array(self.name, "the input", x)
        return run(_plan, stream, [x, *more], self, values)[0]

    def _promoted_to_one_rank(self, *given: Any) -> Arrays:
        named = {n: check.real(self.name, n, a) for n, a in zip(self.inputs, given, strict=True)}
        # As in MLX, a Python scalar takes the type of the arrays beside it.
        pairs = zip(named.values(), given, strict=True)
        typed = [array.dtype for array, each in pairs if hasattr(each, "dtype")] or [mx.float32]
        if isinstance(given[0], mx.array):
            typed[0] = check.promoted(typed[0])
        dtype = check.promoted(mx.result_type(*typed))
        try:
            shape = _shape_of([*named.values()])
        except ValueError:
            shapes = " and ".join(f"{name} of shape {a.shape}" for name, a in named.items())
            raise ValueError(f"[{self.name}] {shapes} do not broadcast.") from None
        arrays = [array.astype(dtype) for array in named.values()]
        if 0 in shape or context_of(None).verifies:  # Only the map's own kernels are verified.
            return list(mx.broadcast_arrays(*arrays))
        return [mx.expand_dims(array, [*range(len(shape) - array.ndim)]) for array in arrays]

    def bound(self, values: tuple[float, ...]) -> "Map":
        """The map with these values of its parameters, which its kernels read at run time."""
        settings = {f"parameter{i}": value for i, value in enumerate(values)}
        reference = partial(self.reference, **dict(zip(self.parameters, values, strict=True)))
        return replace(self, reference=reference, settings={**self.settings, **settings})

    def float_reference(self, arrays: Arrays) -> Arrays:
        """The reference on float arrays, rounded once."""
        wide = _broadcast([a.astype(mx.result_type(a, mx.float32)) for a in arrays])
        x, result = wide[0], self.reference(*wide)
        if not isinstance(result, mx.array) or result.shape != x.shape:
            got = f"shape {result.shape}" if isinstance(result, mx.array) else type(result).__name__
            raise ValueError(
                f"[{self.name}] reference must return an array of shape {x.shape}, got {got}."
            )
        return [result.astype(arrays[0].dtype)]

    def integer_reference(self, arrays: Arrays) -> Arrays:
        return [self.reference(arrays[0])]

    def kernel(
        self, context: Context, dtype: mx.Dtype, *results: str, backward: bool = False
    ) -> MapKernel:
        name, variables = (
            self.name + "_backward" * backward,
            self.inputs + ("cotangent",) * backward,
        )
        reads = "".join(
            f"const float {n} = args.parameter{i};\n" for i, n in enumerate(self.parameters)
        )
        return MapKernel(context, Formula(name, variables, results, reads), dtype, **self.settings)

    def _backward(self, context: Context, specs: list[Spec]) -> Function:
        """The gradients of inputs like these, as a function of them and the cotangent."""
        if not math.prod(specs[0].shape):
            return lambda arrays: [apply(mx.zeros_like, each) for each in arrays[:-1]]
        if self.derivative is None:
            return Traced.of(self.name, self.float_reference, specs).passes(context)[1]
        values = {name: self.settings[f"parameter{i}"] for i, name in enumerate(self.parameters)}
        inputs = dict(zip(self.inputs, specs, strict=True))
        return from_derivatives(context, inputs, values, self.derivative)

    def pullbacks(self, context: Context, dtype: mx.Dtype) -> list[Pullback]:
        """One kernel makes the gradients of all the inputs, and sums those that broadcast."""
        if self.derivative == ZERO:
            return []
        derivatives = (self.derivative,) if isinstance(self.derivative, str) else self.derivative
        gradients = [f"cotangent * (\n{derivative}\n)" for derivative in derivatives or ()]
        on_the_loop = self.kernel(context, dtype, *gradients, backward=True)

        def backward(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
            if gradients and all(each.shape == arrays[0].shape for each in arrays):
                return on_the_loop(arrays + cotangents)
            specs = [Spec(each.shape, dtype) for each in arrays]
            return self._backward(context, specs)(arrays + cotangents)

        return [Pullback(tuple(range(len(self.inputs))), backward)]


@cache
def route(name: str) -> Route:
    """The tuner's choice between a map and its `builtin`."""
    return Route(name, FILES)


def _shape_of(arrays: Arrays) -> Shape:
    return tuple(mx.broadcast_shapes(*(array.shape for array in arrays)))


def _broadcast(arrays: Arrays) -> Arrays:
    return arrays if len(arrays) == 1 else [broadcast(each, _shape_of(arrays)) for each in arrays]


def _alike(x: Any, more: tuple[Any, ...]) -> bool:
    """Whether all are float arrays of one shape and type."""
    if type(x) is not mx.array or not mx.issubdtype(x.dtype, mx.floating):
        return False
    return all(type(a) is mx.array and a.shape == x.shape and a.dtype == x.dtype for a in more)


def _plan(context: Context, arrays: Arrays, entry: Map, values: tuple[float, ...]) -> Function:
    return plan_of(cached(_function, context, arrays[0].dtype, entry, values))


def _example(arrays: Arrays, make: Maker) -> Arrays:
    shape = arrays[0].shape
    shape = *make.rows(shape[:-1]), *map(make.width, shape[-1:])
    return [make.normal(shape, x.dtype, 4.0) for x in arrays]


def _on_floats(context: Context, dtype: mx.Dtype, entry: Map) -> Op:
    kernel = entry.kernel(context, dtype, entry.msl)

    def forward(arrays: Arrays) -> Arrays:
        if entry.builtin and route(entry.name).prefers_builtin(
            context, dtype, size_bucket(*arrays)
        ):
            return [apply(entry.builtin, *arrays)]
        return kernel(_broadcast(arrays))

    pullbacks, how = entry.pullbacks(context, dtype), Verification(_example, exact=True)
    return Op(context, forward, entry.float_reference, pullbacks, replays=True, verification=how)


def _function(context: Context, dtype: mx.Dtype, given: Map, values: tuple[float, ...]) -> Function:
    entry = given.bound(values)
    if dtype == mx.complex64 and (on_complex := entry.on_complex) is not None:
        return lambda arrays: [on_complex(arrays[0])]
    check.real_type(entry.name, "the input", dtype)
    if mx.issubdtype(dtype, mx.floating):
        return (
            _on_floats(context, dtype, entry)
            if context.has_kernels(dtype)
            else entry.float_reference
        )
    if entry.integer is None:
        on_floats = _function(context, mx.float32, given, values)
        return lambda arrays: on_floats([arrays[0].astype(mx.float32)])
    if entry.integer == UNCHANGED:
        # The result is a new handle, so that assigning to it leaves the input alone.
        return lambda arrays: [mx.array(arrays[0])]
    if not context.has_kernels():
        return entry.integer_reference
    kernel = entry.kernel(context, dtype, entry.integer)
    return Op(context, kernel, entry.integer_reference, [], replays=True)


def publish(entry: Map, doc: str) -> MapOp:
    """The function that `define_map` returns. Its attribute `definition` is the map."""
    signature = Signature(
        [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in entry.inputs]
        + [Parameter(name, Parameter.KEYWORD_ONLY) for name in entry.parameters]
        + [Parameter("stream", Parameter.KEYWORD_ONLY, default=None)]
    )
    count, names = len(entry.inputs), set(entry.parameters)
    unary = count == 1 and not names

    def op(*inputs: Any, stream: StreamOrDevice = None, **keywords: Any) -> mx.array:
        # The usual call has nothing to check or convert, and Python is much of its time.
        if unary and not keywords and len(inputs) == 1 and type(inputs[0]) is mx.array:
            return run(_plan, stream, [inputs[0]], entry, ())[0]
        if len(inputs) != count or keywords.keys() != names:
            try:
                inputs = signature.bind(*inputs, **keywords).args
            except TypeError as error:
                raise TypeError(f"[{entry.name}] {error}.") from None
        if not names:
            return entry.apply(stream, *inputs)
        values = tuple([check.number(entry.name, n, keywords[n]) for n in entry.parameters])
        return entry.apply(stream, *inputs, values=values)

    arguments = [f"{name}: An input." for name in entry.inputs]
    arguments += [f"{name}: A number." for name in entry.parameters]
    arguments += ["stream: The stream or device to run on."]
    op.__name__ = op.__qualname__ = entry.name
    returns = "Returns:\n    The result for each element."
    op.__doc__ = "\n\n".join([doc, "\n    ".join(["Args:", *arguments]), returns])
    vars(op).update(__signature__=signature, definition=entry)
    return op
