"""What a map is, and `define_map`, which makes one. Its loop is `kernels/elementwise/map.h`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.runtime.autodiff import Pullback, differentiable
from mlx_ops.runtime.backends import Context, StreamOrDevice
from mlx_ops.runtime.cache import Plan, run
from mlx_ops.runtime.elementwise import Formula, MapKernel
from mlx_ops.runtime.launch import Arrays, Function

Unary = Callable[[mx.array], mx.array]

ZERO = "0.0f"  # the derivative of a step function, which needs no kernel
UNCHANGED = "x"  # the integer form of a map that leaves integers as they are

# MSL has no double, so 0.5 is a float there. CUDA must be told.
_UNSUFFIXED_FLOAT = re.compile(
    r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])"
)


class MapOp(Protocol):
    """An elementwise function of one array."""

    __name__: str

    def __call__(self, x: mx.array, *, stream: StreamOrDevice = None) -> mx.array: ...


@dataclass(frozen=True, eq=False)
class Map:
    """An elementwise function of `x`, for every backend.

    Attributes:
        name: For errors and kernel names.
        msl: Its MSL expression for floats.
        derivative: That of its derivative.
        reference: The function in plain MLX. It is given float32 or float64, or an integer
            type if there is an `integer` form.
        integer: Its MSL expression for integers, if they keep their type.
        on_complex: The function for complex numbers, if it takes them.
        settings: Values that the expressions know as `args.NAME`.
    """

    name: str
    msl: str
    derivative: str
    reference: Unary
    integer: str | None = None
    on_complex: Unary | None = None
    settings: Mapping[str, float] = field(default_factory=dict)

    def apply(self, x: mx.array, stream: StreamOrDevice) -> mx.array:
        if type(x) is not mx.array:
            x = check.array(self.name, "the input", x)
        result: mx.array = run(_plan, (self,), stream, x)
        return result

    def float_reference(self, arrays: Arrays) -> Arrays:
        """The reference on a float array, rounded once."""
        (x,) = arrays
        result = self.reference(x if x.dtype == mx.float64 else x.astype(mx.float32))
        if not isinstance(result, mx.array) or result.shape != x.shape:
            got = f"shape {result.shape}" if isinstance(result, mx.array) else type(result).__name__
            raise ValueError(
                f"[{self.name}] reference must return an array of shape {x.shape}, got {got}."
            )
        return [result.astype(x.dtype)]

    def integer_reference(self, arrays: Arrays) -> Arrays:
        return [self.reference(arrays[0])]

    def kernel(self, context: Context, dtype: mx.Dtype, expression: str) -> MapKernel:
        return MapKernel(context, Formula(self.name, ("x",), (expression,)), dtype, **self.settings)

    def pullbacks(self, context: Context, dtype: mx.Dtype) -> list[Pullback]:
        if self.derivative == ZERO:
            return []
        gradient = f"cotangent * (\n{self.derivative}\n)"
        formula = Formula(f"{self.name}_backward", ("x", "cotangent"), (gradient,))
        backward = MapKernel(context, formula, dtype, **self.settings)
        return [Pullback((0,), lambda arrays, g, _: backward(arrays + g))]


def _plan(context: Context, rank: int, dtypes: tuple[mx.Dtype], entry: Map) -> Plan:
    stream, dtype = context.stream, dtypes[0]

    def plan(function: Function, only_kernels: bool) -> Plan:
        return Plan(lambda x: function([x])[0], only_kernels)

    if dtype == mx.complex64 and (on_complex := entry.on_complex) is not None:
        return plan(lambda arrays: [on_complex(arrays[0])], False)
    check.real_type(entry.name, "the input", dtype)

    if mx.issubdtype(dtype, mx.floating):
        if not context.has_kernels(dtype):
            return plan(entry.float_reference, False)
        forward, vjp = entry.kernel(context, dtype, entry.msl), entry.pullbacks(context, dtype)
        return plan(differentiable(stream, forward, entry.float_reference, vjp), True)

    if entry.integer is None:
        floats = _plan(context, rank, (mx.float32,), entry)
        return floats._replace(run=lambda x: floats.run(x.astype(mx.float32)))
    if entry.integer == UNCHANGED:
        # The result is a new handle, so that assigning to it leaves the input alone.
        return Plan(mx.array, False)
    if not context.has_kernels():
        return plan(entry.integer_reference, False)
    forward = entry.kernel(context, dtype, entry.integer)
    return plan(differentiable(stream, forward, entry.integer_reference, []), True)


def publish(entry: Map, doc: str) -> MapOp:
    """The public function of a map."""

    def op(x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
        return entry.apply(x, stream)

    op.__name__ = op.__qualname__ = entry.name
    op.__doc__ = (
        f"{doc}\n\nArgs:\n    x: The input.\n    stream: The stream or device to run on.\n\n"
        "Returns:\n    An array of the same shape."
    )
    return op


def _expression(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"[define_map] {name} must be a string, got {type(value).__name__}.")
    if not value.strip():
        raise ValueError(
            f"[define_map] {name} must be an MSL expression in x, got an empty string."
        )
    if not value.isascii() or re.search(r"[;{}#]", value) or value.count("(") != value.count(")"):
        raise ValueError(
            f"[define_map] {name} must be one ASCII expression with balanced parentheses, "
            f"got {value!r}."
        )
    return _UNSUFFIXED_FLOAT.sub(r"\1f", value.strip())


def define_map(name: str, *, msl: str, derivative: str, reference: Unary) -> MapOp:
    """Make a differentiable elementwise kernel for Metal and CUDA.

    Args:
        name: An ASCII identifier, for errors and kernel names.
        msl: The function as an MSL expression in the float `x`. It may call Metal's math
            functions, and `erf`, `expm1`, `log1p` and `sigmoid`.
        derivative: Its derivative, likewise.
        reference: The function in MLX ops. It runs on the CPU, and gives JVPs and higher
            derivatives everywhere.

    Returns:
        `op(x, *, stream=None)`, which takes any real dtype, layout and transform.
    """
    if not isinstance(name, str):
        raise TypeError(f"[define_map] name must be a string, got {type(name).__name__}.")
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"[define_map] name must be an ASCII identifier, got {name!r}.")
    if not callable(reference):
        raise TypeError(f"[define_map] reference must be callable, got {type(reference).__name__}.")
    value, derivative = _expression("msl", msl), _expression("derivative", derivative)
    return publish(Map(name, value, derivative, reference), f"`{msl.strip()}`, elementwise.")
