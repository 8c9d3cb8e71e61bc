"""What a linear layer with an adapter is made of, and its definition in plain MLX."""

from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.lora import dora
from mlx_ops.ops.matmul.weight import Quantization, Weight
from mlx_ops.ops.quantized import matmul
from mlx_ops.runtime.launch import Named
from mlx_ops.runtime.passes import apply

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
