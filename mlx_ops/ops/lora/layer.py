"""What a linear layer with an adapter is made of, and its definition in plain MLX."""

from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.lora import dora
from mlx_ops.ops.matmul.weight import WEIGHT_FIELDS, Quantization, Weight
from mlx_ops.ops.quantized import matmul
from mlx_ops.runtime.launch import Arrays, Named
from mlx_ops.runtime.passes import apply
from mlx_ops.runtime.verification.examples import Maker

ONLY_UPDATE = ("addend", "lora_a", "lora_b")  # the arrays of a layer whose base has already run


class Layer(NamedTuple):
    """`base(x) + scale * x @ lora_a @ lora_b`, but for its arrays.

    Attributes:
        names: Its arrays: `lora_a`, `lora_b`, and for the base either those of a `Weight` with any
            `bias`, or `addend`, which is the base's result. DoRA has a weight, no bias, and the
            magnitudes `m`.
        scale: Multiplies the update.
        quantization: None unless the weight is quantized.
        dequantizes: Whether a quantized weight is dequantized for each product.
    """

    names: tuple[str, ...]
    scale: float
    quantization: Quantization | None = None
    dequantizes: bool = False

    def weight(self, a: Named) -> Weight:
        return Weight.among(a, self.quantization)

    def base(self, a: Named, x: mx.array) -> mx.array:
        """The result without the adapter, by MLX's own products. It may be a step of a pass."""
        if "addend" in a:
            return a["addend"]
        if self.quantization is not None:
            y = matmul.builtin(x, self.weight(a))
            return apply(mx.add, y, a["bias"]) if "bias" in a else y
        if "bias" in a:
            return apply(lambda x, w, bias: mx.addmm(bias, x, w.T), x, a["weight"], a["bias"])
        return apply(lambda x, w: x @ w.T, x, a["weight"])

    def definition(self, a: Named, x: mx.array, dropped: mx.array) -> mx.array:
        """The layer's result, rounded once. The adapter reads `dropped`: `x` after any dropout."""
        down, up = (a[name].astype(mx.float32) for name in ("lora_a", "lora_b"))
        y = self.base(a, x) + self.scale * (dropped @ down @ up)
        if "m" in a:
            merged = mx.stop_gradient(self.weight(a).dequantized() + self.scale * (down @ up).T)
            y = y * (a["m"] * dora.inverse_norms(mx.square(merged).sum(1)))
        return y.astype(x.dtype)

    def oracle(self, a: Named, x: mx.array, dropped: mx.array) -> mx.array:
        """The definition without MLX's quantized product, which on CUDA can be wrong."""
        if self.quantization is None:
            return self.definition(a, x, dropped)
        dense = {name: array for name, array in a.items() if name not in WEIGHT_FIELDS}
        dense["weight"] = self.weight(a).dequantized(mx.float32)
        return self._replace(quantization=None).definition(dense, x, dropped)

    def example(self, a: Named, make: Maker, x: mx.array) -> Arrays:
        """Random arrays for the input `x`, with which the adapter counts as much as the base."""
        (rank, outputs), inputs = a["lora_b"].shape, x.shape[-1]
        outputs = make.width(outputs)
        found = self.weight(a).example(make, outputs, inputs) if "weight" in a else {}
        others = {
            "lora_a": ((inputs, rank), inputs**-0.5),
            "lora_b": ((rank, outputs), rank**-0.5 / (self.scale or 1)),
            "addend": ((*x.shape[:-1], outputs), 1),
            "bias": ((outputs,), 1),
            "m": ((outputs,), 1),
        }
        found |= {
            n: make.normal(shape, a[n].dtype, std) for n, (shape, std) in others.items() if n in a
        }
        return [found[name] for name in self.names]
