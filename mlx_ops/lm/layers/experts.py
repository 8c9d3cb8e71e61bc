"""The `SwitchGLU` and `SwitchMLP` of mlx-lm and mlx-vlm on our kernels."""

import math
from collections.abc import Callable
from copy import copy
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.lm.layers.examples import LIBRARIES
from mlx_ops.lm.layers.expert_activations import identify
from mlx_ops.ops.experts import experts
from mlx_ops.ops.experts.experts import MIN_SLOTS
from mlx_ops.ops.experts.layer import Projection
from mlx_ops.ops.lora.linear import MAX_RANK
from mlx_ops.patching import forward
from mlx_ops.patching.copies import stock_of
from mlx_ops.patching.notes import Noted
from mlx_ops.patching.table import find
from mlx_ops.runtime.backends import KERNEL_FLOATS, context_of, verified

_MIN_SORTED_SLOTS = 64  # as in mlx-lm
LIMITS = (
    "layers of experts stay stock, as our kernels do not have their activation, "
    "or do not take their layers"
)

_gather_qmm: Any = mx.gather_qmm
_DENSE, QUANTIZED = (
    tuple(f"{library}.models.switch_layers.{kind}SwitchLinear" for library in LIBRARIES)
    for kind in ("", "Quantized")
)
_ADAPTED = "mlx_lm.tuner.lora.LoRASwitchLinear", "mlx_vlm.trainer.peft.lora_layers.LoRASwitchLinear"


def _is_known_base(layer: Any) -> bool:
    if stock_of(layer) in map(find, _DENSE):
        return True
    # MLX makes the gradients of scales and biases, and is faster at that in the stock layer.
    is_quantized = stock_of(layer) in map(find, QUANTIZED)
    return is_quantized and {"scales", "biases"} & layer.keys() <= layer._no_grad


def _projection(layer: Any) -> Projection | None:
    """One of the experts' linear layers as the op takes it, if it is of a kind that we know."""
    if type(layer) not in map(find, _ADAPTED):
        return Projection.of(layer) if _is_known_base(layer) else None
    a, is_number = layer.lora_a, isinstance(layer.scale, int | float)
    fits = a.ndim == 3 and a.shape[1] <= MAX_RANK and stock_of(layer.dropout) is nn.Dropout
    return Projection.of(layer) if fits and is_number and _is_known_base(layer.linear) else None


def _layers(module: Any) -> list[Any]:
    names = ("gate_proj", "up_proj", "down_proj") if "gate_proj" in module else ("fc1", "fc2")
    return [module.get(name) for name in names]


def supports(module: Any) -> bool:
    """Whether the kernels take the layers and the activation that a module has now."""
    layers = _layers(module)
    return all(map(_projection, layers)) and bool(identify(module.activation, len(layers) == 3))


class _Unsummed(NamedTuple):
    """The note on the results of each token's experts, perhaps times the router's `scores`.

    `run(scores)` gives their weighted sum, and `run(None)` the results themselves.
    """

    run: Callable[[mx.array | None], mx.array]
    scores: mx.array | None = None


class _Results(Noted):
    """A model multiplies these by the router's scores and sums them, which needs no such array."""

    def __mul__(self, other: Any) -> Any:
        product = mx.multiply(self, other)
        are_scores = isinstance(other, mx.array) and other.shape == (*self.shape[:-1], 1)
        if self.note and self.note.scores is None and are_scores and other.dtype in KERNEL_FLOATS:
            return _Results(product, self.note._replace(scores=other.squeeze(-1)))
        return product

    def sum(self, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        over_choices = axis in (-2, self.ndim - 2) and not keepdims and not options
        if self.note and self.note.scores is not None and over_choices:
            return self.note.run(self.note.scores)
        return mx.sum(self, axis, keepdims, **options)


@verified
def by_kernels(module: Any, x: mx.array, indices: mx.array) -> Any:
    """The module's result, or None if this call is for the stock code."""
    if forward.routed_size(indices.size) < MIN_SLOTS:
        return None
    layers, context = _layers(module), context_of(None)
    projections = [each for each in map(_projection, layers) if each]
    if len(projections) < len(layers) or not experts.supports(context, x, indices, projections):
        return None
    if (activation := identify(module.activation, len(layers) == 3)) is None:
        return None
    for number, layer in enumerate(layers):
        if "lora_a" in layer:
            projections[number] = projections[number].with_dropout(layer.dropout, indices)

    # The model may change its own arrays in place before it asks for the result.
    arguments = context, copy(x), copy(indices)
    run = partial(experts.experts, *arguments, projections=projections, activation=activation)
    return _Results(run(None), _Unsummed(run))


@lru_cache(256)
def _numbered(shape: tuple[int, ...], repeats: int) -> mx.array:
    """The elements of this shape in order, each repeated along the last axis."""
    return mx.array(np.arange(math.prod(shape), dtype=np.uint32).reshape(shape).repeat(repeats, -1))


@cache
def _path_of(kind: Any) -> str | None:
    """The path of mlx-lm's layer of experts that this class is, if it is one."""
    return next((path for path in (_DENSE[0], QUANTIZED[0]) if kind is find(path)), None)


def _chosen(layer: Any, x: mx.array, rows: mx.array, indices: mx.array) -> Any:
    """`layer(x, indices)`. Without `rows`, MLX would launch a kernel to number those of `x`."""
    if (path := _path_of(layer.__class__)) == _DENSE[0]:
        y = mx.gather_mm(x, layer["weight"].swapaxes(-1, -2), rows, indices)
    elif path == QUANTIZED[0] and layer.get("global_scale") is None:
        weight = layer["weight"], layer["scales"], layer.get("biases")
        y = _gather_qmm(x, *weight, rows, indices, True, layer.group_size, layer.bits, layer.mode)
    else:
        return layer(x, indices)
    return y + mx.expand_dims(layer["bias"][indices], -2) if "bias" in layer else y


def _decode(module: Any, x: mx.array, indices: mx.array) -> Any:
    """mlx-lm's `SwitchGLU` for a few tokens, with three launches fewer."""
    x = mx.expand_dims(x, (-2, -3))
    tokens = _numbered(x.shape[:-2], indices.shape[-1])
    up = _chosen(module["up_proj"], x, tokens, indices)
    hidden = module.activation(up, _chosen(module["gate_proj"], x, tokens, indices))
    slots = _numbered(hidden.shape[:-2], 1)
    return _chosen(module["down_proj"], hidden, slots, indices).squeeze(-2)


class Experts(nn.Module):
    def __call__(self, x: mx.array, indices: mx.array) -> Any:
        if (
            forward.current().decoding
            and "gate_proj" in self
            and 0 < indices.size < _MIN_SORTED_SLOTS
        ):
            return _decode(self, x, indices)
        result = by_kernels(self, x, indices)
        return super().__call__(x, indices) if result is None else result
