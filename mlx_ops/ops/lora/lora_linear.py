"""`lora_linear`: one linear layer with its adapter, for a user to call."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops import checks as check
from mlx_ops.ops.layers import is_one_of
from mlx_ops.ops.lora import decode, linear
from mlx_ops.ops.lora.layer import Layer
from mlx_ops.ops.matmul.weight import Weight
from mlx_ops.ops.quantized import launch_configs
from mlx_ops.runtime.backends import StreamOrDevice, context_of
from mlx_ops.runtime.internals.transforms import may_be_transformed
from mlx_ops.runtime.launch import Named

_OP = "lora_linear"


def _base(value: Any) -> tuple[Weight, Named]:
    """The weight, and any bias."""
    if is_one_of(value, (nn.Linear, nn.QuantizedLinear)):
        return Weight.of(value), {"bias": value["bias"]} if "bias" in value else {}
    if isinstance(value, nn.Module):
        raise TypeError(
            f"[{_OP}] linear must be a weight, an nn.Linear or an nn.QuantizedLinear, "
            f"got {type(value).__name__}."
        )
    return Weight({"weight": check.real(_OP, "linear", value)}), {}


def _check_shapes(x: mx.array, weight: Weight, down: mx.array, up: mx.array) -> None:
    if len(shape := weight.arrays["weight"].shape) != 2:
        raise ValueError(f"[{_OP}] linear must have shape (outputs, inputs), got {shape}.")
    outputs, inputs = weight.shape
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"[{_OP}] x of shape {x.shape} does not match a layer of {inputs} inputs.")
    if up.ndim != 2 or (down.shape, up.shape[1]) != ((inputs, len(up)), outputs):
        raise ValueError(
            f"[{_OP}] lora_a and lora_b must have shapes ({inputs}, rank) and (rank, {outputs}), "
            f"got {down.shape} and {up.shape}."
        )


def lora_linear(
    x: mx.array,
    linear: mx.array | nn.Module,
    lora_a: mx.array,
    lora_b: mx.array,
    scale: float = 20.0,
    *,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`linear(x) + scale * x @ lora_a @ lora_b`, as mlx-lm's `LoRALinear` without dropout.

    The update is added as it is made, so it takes no array of the result's size.

    Args:
        x: The input, `(..., inputs)`.
        linear: An `nn.Linear`, an `nn.QuantizedLinear`, or a weight of shape `(outputs, inputs)`.
        lora_a: `(inputs, rank)`. The kernels take a rank of up to 256, and MLX's ops any other.
        lora_b: `(rank, outputs)`.
        scale: Multiplies the update.
        stream: The stream or device to run on.

    Returns:
        An array of shape `(..., outputs)`, in the type of `linear(x)`.

    Example:
        >>> x, a, b = mx.ones((1, 2)), mx.ones((2, 1)), mx.ones((1, 2))
        >>> mlx_ops.lora_linear(x, mx.eye(2), a, b, scale=0.5)
        array([[2, 2]], dtype=float32)
    """
    x, (weight, bias) = check.real(_OP, "x", x), _base(linear)
    factors = {"lora_a": check.real(_OP, "lora_a", lora_a)}
    factors["lora_b"] = check.real(_OP, "lora_b", lora_b)
    _check_shapes(x, weight, *factors.values())
    with mx.stream(context_of(stream).stream):
        return _result(x, weight, bias, factors, check.scale(_OP, scale))


def _result(x: mx.array, weight: Weight, bias: Named, factors: Named, scale: float) -> mx.array:
    context, rows = context_of(None), x.size // max(x.shape[-1], 1)
    floats = [weight.arrays[name] for name in weight.floats]
    x = x.astype(dtype := check.promoted(mx.result_type(x, *floats, *bias.values())))
    a = weight.cast(dtype).arrays | {name: each.astype(dtype) for name, each in bias.items()}
    dequantizes = bool(weight.quantization) and launch_configs.prefers_ours(context, dtype, rows)
    layer = Layer((*a, *factors), scale, weight.quantization, dequantizes)
    if not context.has_kernels(dtype):
        wide = x.astype(mx.result_type(dtype, mx.float32))
        return layer.definition(a | factors, wide, wide).astype(dtype)
    found = []
    if rows >= linear.MIN_ROWS:
        found = linear.adapted({"x": x}, [(layer, [*a.values(), *factors.values()])])
    elif not may_be_transformed():
        found = decode.update(x, layer.base(a, x), factors["lora_a"], factors["lora_b"], scale)
    return found[0] if found else layer.definition(a | factors, x, x)
