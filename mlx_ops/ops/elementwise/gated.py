"""Gated activations: `swiglu` and `geglu`, on `kernels/elementwise/activations.h`."""

from typing import Any

import mlx.core as mx

from mlx_ops.ops.elementwise import activations
from mlx_ops.ops.elementwise.define import define_map
from mlx_ops.ops.elementwise.map import MapOp, Unary
from mlx_ops.ops.scores import widen
from mlx_ops.runtime.backends import StreamOrDevice


def _gated(name: str, activation: Unary, msl: str) -> MapOp:
    return define_map(
        name,
        inputs=("gate", "x"),
        msl=f"{msl}.value * x",
        derivative=(f"x * {msl}.derivative", f"{msl}.value"),
        reference=lambda gate, x: activation(gate) * widen(x),
    )


_swiglu = _gated("swiglu", activations.silu, "silu(gate, TO_HALF)")
_geglu = _gated("geglu", activations.gelu_approx, "gelu_approx(gate)")
# The gated maps, by the names that `Activation` has for their functions.
GATED_MAPS: dict[str, Any] = {"silu": _swiglu, "gelu_approx": _geglu}


def swiglu(gate: mx.array, x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`silu(gate) * x`, with both gradients from one kernel.

    Args:
        gate: The input of the activation.
        x: What it multiplies. The two broadcast, and are read in place whatever their strides.
        stream: The stream or device to run on.

    Returns:
        An array of the shape to which the two broadcast.

    Example:
        >>> mlx_ops.swiglu(mx.array([0.0, 1.0]), mx.array([2.0, 2.0]))
        array([0, 1.46212], dtype=float32)
    """
    return _swiglu(gate, x, stream=stream)


def geglu(gate: mx.array, x: mx.array, *, stream: StreamOrDevice = None) -> mx.array:
    """`gelu_approx(gate) * x`, with both gradients from one kernel.

    Args:
        gate: As in `swiglu`.
        x: As in `swiglu`.
        stream: The stream or device to run on.

    Returns:
        An array of the shape to which the two broadcast.

    Example:
        >>> mlx_ops.geglu(mx.array([0.0, 1.0]), mx.array([2.0, 2.0]))
        array([0, 1.68238], dtype=float32)
    """
    return _geglu(gate, x, stream=stream)
