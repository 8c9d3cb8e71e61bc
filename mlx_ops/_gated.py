"""Gated activations: `swiglu` and `geglu`."""

from collections.abc import Callable
from functools import lru_cache

import mlx.core as mx

from mlx_ops import _activations as plain
from mlx_ops import _checks as check
from mlx_ops._autodiff import Function, Pullback, differentiable, replayed
from mlx_ops._scores import widen
from mlx_ops.kernels.backends import Site, StreamOrDevice, site_of
from mlx_ops.kernels.elements import Formula, evaluate
from mlx_ops.kernels.launch import Arrays, Shape

_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu_approx"}


def _reference(op: str, arrays: Arrays) -> Arrays:
    gate, x = arrays
    result: mx.array = getattr(plain, _ACTIVATIONS[op])(gate) * widen(x)
    return [result.astype(x.dtype)]


@lru_cache(64)
def _with_kernels(op: str, site: Site) -> Function:
    activate = f"const Activation a = {_ACTIVATIONS[op]}(gate);"
    forward = Formula(op, ("gate", "x"), ("a.value * x",), activate)
    backward = Formula(
        f"{op}_backward", ("gate", "x", "g"), ("g * x * a.slope", "g * a.value"), activate
    )
    return differentiable(
        site.stream,
        lambda arrays: evaluate(site, forward, arrays),
        lambda arrays: _reference(op, arrays),
        [Pullback((0, 1), lambda arrays, g, _: evaluate(site, backward, arrays + g))],
    )


@lru_cache(1024)
def _quick(op: str, site: Site, shape: Shape, dtype: mx.Dtype) -> Callable[..., mx.array] | None:
    return replayed(_with_kernels(op, site)) if site.has_kernels(dtype) else None


def _gated(op: str, gate: mx.array, x: mx.array, stream: StreamOrDevice) -> mx.array:
    site = site_of(stream)
    alike = type(gate) is type(x) is mx.array and gate.shape == x.shape and gate.dtype == x.dtype
    if alike and (quick := _quick(op, site, x.shape, x.dtype)):
        return quick(gate, x)
    arrays = [
        check.real(op, name, check.array(op, name, a)) for name, a in (("gate", gate), ("x", x))
    ]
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
    with mx.stream(site.stream):
        arrays = [array.astype(dtype) for array in arrays]
        if not site.has_kernels(dtype):
            return _reference(op, arrays)[0]
        if shapes[0] != shapes[1]:
            arrays = list(mx.broadcast_arrays(*arrays))
        return _with_kernels(op, site)(arrays)[0]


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
