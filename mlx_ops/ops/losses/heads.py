"""The kinds of output projection that the linear losses can take apart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.ops import checks as check
from mlx_ops.runtime.autodiff import pull_back
from mlx_ops.runtime.launch import Arrays

# Exact types: a subclass may compute something else. mlx-lm's are named, since it is optional.
_DENSE = (nn.Linear, nn.Embedding)
_QUANTIZED = (nn.QuantizedLinear, nn.QuantizedEmbedding)
_LORA = {
    "mlx_lm.tuner.lora.LoRALinear": "linear",
    "mlx_lm.tuner.lora.LoRAEmbedding": "embedding",
    "mlx_ops.lm._lora.LoRALinear": "linear",
}

QUANTIZATION_ARRAYS = ("scales", "biases")


class Projection(NamedTuple):
    """Makes logits from features, which have a row for each token, and a head's arrays.

    Attributes:
        features: Their names: `hidden`, and with LoRA its `low_rank` form.
        head: The names of the arrays that have a row for each class. `weight` is the first.
        quantization: The options of `mx.quantized_matmul`, or none for a dense weight.
    """

    features: tuple[str, ...]
    head: tuple[str, ...]
    quantization: dict[str, Any]

    def logits(self, arrays: Arrays) -> Arrays:
        a = dict(zip(self.features + self.head, arrays, strict=True))
        hidden, weight = a["hidden"], a["weight"]
        if self.quantization:
            triple = weight, a["scales"], a.get("biases")
            logits = mx.quantized_matmul(hidden, *triple, **self.quantization)
            logits = logits + a["bias"] if "bias" in a else logits
        else:
            logits = mx.addmm(a["bias"], hidden, weight.T) if "bias" in a else hidden @ weight.T
        if "lora" in a:
            logits = logits + (a["low_rank"] @ a["lora"].T).astype(hidden.dtype)
        return [logits]

    def gradient(self, number: int, arrays: Arrays, to_logits: mx.array) -> mx.array:
        """That of one input.

        All but a quantized head's are written out, so that they may be made in a forward pass.
        There `mx.vjp` would make an outer gradient lose track of the inputs.
        """
        names = self.features + self.head
        a, name = dict(zip(names, arrays, strict=True)), names[number]
        if name in QUANTIZATION_ARRAYS:
            return pull_back(self.logits, arrays, [to_logits], (number,))[0]
        if name == "bias":
            return mx.sum(to_logits.astype(mx.result_type(to_logits, mx.float32)), 0)
        if name == "hidden" and self.quantization:
            triple = a["weight"], a["scales"], a.get("biases")
            return mx.quantized_matmul(to_logits, *triple, transpose=False, **self.quantization)
        other = {"hidden": "weight", "low_rank": "lora", "weight": "hidden", "lora": "low_rank"}
        return (to_logits if name in self.features else to_logits.T) @ a[other[name]]

    def rows(self, head: Arrays, classes: mx.array) -> Arrays:
        """For each of the features, the gradient of the logits of these classes."""
        a = {name: array[classes] for name, array in zip(self.head, head, strict=True)}
        weight = a["weight"]
        if self.quantization:
            weight = mx.dequantize(weight, a["scales"], a.get("biases"), **self.quantization)
        return [weight, a["lora"]] if "lora" in a else [weight]


class Head(NamedTuple):
    """A head in parts.

    Attributes:
        projection: How it makes logits.
        arrays: Those that the projection names.
        trainable: For each, whether it is not frozen.
        width: That of the hidden states.
        features: Makes the projection's features from hidden states.
    """

    projection: Projection
    arrays: Arrays
    trainable: list[bool]
    width: int
    features: Callable[[mx.array], Arrays] = lambda hidden: [hidden]

    @property
    def classes(self) -> int:
        return self.arrays[0].shape[0]


def _base_of(module: Any) -> Any:
    """The layer inside a LoRA layer, or any other as it is."""
    name = _LORA.get(f"{type(module).__module__}.{type(module).__name__}")
    return module if name is None else module[name]


def is_head(module: Any) -> bool:
    """Whether the linear losses take this module."""
    return type(_base_of(module)) in _DENSE + _QUANTIZED


def classes_of(module: Any) -> int:
    return len(_base_of(module).weight)


def _plain(module: Any) -> Head:
    names = tuple(n for n in ("weight", "scales", "biases", "bias") if module.get(n) is not None)
    options, width = {}, module.weight.shape[-1]
    if type(module) in _QUANTIZED:
        options = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
        width = module.scales.shape[-1] * module.group_size
    arrays, unfrozen = [module[name] for name in names], module.trainable_parameters()
    return Head(
        Projection(("hidden",), names, options), arrays, [n in unfrozen for n in names], width
    )


def _with_lora(module: Any, base: Head) -> Head:
    down, up, name = module.lora_a, module.lora_b.T, "lora_b"
    if "embedding" in module:
        down, up, name = module.lora_b.T, module.lora_a, "lora_a"
    return Head(
        base.projection._replace(
            features=("hidden", "low_rank"), head=(*base.projection.head, "lora")
        ),
        [*base.arrays, up],
        [*base.trainable, name in module.trainable_parameters()],
        base.width,
        lambda hidden: [hidden, module.scale * (module.dropout(hidden) @ down)],
    )


def as_head(op: str, name: str, value: Any, hidden: mx.array) -> Head:
    """The argument `name` in parts, checked against its hidden states."""
    if isinstance(value, mx.array | np.ndarray):
        weight = check.array(op, name, value)
        width = weight.shape[-1] if weight.ndim else 0
        head = Head(Projection(("hidden",), ("weight",), {}), [weight], [True], width)
    elif is_head(value):
        base = _base_of(value)
        head = _plain(base) if base is value else _with_lora(value, _plain(base))
    else:
        raise TypeError(
            f"[{op}] {name} must be a (V, D) array, an nn.Linear, an nn.Embedding, or a quantized "
            f"or LoRA form of either, got {type(value).__name__}."
        )
    weight = head.arrays[0]
    if weight.ndim != 2:
        raise ValueError(f"[{op}] {name} must have shape (V, D), got {weight.shape}.")
    if not head.projection.quantization and not mx.issubdtype(weight.dtype, mx.floating):
        raise TypeError(f"[{op}] {name} must hold floats, got {weight.dtype}.")
    if hidden.shape[-1:] != (head.width,):
        raise ValueError(
            f"[{op}] {name.replace('head', 'hidden')} of shape {hidden.shape} does not match a "
            f"{name} of shape {(head.classes, head.width)}."
        )
    return head
