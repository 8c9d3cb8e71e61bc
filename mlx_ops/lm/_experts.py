"""mlx-lm's `SwitchGLU` and `SwitchMLP` on our kernels."""

import math
import operator
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.lm import _lora, _quantized, _scope
from mlx_ops.lm._attention import decoding
from mlx_ops.lm._expert_activations import identify
from mlx_ops.lm._probe import class_of
from mlx_ops.lm._stock import find
from mlx_ops.lm._trial import in_trial
from mlx_ops.ops.experts import experts
from mlx_ops.ops.experts.layer import Projection
from mlx_ops.ops.lora.low_rank import LARGEST_RANK
from mlx_ops.runtime.backends import KERNEL_FLOATS, context_of

# With fewer choices of experts, as in decoding, MLX's products of a vector are the ones to take.
MIN_SLOTS = 256
_MIN_SORTED_SLOTS = 64  # as in mlx-lm
LIMITS = "our kernels do not have their activation, or do not take their layers"

_gather_qmm: Any = mx.gather_qmm
StockGLU: Any = find("mlx_lm.models.switch_layers.SwitchGLU")
StockMLP: Any = find("mlx_lm.models.switch_layers.SwitchMLP")
_LINEAR = tuple(find(f"mlx_lm.models.switch_layers.{q}SwitchLinear") for q in ("", "Quantized"))
_ADAPTED: Any = find("mlx_lm.tuner.lora.LoRASwitchLinear")


def _projection(layer: Any) -> Projection | None:
    """One of the linear layers in parts, if it is of a kind that we know."""
    if type(layer) is _ADAPTED:
        base, a, b = _projection(layer.linear), layer.lora_a, layer.lora_b
        fits = a.ndim == 3 and a.shape[1] <= LARGEST_RANK and isinstance(layer.scale, int | float)
        fits = fits and class_of(layer.dropout) is nn.Dropout
        if base is None or "lora_a" in base.arrays or not fits:
            return None
        return base._replace(arrays=base.arrays | {"lora_a": a, "lora_b": b}, scale=layer.scale)
    if class_of(layer) not in _LINEAR:
        return None
    arrays, quantization = _quantized.weight_of(layer)
    if quantization and not {"scales", "biases"} & arrays.keys() <= layer._no_grad:
        return None  # MLX makes the gradients of these, and is faster at that in mlx-lm's layer.
    arrays |= {"bias": layer["bias"]} if "bias" in layer else {}
    trained = {"bias"} if quantization else {"weight", "bias"}
    return Projection(arrays, quantization, trained=frozenset(trained - layer._no_grad))


def _layers(module: Any) -> list[Any]:
    names = ("gate_proj", "up_proj", "down_proj") if "gate_proj" in module else ("fc1", "fc2")
    return [module.get(name) for name in names]


def supports(module: Any) -> bool:
    """Whether the kernels take the layers and the activation that a module has now."""
    layers = _layers(module)
    return all(map(_projection, layers)) and bool(identify(module.activation, len(layers) == 3))


class Outputs:
    """Stands for the result of each expert that a token has chosen.

    A model multiplies that by the router's scores and sums it, which we do without making the
    array. Any other use makes the array.
    """

    def __init__(
        self,
        run: Callable[[mx.array | None], mx.array],
        shape: tuple[int, ...],
        dtype: mx.Dtype,
        scores: mx.array | None = None,
    ) -> None:
        self._run, self._scores = run, scores
        self.shape, self.ndim, self.dtype = shape, len(shape), dtype

    @cached_property
    def _array(self) -> mx.array:
        return self._run(None) if self._scores is None else self._run(None) * self._scores

    def __mlx_array__(self) -> mx.array:
        return self._array

    def __getattr__(self, name: str) -> Any:
        return getattr(self._array, name)

    def __mul__(self, other: Any) -> Any:
        are_scores = type(other) is mx.array and other.shape == (*self.shape[:-1], 1)
        if self._scores is not None or not are_scores or other.dtype not in KERNEL_FLOATS:
            return self._array * other
        return Outputs(self._run, self.shape, mx.result_type(self.dtype, other), mx.array(other))

    def sum(self, axis: Any = None, keepdims: bool = False, **options: Any) -> mx.array:
        if self._scores is None or axis not in (-2, self.ndim - 2) or keepdims or options:
            return self._array.sum(axis, keepdims, **options)
        return self._run(self._scores.squeeze(-1))


def _on_the_array(name: str) -> Callable[..., Any]:
    return lambda self, *others: operator.methodcaller(name, *others)(self._array)


# Python looks these up on the class, so `__getattr__` does not see them.
_OPERATORS = "add radd sub rsub rmul truediv rtruediv matmul pow neg getitem len"
for _name in _OPERATORS.split():
    setattr(Outputs, f"__{_name}__", _on_the_array(f"__{_name}__"))


def _with_dropout(projection: Projection, dropout: Any, indices: mx.array) -> Projection:
    """The layer draws the mask, so that gradient checkpointing can repeat it."""
    ones = mx.broadcast_to(mx.array(1, mx.bfloat16), (*indices.shape, projection.weight.shape[1]))
    arrays = projection.arrays | {"kept": dropout(ones) != 0}
    return projection._replace(arrays=arrays, scale=projection.scale / dropout._p_1)


def _ours(module: Any, x: mx.array, indices: mx.array) -> Any:
    """The module's result, or None if this call is for mlx-lm."""
    layers, context = _layers(module), context_of(None)
    projections = [each for each in map(_projection, layers) if each]
    if len(projections) < len(layers) or not experts.supports(context, x, indices, projections):
        return None
    if (activation := identify(module.activation, len(layers) == 3)) is None:
        return None
    for number, layer in enumerate(layers):
        if type(layer) is _ADAPTED and _lora.drops(layer):
            projections[number] = _with_dropout(projections[number], layer.dropout, indices)

    # The model may change its own arrays in place before it asks for the result.
    arguments = context, mx.array(x), mx.array(indices)
    run = partial(experts.experts, *arguments, projections=projections, activation=activation)
    scope = _scope.current.get()
    if not (scope and scope.may_defer and any(_is_same(m, module) for m in scope.module.values())):
        return run(None)
    scope.has_deferred = True
    return Outputs(run, (*indices.shape, projections[-1].arrays["weight"].shape[1]), x.dtype)


def _is_same(child: Any, module: Any) -> bool:
    """A trial calls a module by way of a copy, which has the same layers."""
    return isinstance(child, SwitchGLU | SwitchMLP) and _layers(child)[0] is _layers(module)[0]


@lru_cache(256)
def _numbered(shape: tuple[int, ...], repeats: int) -> mx.array:
    """The elements of this shape in order, each repeated along the last axis."""
    return mx.array(np.arange(math.prod(shape), dtype=np.uint32).reshape(shape).repeat(repeats, -1))


def _chosen(layer: Any, x: mx.array, indices: mx.array) -> Any:
    """`layer(x, indices)`. MLX would launch a kernel for each product to number the rows of `x`."""
    kind, rows = type(layer), _numbered(x.shape[:-2], indices.shape[-1] // x.shape[-3])
    if kind is _LINEAR[0]:
        y = mx.gather_mm(x, layer["weight"].swapaxes(-1, -2), rows, indices)
    elif kind is _LINEAR[1] and layer.get("global_scale") is None:
        weight = layer["weight"], layer["scales"], layer.get("biases")
        y = _gather_qmm(x, *weight, rows, indices, True, layer.group_size, layer.bits, layer.mode)
    else:
        return layer(x, indices)
    return y + mx.expand_dims(layer["bias"][indices], -2) if "bias" in layer else y


def _without_gradient(module: Any, x: mx.array, indices: mx.array) -> Any:
    """mlx-lm's `SwitchGLU` for a few tokens, with three launches fewer."""
    x = mx.expand_dims(x, (-2, -3))
    up, gate = _chosen(module["up_proj"], x, indices), _chosen(module["gate_proj"], x, indices)
    return _chosen(module["down_proj"], module.activation(up, gate), indices).squeeze(-2)


class SwitchGLU(StockGLU):
    def __call__(self, x: mx.array, indices: mx.array) -> Any:
        if decoding.get() and 0 < indices.size < _MIN_SORTED_SLOTS:
            return _without_gradient(self, x, indices)
        few = indices.size < MIN_SLOTS and not in_trial.get()
        if not few and (result := _ours(self, x, indices)) is not None:
            return result
        # A trial must see our formula, even where no kernel runs.
        return (_without_gradient if in_trial.get() else StockGLU.__call__)(self, x, indices)


class SwitchMLP(StockMLP):
    def __call__(self, x: mx.array, indices: mx.array) -> Any:
        few = indices.size < MIN_SLOTS and not in_trial.get()
        result = None if few else _ours(self, x, indices)
        return StockMLP.__call__(self, x, indices) if result is None else result
