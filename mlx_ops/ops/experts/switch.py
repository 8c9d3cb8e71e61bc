"""`switch_glu`: a layer of experts, for a user to call."""

from typing import Any, Literal, get_args

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops import checks as check
from mlx_ops.ops.experts import experts
from mlx_ops.ops.experts.layer import Projection
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.weight import WEIGHT_FIELDS
from mlx_ops.runtime.backends import StreamOrDevice, context_of
from mlx_ops.runtime.internals.transforms import may_be_transformed

_OP = "switch_glu"
Function = Literal["silu", "gelu", "gelu_approx", "relu", "relu2"]
_ADAPTER = {"linear", "dropout", "lora_a", "lora_b"}


def _has_known_fields(layer: nn.Module) -> bool:
    base = layer["linear"] if layer.keys() == _ADAPTER else layer
    return "weight" in base and base.keys() <= {*WEIGHT_FIELDS, "bias"}


def _projection(name: str, value: Any, indices: mx.array) -> Projection:
    if not isinstance(value, nn.Module):
        trained = frozenset(["weight"] * may_be_transformed())
        found = Projection({"weight": check.real(_OP, name, value)}, trained=trained)
    elif _has_known_fields(value):
        found = Projection.of(value)
    else:
        raise TypeError(
            f"[{_OP}] {name} must be a weight, a SwitchLinear, or a quantized or LoRA form of one, "
            f"got {type(value).__name__}."
        )
    if len(shape := found.arrays["weight"].shape) != 3 or not shape[0]:
        raise ValueError(f"[{_OP}] {name} must have shape (experts, outputs, inputs), got {shape}.")
    return found.with_dropout(value.dropout, indices) if "lora_a" in found.arrays else found


def _check_shapes(x: mx.array, indices: mx.array, projections: list[Projection]) -> None:
    if not mx.issubdtype(indices.dtype, mx.integer):
        raise TypeError(f"[{_OP}] indices must be integers, got {indices.dtype}.")
    if not x.ndim or (indices.ndim, indices.shape[:-1]) != (x.ndim, x.shape[:-1]):
        raise ValueError(
            f"[{_OP}] x and indices must have shapes (..., inputs) and (..., choices), "
            f"got {x.shape} and {indices.shape}."
        )
    gate, up, down = ((len(each.arrays["weight"]), *each.weight.shape) for each in projections)
    if gate != up or gate != (down[0], down[2], x.shape[-1]):
        raise ValueError(
            f"[{_OP}] gate_proj and up_proj must have shape (experts, hidden, {x.shape[-1]}), and "
            f"down_proj (experts, outputs, hidden), got {gate}, {up} and {down}."
        )


def _cast(projection: Projection, dtype: mx.Dtype) -> Projection:
    arrays = projection.arrays | projection.weight.cast(dtype).arrays
    arrays |= {"bias": arrays["bias"].astype(dtype)} if "bias" in arrays else {}
    return projection._replace(arrays=arrays)


def switch_glu(
    x: mx.array,
    indices: mx.array,
    gate_proj: mx.array | nn.Module,
    up_proj: mx.array | nn.Module,
    down_proj: mx.array | nn.Module,
    *,
    scores: mx.array | None = None,
    activation: Function = "silu",
    stream: StreamOrDevice = None,
) -> mx.array:
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` by each chosen expert, as in `SwitchGLU`.

    The kernels read each token where it lies, so no sorted copy of the tokens is made.

    Args:
        x: The tokens, `(..., inputs)`.
        indices: The experts that each token has chosen, `(..., choices)`.
        gate_proj: A weight of shape `(experts, hidden, inputs)`, or a layer with the fields of
            mlx-lm's `SwitchLinear`, `QuantizedSwitchLinear` or `LoRASwitchLinear`.
        up_proj: As `gate_proj`.
        down_proj: As those, with a weight of shape `(experts, outputs, hidden)`.
        scores: The router's weights, of the shape of `indices`. With them, the result is the
            weighted sum over the choices, and the kernels keep no result for each choice.
        activation: `"silu"`, `"gelu"`, `"gelu_approx"`, `"relu"` or `"relu2"`.
        stream: The stream or device to run on.

    Returns:
        An array of shape `(..., choices, outputs)`, or with `scores` of shape `(..., outputs)`.

    Example:
        >>> weight = mx.array([1.0, 2.0]).reshape(2, 1, 1)
        >>> x, indices = mx.ones((1, 1)), mx.array([[1, 0]])
        >>> mlx_ops.switch_glu(x, indices, weight, weight, weight, activation="relu").flatten()
        array([8, 1], dtype=float32)
    """
    if activation not in get_args(Function):
        raise ValueError(
            f"[{_OP}] activation must be one of {get_args(Function)}, got {activation!r}."
        )
    x, indices = check.real(_OP, "x", x), check.real(_OP, "indices", indices)
    if scores is not None and (scores := check.real(_OP, "scores", scores)).shape != indices.shape:
        raise ValueError(f"[{_OP}] scores must have shape {indices.shape}, got {scores.shape}.")
    given = {"gate_proj": gate_proj, "up_proj": up_proj, "down_proj": down_proj}
    context = context_of(stream)
    with mx.stream(context.stream):
        projections = [_projection(name, value, indices) for name, value in given.items()]
        _check_shapes(x, indices, projections)
        floats = (
            p.arrays[n] for p in projections for n in (*p.weight.floats, "bias") if n in p.arrays
        )
        dtype = check.promoted(mx.result_type(x, *floats))
        result_type = dtype if scores is None else mx.result_type(dtype, scores.dtype)
        if not indices.size or not all(each.arrays["weight"].size for each in projections):
            rows = indices.shape if scores is None else indices.shape[:-1]
            return mx.zeros((*rows, projections[2].weight.shape[0]), result_type)
        inner = dtype if context.has_kernels(dtype) else mx.float32
        x, projections = x.astype(inner), [_cast(each, inner) for each in projections]
        scores = None if scores is None else scores.astype(mx.result_type(inner, scores.dtype))
        gains = indices.size >= experts.MIN_SLOTS and experts.supports(
            context, x, indices, projections
        )
        run = experts.experts if gains else experts.experts_by_mlx
        found: mx.array = run(context, x, indices, scores, projections, Activation(activation))
        return found.astype(result_type)
