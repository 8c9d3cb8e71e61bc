"""All that `mlx_ops.patch` replaces."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.ops.matmul.weight import Weight
from mlx_ops.patching import forward
from mlx_ops.patching.copies import modules_of, stock_of
from mlx_ops.patching.layers import attention, norms, quantized
from mlx_ops.patching.layers.attention import ATTENTION, BUILTIN
from mlx_ops.patching.table import Function, Layer, Run, Table
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.trees import arrays_in

QUANTIZED, HEAD_NORMS, TOKEN_NORMS = "quantized layers", "head norms", "RMS norms"
_TOKENS = 20

QUANTIZED_LAYERS = (
    Layer("quantized", QUANTIZED, "mlx.nn.QuantizedLinear", quantized.QuantizedLinear),
    Layer("quantized", QUANTIZED, "mlx.nn.QuantizedEmbedding", quantized.QuantizedEmbedding),
)


def norm_layers(part: str) -> tuple[Layer, ...]:
    path, mixin = "mlx.nn.RMSNorm", norms.FrozenNorm
    return (
        Layer(part, HEAD_NORMS, path, mixin, norms.spans_one_head, norms.IN_ATTENTION),
        Layer(part, TOKEN_NORMS, path, mixin, norms.spans_a_token),
    )


def _input_of(layer: Any) -> mx.array:
    """Made-up tokens for a norm or a linear layer, which may have an adapter around it."""
    base = next(each for each in modules_of(layer) if "weight" in each)
    width = base.weight.size if base.weight.ndim == 1 else Weight.of(base).shape[1]
    dtype = base.get("biases" if "scales" in base else "weight")
    dtype = mx.bfloat16 if dtype is None else dtype.dtype
    return mx.random.normal((1, _TOKENS, width), key=mx.random.key(width)).astype(dtype)


def _call(layer: Any) -> Arrays:
    """The results of a layer whose arguments we know."""
    kind = stock_of(layer)
    if kind is nn.MultiHeadAttention:
        inputs = [_input_of(layer[f"{name}_proj"]) for name in ("query", "key", "value")]
        return [layer(*inputs, mask) for mask in (None, mx.tri(_TOKENS, _TOKENS, 0, mx.bool_))]
    if kind is nn.QuantizedEmbedding:
        return [layer.as_linear(_input_of(layer))]
    return [layer(_input_of(layer))] if kind in (nn.RMSNorm, nn.QuantizedLinear) else []


def known_layers(model: nn.Module) -> Arrays:
    """Runs one of each distinct layer of `mlx.nn` that we replace, as training would."""
    distinct = {
        (type(layer), *((x.shape, x.dtype) for x in arrays_in(layer.parameters()))): layer
        for layer in modules_of(model)
        if stock_of(layer).__module__.startswith("mlx.nn.")
    }
    with forward.entered(training=True):
        return [result for layer in distinct.values() for result in _call(layer)]


TABLE = Table(
    name="mlx_ops",
    parts=("attention", "norms", "quantized"),
    functions=(Function("attention", ATTENTION, BUILTIN, attention.fast_attention),),
    layers=(*norm_layers("norms"), *QUANTIZED_LAYERS),
    example=known_layers,
    runs=(Run(known_layers, gradients=True),),
    prepare=quantized.without_mlxs_product,
    one_type=("quantized",),
)
