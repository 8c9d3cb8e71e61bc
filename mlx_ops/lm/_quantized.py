"""MLX's quantized layers, which dequantize their weight first where that is the faster."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm._attention import decoding
from mlx_ops.lm._probe import intercepted
from mlx_ops.lm._stock import find
from mlx_ops.lm._trial import in_trial
from mlx_ops.ops.linear_losses.heads import READERS
from mlx_ops.ops.matmul.weight import Quantization, Weight
from mlx_ops.ops.quantized import launch_configs, matmul
from mlx_ops.runtime.backends import backend, context_of

_matmul: Any = mx.quantized_matmul
_StockLinear: Any = nn.QuantizedLinear
_StockEmbedding: Any = nn.QuantizedEmbedding
_STOCK_PRODUCTS = {
    _StockLinear: "__call__",
    _StockEmbedding: "as_linear",
    find("mlx_lm.models.switch_layers.QuantizedSwitchLinear"): "__call__",
}


def weight_of(layer: Any) -> Weight:
    """The weight of a linear layer of any kind, dense or quantized."""
    if layer.get("scales") is None:
        return Weight.among(layer, None)
    return Weight.among(layer, Quantization(layer.group_size, layer.bits, layer.mode))


def is_ours() -> bool:
    """Whether this device sends any product to our route."""
    context = context_of(None)
    return context.has_kernels() and any(
        launch_configs.prefers_ours(context, dtype, rows)
        for dtype in (mx.bfloat16, mx.float16, mx.float32)
        for rows in launch_configs.BUCKETS.values()
    )


def product(layer: Any, x: mx.array) -> mx.array | None:
    """`x` times the layer's weight, or None if MLX's own product is the one to take."""
    rows = max(launch_configs.BUCKETS.values()) if in_trial.get() else x.size // x.shape[-1]
    if rows < launch_configs.MIN_ROWS:
        return None
    context, weight = context_of(None), weight_of(layer)
    if x.shape[-1] == weight.shape[1] and matmul.dequantizes_first(context, weight, x.dtype, rows):
        return matmul.matmul(context, x, weight)
    return None


class QuantizedLinear(_StockLinear):
    def __call__(self, x: mx.array) -> Any:
        if decoding.get() or (y := product(self, x)) is None:
            # A decode step comes this way in every layer. Arguments by position take less time.
            weight, scales, biases = self["weight"], self["scales"], self.get("biases")
            y = _matmul(x, weight, scales, biases, True, self.group_size, self.bits, self.mode)
        return y + self["bias"] if "bias" in self else y


class QuantizedEmbedding(_StockEmbedding):
    def as_linear(self, x: mx.array) -> Any:
        y = None if decoding.get() else product(self, x)
        return _StockEmbedding.as_linear(self, x) if y is None else y


def _by_dequantizing(
    layer: Any, x: mx.array, indices: mx.array | None = None, **_: Any
) -> mx.array:
    arrays, quantization = weight_of(layer)
    chosen = arrays if indices is None else {name: a[indices] for name, a in arrays.items()}
    floats = Weight(chosen, quantization).dequantized()
    y = x @ floats.astype(x.dtype if "biases" not in arrays else floats.dtype).swapaxes(-1, -2)
    if "bias" in layer:
        y = y + (layer["bias"] if indices is None else mx.expand_dims(layer["bias"][indices], -2))
    mx.eval(y)  # The dequantized weight is freed before the next one is made.
    return y


def for_a_trial(module: nn.Module) -> nn.Module:
    """The module, or on CUDA a copy of a stock quantized layer that dequantizes with MLX's ops.

    There, MLX takes minutes to compile its product for a few rows, which can also be wrong.
    """
    method = _STOCK_PRODUCTS.get(type(module))
    if method is None or module.get("global_scale") is not None or backend() != "cuda":
        return module
    copy: nn.Module = intercepted(module, method, partial(_by_dequantizing, module))
    return copy


READERS.update(dict.fromkeys((QuantizedLinear, QuantizedEmbedding), READERS[_StockLinear]))
