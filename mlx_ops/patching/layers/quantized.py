"""MLX's quantized layers, which dequantize their weight first where that is the faster."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops.matmul.weight import Weight
from mlx_ops.ops.quantized import launch_configs, matmul
from mlx_ops.patching import forward
from mlx_ops.patching.copies import intercepted, stock_of
from mlx_ops.runtime.backends import backend, context_of, verified

_matmul: Any = mx.quantized_matmul


def is_ours() -> bool:
    """Whether this device sends any product to our route."""
    context = context_of(None)
    return context.has_kernels() and any(
        launch_configs.prefers_ours(context, dtype, rows)
        for dtype in (mx.bfloat16, mx.float16, mx.float32)
        for rows in launch_configs.BUCKETS.values()
    )


def prefers_dequantizing(x: mx.array) -> bool:
    """Whether `x` has enough rows for that on this device."""
    rows = forward.routed_size(x.size // max(x.shape[-1], 1))
    is_many = rows >= launch_configs.MIN_ROWS  # It spares a decode step the other tests.
    return is_many and launch_configs.prefers_ours(context_of(None), x.dtype, rows)


@verified
def _product(layer: Any, x: mx.array) -> mx.array | None:
    """`x` times the layer's weight, or None if MLX's own product is the one to take."""
    if not prefers_dequantizing(x):
        return None
    context, weight = context_of(None), Weight.of(layer)
    if x.shape[-1] == weight.shape[1] and matmul.can_dequantize(context, weight, x.dtype):
        return matmul.matmul(context, x, weight)
    return None


class QuantizedLinear(nn.Module):
    def __call__(self, x: mx.array) -> Any:
        if forward.current().decoding or (y := _product(self, x)) is None:
            # A decode step comes this way in every layer. Arguments by position take less time.
            weight, scales, biases = self["weight"], self["scales"], self.get("biases")
            y = _matmul(x, weight, scales, biases, True, self.group_size, self.bits, self.mode)
        return y + self["bias"] if "bias" in self else y


class QuantizedEmbedding(nn.Module):
    def as_linear(self, x: mx.array) -> Any:
        y = _product(self, x)
        return super().as_linear(x) if y is None else y


def _by_dequantizing(
    layer: Any, own: Callable[..., mx.array], x: mx.array, indices: mx.array | None = None, **_: Any
) -> mx.array:
    if isinstance(layer, QuantizedLinear | QuantizedEmbedding) and prefers_dequantizing(x):
        return own(x)
    arrays, quantization = Weight.of(layer)
    chosen = arrays if indices is None else {name: a[indices] for name, a in arrays.items()}
    floats = Weight(chosen, quantization).dequantized()
    y = x @ floats.astype(x.dtype if "biases" not in arrays else floats.dtype).swapaxes(-1, -2)
    if "bias" in layer:
        y = y + (layer["bias"] if indices is None else mx.expand_dims(layer["bias"][indices], -2))
    mx.eval(y)  # The dequantized weight is freed before the next one is made.
    return y


def without_mlxs_product(module: nn.Module, gathered: Iterable[type] = ()) -> nn.Module:
    """The module for verification. On CUDA, a quantized layer then dequantizes with MLX's ops.

    There, MLX takes minutes to compile its product for a few rows, which can also be wrong.
    `gathered` are the classes of quantized layers that take the indices of experts too.
    """
    kinds = nn.QuantizedLinear, nn.QuantizedEmbedding, *gathered
    if (
        stock_of(module) not in kinds
        or module.get("global_scale") is not None
        or backend() != "cuda"
    ):
        return module
    method = "as_linear" if isinstance(module, nn.QuantizedEmbedding) else "__call__"
    copy: nn.Module = intercepted(module, method, partial(_by_dequantizing, module))
    return copy
