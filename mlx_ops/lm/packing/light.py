"""A copy of a model that runs a few tokens on the CPU in float32, however large the model is.

It does not read the weights, which have no values while `mx.compile` traces a training step.
"""

import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.lm.layers.examples import LIBRARIES
from mlx_ops.patching.copies import intercepted, rebuilt, stock_of
from mlx_ops.patching.table import find

# These layers take each token by itself, and hold nearly all of a model's weights. Any other layer
# runs as it is, which only takes longer.
_OF_MLX = ("Linear", "Embedding", "AllToShardedLinear", "ShardedToAllLinear")
_OF_EACH_LIBRARY = ("switch_layers.{}SwitchLinear", "mla.{}MultiLinear")
_PROJECTIONS = (
    *(f"mlx.nn.{kind}{name}" for kind in ("", "Quantized") for name in _OF_MLX),
    *(
        f"{library}.models.{name.format(kind)}"
        for library in LIBRARIES
        for kind in ("", "Quantized")
        for name in _OF_EACH_LIBRARY
    ),
    *(
        f"{module}.LoRA{name}"
        for module in ("mlx_lm.tuner.lora", "mlx_vlm.trainer.peft.lora_layers")
        for name in ("Linear", "SwitchLinear", "Embedding")
    ),
    *(
        f"{module}.DoRA{name}"
        for module in ("mlx_lm.tuner.dora", "mlx_vlm.trainer.peft.dora_layers")
        for name in ("Linear", "Embedding")
    ),
    "mlx_vlm.trainer.peft.lora.LoRaLayer",
    "mlx.nn.QQLinear",
    "mlx_lm.models.bitlinear_layers.BitLinear",
)


def _shuffle(
    device: mx.Device,
    seed: int,
    layer: Callable[..., mx.array],
    x: mx.array,
    *args: Any,
    **more: Any,
) -> mx.array:
    """A cheap function of each token's features or id, with the shape of the layer's result."""
    with mx.stream(device):
        shape = layer(x, *args, **more).shape  # The result is never evaluated.
    noise = mx.array(np.random.default_rng(seed).uniform(-1, 1, (2, shape[-1])), mx.float32)
    if mx.issubdtype(x.dtype, mx.integer):
        return mx.sin((x[..., None] + 1) * 3 * noise[0])
    features = ((noise[0] + 1) * (x.shape[-1] / 2)).astype(mx.int32) % x.shape[-1]
    return mx.broadcast_to(x[..., features] * noise[1], shape)


def light_copy(model: nn.Module, watch: Callable[[nn.Module], nn.Module], device: mx.Device) -> Any:
    """The copy. Each module in it is what `watch` makes of it. `device` is the model's own."""
    seeds, projections = itertools.count(), set(map(find, _PROJECTIONS))

    @cache
    def made_up(private: bool, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        noise = mx.random.uniform(0.5, 1.5, shape, key=mx.random.key(next(seeds)))
        if not mx.issubdtype(dtype, mx.floating):
            return noise.astype(dtype)
        if private:  # Such arrays are mostly the wavelengths of RoPE.
            return 10 ** (2 * noise - 1)
        return noise if len(shape) < 2 else (noise - 1) * 3 * shape[-1] ** -0.5

    def module(_: nn.Module, copy: nn.Module) -> nn.Module:
        if stock_of(copy) not in projections:
            return watch(copy)
        light = copy
        for method in (name for name in ("__call__", "as_linear") if hasattr(copy, name)):
            light = intercepted(light, method, partial(_shuffle, device, next(seeds)))
        return light

    return rebuilt(model, module, lambda name, a: made_up(name.startswith("_"), a.shape, a.dtype))
