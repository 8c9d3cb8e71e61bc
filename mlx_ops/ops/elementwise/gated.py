"""Gated activations: `swiglu` and `geglu`, on `kernels/elementwise/activations.h`."""

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.elementwise import activations
from mlx_ops.ops.scores import widen
from mlx_ops.runtime.autodiff import Pullback, differentiable
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.cache import Plan, run
from mlx_ops.runtime.elementwise import Formula, MapKernel
from mlx_ops.runtime.launch import Arrays, Function

# Each op's activation, in plain MLX and in MSL.
_ACTIVATIONS = {
    "swiglu": (activations.silu, "silu(gate, TO_HALF)"),
    "geglu": (activations.gelu_approx, "gelu_approx(gate)"),
}


def swiglu(gate: mx.array, x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`silu(gate) * x`, with both gradients from one kernel.

    Args:
        gate: The input of the activation.
        x: What it multiplies. The two broadcast, and are read in place whatever their strides.
        stream: The stream or device to run on.
    """
    return _gated("swiglu", gate, x, stream)


def geglu(gate: mx.array, x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`gelu_approx(gate) * x`. Takes the arguments of `swiglu`."""
    return _gated("geglu", gate, x, stream)


def _gated(op: str, gate: mx.array, x: mx.array, stream: StreamOrDevice) -> mx.array:
    alike = type(gate) is type(x) is mx.array and gate.shape == x.shape and gate.dtype == x.dtype
    if not alike or not mx.issubdtype(x.dtype, mx.floating):
        with mx.stream(context_of(stream).stream):
            gate, x = _promoted_and_broadcast(op, gate, x)
    result: mx.array = run(_plan, (op,), stream, gate, x)
    return result


def _promoted_and_broadcast(op: str, gate: mx.array, x: mx.array) -> Arrays:
    arrays = [check.real(op, "gate", gate), check.real(op, "x", x)]
    shapes = arrays[0].shape, arrays[1].shape
    # As in MLX, a Python scalar takes the type of the array beside it.
    pairs = zip(arrays, (gate, x), strict=True)
    typed = [a.dtype for a, given in pairs if hasattr(given, "dtype")] or [mx.float32]
    if isinstance(gate, mx.array):
        typed[0] = check.promoted(gate.dtype)
    dtype = check.promoted(mx.result_type(*typed))
    try:
        mx.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"[{op}] gate of shape {shapes[0]} and x of shape {shapes[1]} do not broadcast."
        ) from None
    arrays = [array.astype(dtype) for array in arrays]
    return arrays if shapes[0] == shapes[1] else list(mx.broadcast_arrays(*arrays))


def _plan(context: Context, rank: int, dtypes: tuple[mx.Dtype, ...], op: str) -> Plan:
    (activation, expression), dtype = _ACTIVATIONS[op], dtypes[0]

    def reference(arrays: Arrays) -> Arrays:
        gate, x = arrays
        return [(activation(gate) * widen(x)).astype(dtype)]

    function: Function = reference
    if context.has_kernels(dtype):
        activate = f"const Dual a = {expression};"
        value, gradients = ("a.value * x",), ("g * x * a.derivative", "g * a.value")
        forward = MapKernel(context, Formula(op, ("gate", "x"), value, activate), dtype)
        formula = Formula(f"{op}_backward", ("gate", "x", "g"), gradients, activate)
        backward = MapKernel(context, formula, dtype)
        pullback = Pullback((0, 1), lambda arrays, g, _: backward(arrays + g))
        function = differentiable(context.stream, forward, reference, [pullback])
    return Plan(lambda gate, x: function([gate, x])[0], context.has_kernels(dtype))
