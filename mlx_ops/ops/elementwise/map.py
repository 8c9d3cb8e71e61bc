"""What a map is, and how it runs. Its loop is `kernels/elementwise/map.h`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from inspect import Parameter, Signature
from typing import Any, Protocol

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.elementwise.kernel import Formula, MapKernel
from mlx_ops.ops.elementwise.launch_configs import FILES
from mlx_ops.runtime.autodiff import Pullback
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, Function
from mlx_ops.runtime.passes import apply
from mlx_ops.runtime.plan import Op, plan_of, run
from mlx_ops.runtime.tuned import Route, size_bucket
from mlx_ops.runtime.verification.examples import Maker
from mlx_ops.runtime.verification.kernels import Verification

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
        derivative: The MSL expression of its derivative, or one for each input.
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
    derivative: str | tuple[str, ...]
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
                arrays = self._promoted_and_broadcast(x, *more)
            x, more = arrays[0], tuple(arrays[1:])
        elif type(x) is not mx.array:
            x = check.array(self.name, "the input", x)
        return run(_plan, stream, [x, *more], self, values)[0]

    def _promoted_and_broadcast(self, *given: Any) -> Arrays:
        named = {n: check.real(self.name, n, a) for n, a in zip(self.inputs, given, strict=True)}
        # As in MLX, a Python scalar takes the type of the arrays beside it.
        pairs = zip(named.values(), given, strict=True)
        typed = [array.dtype for array, each in pairs if hasattr(each, "dtype")] or [mx.float32]
        if isinstance(given[0], mx.array):
            typed[0] = check.promoted(typed[0])
        dtype = check.promoted(mx.result_type(*typed))
        try:
            return list(mx.broadcast_arrays(*(array.astype(dtype) for array in named.values())))
        except ValueError:
            shapes = " and ".join(f"{name} of shape {a.shape}" for name, a in named.items())
            raise ValueError(f"[{self.name}] {shapes} do not broadcast.") from None

    def bound(self, values: tuple[float, ...]) -> "Map":
        """The map with these values of its parameters, which its kernels read at run time."""
        settings = {f"parameter{i}": value for i, value in enumerate(values)}
        reference = partial(self.reference, **dict(zip(self.parameters, values, strict=True)))
        return replace(self, reference=reference, settings={**self.settings, **settings})

    def float_reference(self, arrays: Arrays) -> Arrays:
        """The reference on float arrays, rounded once."""
        x = arrays[0]
        result = self.reference(*(a.astype(mx.result_type(a, mx.float32)) for a in arrays))
        if not isinstance(result, mx.array) or result.shape != x.shape:
            got = f"shape {result.shape}" if isinstance(result, mx.array) else type(result).__name__
            raise ValueError(
                f"[{self.name}] reference must return an array of shape {x.shape}, got {got}."
            )
        return [result.astype(x.dtype)]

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

    def pullbacks(self, context: Context, dtype: mx.Dtype) -> list[Pullback]:
        """One kernel makes the gradients of all the inputs."""
        if self.derivative == ZERO:
            return []
        derivatives = (self.derivative,) if isinstance(self.derivative, str) else self.derivative
        gradients = [f"cotangent * (\n{derivative}\n)" for derivative in derivatives]
        backward = self.kernel(context, dtype, *gradients, backward=True)
        return [Pullback(tuple(range(len(gradients))), lambda arrays, g, _: backward(arrays + g))]


@cache
def route(name: str) -> Route:
    """The tuner's choice between a map and its `builtin`."""
    return Route(name, FILES)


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
        return kernel(arrays)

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


def publish(entry: Map, doc: str, example: str = "") -> MapOp:
    """The public function of a map. Its attribute `definition` is the map."""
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
    op.__doc__ = "\n\n".join([doc, "\n    ".join(["Args:", *arguments]), returns, example]).strip()
    vars(op).update(__signature__=signature, definition=entry)
    return op
