"""A head as named arrays, which is how the linear losses take it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.ops import checks as check
from mlx_ops.ops.layers import is_one_of, stock_class
from mlx_ops.ops.matmul.weight import Quantization, Weight
from mlx_ops.ops.quantized import matmul
from mlx_ops.runtime.autodiff import pull_back
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import Named

QUANTIZATION_ARRAYS = ("scales", "biases")

# The logits are a sum of products. This gives the other factor of each array's product.
_PARTNERS = {"hidden": "weight", "weight": "hidden", "low_rank": "lora", "lora": "low_rank"}


def _quantized_matmul(x: mx.array, a: Named, transpose: bool, **quantization: Any) -> mx.array:
    """The product with a quantized head. On CUDA, MLX's is wrong in float32 at some sizes."""
    context, weight = context_of(None), Weight.among(a, Quantization(**quantization))
    if matmul.dequantizes_first(context, weight, x.dtype, x.size // x.shape[-1]):
        return matmul.matmul(context, x, weight, transpose)
    if x.dtype == mx.float32 and mx.cuda.is_available() and mx.default_device().type == mx.gpu:
        floats = weight.dequantized(x.dtype)
        return x @ (floats.T if transpose else floats)
    return matmul.builtin(x, weight, transpose)


class Projection(NamedTuple):
    """Makes logits from features, which have a row for each token, and a head's arrays.

    Attributes:
        features: The names of the features: `hidden`, and with LoRA also `low_rank`.
        head: The names of the arrays that have a row for each class: `weight`, and any of
            `scales`, `biases`, `bias` and `lora`.
        quantization: The options of `mx.quantized_matmul`, or none for a dense weight.
    """

    features: tuple[str, ...]
    head: tuple[str, ...]
    quantization: dict[str, Any]

    def logits(self, a: Named) -> mx.array:
        hidden, weight = a["hidden"], a["weight"]
        if self.quantization:
            logits = _quantized_matmul(hidden, a, transpose=True, **self.quantization)
            logits = logits + a["bias"] if "bias" in a else logits
        else:
            logits = mx.addmm(a["bias"], hidden, weight.T) if "bias" in a else hidden @ weight.T
        if "lora" in a:
            logits = logits + (a["low_rank"] @ a["lora"].T).astype(hidden.dtype)
        return logits

    def gradient(self, name: str, a: Named, dlogits: mx.array) -> mx.array:
        """The gradient of one array, from that of the logits.

        All but those of the scales and biases are written out, so that a forward pass can make
        them. Calling `mx.vjp` there would make an outer gradient lose track of the inputs.
        """
        if name in QUANTIZATION_ARRAYS:
            return pull_back(lambda x: [self.logits(a | {name: x[0]})], [a[name]], [dlogits], (0,))[
                0
            ]
        if name == "bias":
            return mx.sum(dlogits.astype(mx.result_type(dlogits, mx.float32)), 0)
        if name == "hidden" and self.quantization:
            return _quantized_matmul(dlogits, a, transpose=False, **self.quantization)
        return (dlogits if name in self.features else dlogits.T) @ a[_PARTNERS[name]]

    def head_rows(self, a: Named, classes: mx.array) -> Named:
        """For each of the features, the rows that multiply it in the logits of these classes."""
        rows = {name: a[name][classes] for name in self.head}
        if self.quantization:
            rows["weight"] = Weight.among(rows, Quantization(**self.quantization)).dequantized()
        return {name: rows[_PARTNERS[name]] for name in self.features}


class Head(NamedTuple):
    """A head, as the arrays and the numbers that make its logits.

    Attributes:
        arrays: Its arrays, by the names that `Projection` knows.
        width: The width of the hidden states that it takes.
        trained: The names of the arrays that are not frozen. It is None for a bare array.
        quantization: As in `Projection`.
        features: Makes the projection's features from hidden states.
    """

    arrays: Named
    width: int
    trained: frozenset[str] | None
    quantization: dict[str, Any]
    features: Callable[[mx.array], Named] = lambda hidden: {"hidden": hidden}

    @property
    def classes(self) -> int:
        return self.arrays["weight"].shape[0]


# The exact classes of the layers that we can read, since a subclass may compute something else.
_LAYERS = (nn.Linear, nn.Embedding, nn.QuantizedLinear, nn.QuantizedEmbedding)
# The fields of a LoRA layer, beside the layer that it adapts. DoRA has one more, and is no head.
_ADAPTER = {"lora_a", "lora_b", "dropout"}
_checked_adapters: dict[tuple[type, str], bool] = {}


def _plain_head(layer: Any) -> Head:
    names = ("weight", "scales", "biases", "bias")
    arrays = {name: layer[name] for name in names if layer.get(name) is not None}
    weight, trained = Weight.of(layer), frozenset(layer.trainable_parameters())
    if weight.quantization is None:
        return Head(arrays, layer.weight.shape[-1], trained, {})
    return Head(arrays, weight.shape[1], trained, weight.quantization._asdict())


def _adapted_head(layer: Any) -> Head | None:
    """The head inside a LoRA layer, plus the product of the features `low_rank` and `lora`."""
    base = layer.get("linear", layer.get("embedding"))
    if not is_one_of(base, _LAYERS) or not _has_the_lora_formula(layer):
        return None
    if "embedding" in layer:  # Used as a linear layer, an embedding applies its factors in reverse.
        down, up, name = layer.lora_b.T, layer.lora_a, "lora_a"
    else:
        down, up, name = layer.lora_a, layer.lora_b.T, "lora_b"
    head, trained = _plain_head(base), {"lora"} if name in layer.trainable_parameters() else set()
    return head._replace(
        arrays=head.arrays | {"lora": up},
        trained=frozenset({*(head.trained or ()), *trained}),
        features=lambda x: {"hidden": x, "low_rank": layer.scale * (layer.dropout(x) @ down)},
    )


def _has_the_lora_formula(layer: Any) -> bool:
    """Whether a tiny copy of a layer with LoRA's fields computes what `_adapted_head` reads."""
    cls, base = stock_class(type(layer)), "embedding" if "embedding" in layer else "linear"
    if (cls, base) not in _checked_adapters:
        tiny: Any = nn.Module.__new__(cls)
        vars(tiny).update(vars(layer), scale=3.0, _no_grad=set())
        with mx.stream(mx.cpu):
            weight, a, b, x = mx.sin(mx.arange(16.0)).reshape(4, 2, 2)
            inner = nn.Module.__new__(nn.Embedding if base == "embedding" else nn.Linear)
            nn.Module.__init__(inner)
            inner.weight = weight
            dict.update(tiny, {base: inner, "lora_a": a, "lora_b": b, "dropout": nn.Dropout(0.0)})
            update = (a @ b).T if base == "embedding" else a @ b
            got = getattr(tiny, "as_linear", tiny)(x)
            _checked_adapters[cls, base] = bool(
                mx.allclose(got, x @ (weight.T + 3 * update), 0, 1e-4)
            )
    return _checked_adapters[cls, base]


def read_module(module: Any) -> Head | None:
    """A layer as a head, or None if the linear losses do not take it."""
    if is_one_of(module, _LAYERS):
        return _plain_head(module)
    is_lora = isinstance(module, nn.Module) and module.keys() - {"linear", "embedding"} == _ADAPTER
    return _adapted_head(module) if is_lora else None


def as_head(op: str, name: str, value: Any, hidden: mx.array) -> Head:
    """The argument `name` as a head, checked against its hidden states."""
    if isinstance(value, mx.array | np.ndarray):
        weight = check.array(op, name, value)
        head: Head | None = Head(
            {"weight": weight}, weight.shape[-1] if weight.ndim else 0, None, {}
        )
    else:
        head = read_module(value)
    if head is None:
        raise TypeError(
            f"[{op}] {name} must be a (V, D) array, an nn.Linear, an nn.Embedding, or a quantized "
            f"or LoRA form of either, got {type(value).__name__}."
        )
    weight = head.arrays["weight"]
    if weight.ndim != 2:
        raise ValueError(f"[{op}] {name} must have shape (V, D), got {weight.shape}.")
    if not head.quantization and not mx.issubdtype(weight.dtype, mx.floating):
        raise TypeError(f"[{op}] {name} must hold floats, got {weight.dtype}.")
    if hidden.shape[-1:] != (head.width,):
        raise ValueError(
            f"[{op}] {name.replace('head', 'hidden')} of shape {hidden.shape} does not match a "
            f"{name} of shape {(head.classes, head.width)}."
        )
    return head
