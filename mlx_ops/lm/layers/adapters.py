"""The LoRA and DoRA layers of mlx-lm and mlx-vlm on our kernels."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm.layers.activations import Activated
from mlx_ops.ops.layers import stock_class
from mlx_ops.ops.lora import decode, linear
from mlx_ops.ops.lora.layer import ONLY_UPDATE, Layer
from mlx_ops.ops.lora.linear import MIN_ROWS
from mlx_ops.ops.matmul.weight import Weight
from mlx_ops.patching import forward
from mlx_ops.patching.copies import stock_of
from mlx_ops.patching.layers import quantized
from mlx_ops.patching.notes import Noted, note_on
from mlx_ops.runtime.backends import KERNEL_FLOATS, context_of, verified
from mlx_ops.runtime.launch import Arrays, Named

LIMITS = f"LoRA layers stay stock, as our kernels take adapters of rank {linear.MAX_RANK} or less"

# Layers of one module with these names are expected to get the module's input. If only some of them
# do, work is wasted, but the results are the same.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
_adapted, _update = verified(linear.adapted), verified(decode.update)


def supports(layer: Any) -> bool:
    """Whether the kernels take a layer's adapter."""
    a, b = layer.get("lora_a"), layer.get("lora_b")
    if not isinstance(a, mx.array) or not isinstance(b, mx.array):
        return False
    return a.dtype in KERNEL_FLOATS and len(b) <= linear.MAX_RANK


def drops(layer: Any) -> bool:
    """Whether a layer's dropout is in force."""
    dropout = layer["dropout"]
    return bool(dropout.training and getattr(dropout, "_p_1", None) != 1)


def show_adapter(layer: nn.Module) -> None:
    """A new adapter has a factor of zeros, which would hide any mistake from verification."""
    if isinstance(b := layer.get("lora_b"), mx.array) and getattr(layer, "scale", None):
        noise, rank = (
            mx.random.normal(b.shape, key=mx.random.key(0)),
            b.shape[0 if b.ndim == 2 else -1],
        )
        layer.lora_b = (noise / (layer.scale * rank**0.5)).astype(b.dtype)


def _has_many_rows(x: mx.array) -> bool:
    return x.ndim > 1 and forward.routed_size(x.size) >= MIN_ROWS * x.shape[-1]


def _with_its_base(layer: Any, x: mx.array) -> tuple[Layer, Arrays] | None:
    """The layer as the op takes it, if the op can make its base's product too."""
    base, is_dora = layer["linear"], "m" in layer
    # DoRA reads its base's weight and never calls it.
    kind = stock_of(base) if is_dora else stock_class(type(base))
    if kind not in (nn.Linear, nn.QuantizedLinear) or not isinstance(layer.scale, int | float):
        return None
    arrays, quantization = Weight.of(base)
    arrays["lora_a"], arrays["lora_b"] = layer["lora_a"], layer["lora_b"]
    if is_dora:
        arrays["m"] = layer["m"]
    elif "bias" in base:
        arrays["bias"] = base["bias"]
    is_ours = quantization is not None and (is_dora or isinstance(base, quantized.QuantizedLinear))
    dequantizes = is_ours and quantized.prefers_dequantizing(x)
    return Layer((*arrays,), layer.scale, quantization, dequantizes), [*arrays.values()]


@dataclass
class _SharedInput:
    """The note on a module's input: the layers that read it, and then their results."""

    layers: list[Any]
    results: Arrays | None = None

    def result_of(self, layer: Any, x: mx.array) -> Arrays:
        """The layer's result in a list, which is empty if the layer must make it alone."""
        if not (places := [k for k, each in enumerate(self.layers) if each is layer]):
            return []
        if self.results is None:
            layers = [each for each in (_with_its_base(each, x) for each in self.layers) if each]
            self.results = _adapted({"x": x}, layers) if len(layers) == len(self.layers) else []
        return [copy(self.results[places[0]])] if self.results else []


def _sibling_names(module: Any) -> list[str]:
    """The names of adapted layers that are expected to read the module's input."""
    for names in _SIBLINGS:
        found = [n for n in names if isinstance(module.get(n), nn.Module) and supports(module[n])]
        if len(found) > 1:
            return found
    return []


def has_siblings(module: Any) -> bool:
    return bool(_sibling_names(module))


class SharesInput(nn.Module):
    """A module whose adapted layers read its input. They then make one pass over it together."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        x = args[0] if args else None
        if forward.current().decoding or not isinstance(x, mx.array) or not _has_many_rows(x):
            return super().__call__(*args, **options)
        layers = (self[name] for name in _sibling_names(self))
        ours = [each for each in layers if isinstance(each, _Adapted) and not drops(each)]
        result = super().__call__(shared := Noted(x, _SharedInput(ours)), *args[1:], **options)
        if shared.note is None:  # The module has changed its input, which its caller may rely on.
            x[()] = shared
        return result


class _Adapted(nn.Module):
    def _inputs(self, x: mx.array) -> Named:
        return {"x": x, "dropped": self.dropout(x)} if drops(self) else {"x": x}

    def _by_kernels(self, x: mx.array, inputs: Named) -> Arrays:
        """The result in a list, which is empty unless the op takes the base too."""
        if (shared := note_on(x, _SharedInput)) and (found := shared.result_of(self, x)):
            return found
        if (layer := _with_its_base(self, x)) is None:
            return []
        if len(inputs) == 1 and (made := note_on(x, Activated)):
            return _adapted({"gate": made.gate, "up": made.up}, [layer], made.function)
        return _adapted(inputs, [layer])


class LoRALinear(_Adapted):
    def __call__(self, x: mx.array) -> Any:
        if not isinstance(self.scale, int | float):
            return super().__call__(x)
        a, b = self["lora_a"], self["lora_b"]
        if forward.current().decoding or not _has_many_rows(x):
            if forward.is_training() or drops(self):
                return super().__call__(x)
            found = _update(x, y := self["linear"](x), a, b, self.scale)
        else:
            inputs = self._inputs(x)
            if found := self._by_kernels(x, inputs):
                return found[0]
            y, x = self["linear"](x), inputs.get("dropped", x)
            found = _adapted({"x": x}, [(Layer(ONLY_UPDATE, self.scale), [y, a, b])])
        return found[0] if found else y + (self.scale * (x @ a @ b)).astype(x.dtype)


class DoRALinear(_Adapted):
    def __call__(self, x: mx.array) -> Any:
        has_kernels = _has_many_rows(x) and context_of(None).has_kernels(x.dtype)
        if not has_kernels or not (found := self._by_kernels(x, self._inputs(x))):
            return super().__call__(x)
        return found[0] + self.linear.bias if "bias" in self.linear else found[0]
