"""The activation of an MLP, and the epilogues that fuse it and its derivative into a product."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.elementwise import activations
from mlx_ops.ops.matmul.product import Epilogue, Product, Tiling
from mlx_ops.ops.scores import widen
from mlx_ops.runtime.launch import Named, ceil_div
from mlx_ops.runtime.passes import apply

# They are in the order of the enum in kernels/matmul/activation.h.
FUNCTIONS: dict[str, Callable[[mx.array, "Activation"], mx.array]] = {
    "silu": lambda x, a: activations.silu(a.alpha * x) / a.alpha,
    "gelu": lambda x, _: activations.gelu(x),
    "gelu_approx": lambda x, _: activations.gelu_approx(x),
    "relu": lambda x, _: mx.maximum(x, 0),
    "relu2": lambda x, _: mx.square(mx.maximum(x, 0)),
    "capped_silu": lambda x, a: a.gate_cap * mx.tanh(x / a.gate_cap) * activations.sigmoid(x),
}


class Activation(NamedTuple):
    """`min(function(min(gate, gate_limit)), limit) * (clip(softcap(up), up_limit) + up_offset)`.

    If it is not gated, there is only the first factor. `"silu"` is `x * sigmoid(alpha * x)`, and
    `"capped_silu"` is `softcap(x, gate_cap) * sigmoid(x)`.
    """

    function: str
    gated: bool = True
    alpha: float = 1.0
    gate_limit: float = math.inf
    gate_cap: float = math.inf
    limit: float = math.inf
    up_cap: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0

    def definition(self, gate: mx.array, up: mx.array | None) -> mx.array:
        """The activation in plain MLX, not yet rounded."""
        y = FUNCTIONS[self.function](mx.minimum(widen(gate), self.gate_limit), self)
        if up is None:
            return mx.minimum(y, self.limit)
        up = widen(up)
        up = up if self.up_cap == math.inf else self.up_cap * mx.tanh(up / self.up_cap)
        return mx.minimum(y, self.limit) * (
            mx.clip(up, -self.up_limit, self.up_limit) + self.up_offset
        )

    @property
    def has_kinks(self) -> bool:
        """Whether the derivative jumps anywhere."""
        return self.function == "relu" or min(self.gate_limit, self.limit, self.up_limit) < math.inf

    @property
    def _settings(self) -> dict[str, float]:
        return {name: float(getattr(self, name)) for name in self._fields[2:]}

    def _constants(self, keeps: bool) -> tuple[tuple[str, int], ...]:
        """A setting at its default costs nothing."""
        defaults = self._field_defaults
        used = {name.upper(): value != defaults[name] for name, value in self._settings.items()}
        function = list(FUNCTIONS).index(self.function)
        return tuple((used | {"FUNCTION": function, "GATED": self.gated, "KEEPS": keeps}).items())

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("gate", "up") if self.gated else ("gate",)

    def apply(
        self, product: Product, name: str, tiling: Tiling, inputs: Named, keeps: bool
    ) -> Named:
        """`hidden`, and with `keeps` also `gate` and `up`, which are the product's two halves.

        `inputs` has any of `scores` with `slots`, and of each half's `_addend` and `_bias`.
        """
        halves = (half + what for half in ("gate", "up") for what in ("", "_addend", "_bias"))
        optional = ("scores", "slots", *halves)
        adds = "gate_addend" in inputs
        tiles = 1 + len(self.inputs) * (keeps or adds)
        epilogue = Epilogue("Activate", tiles, optional, self._constants(keeps), adds)
        outputs = dict.fromkeys(("hidden", *self.inputs * keeps), (product.size, product.dtype))
        return product.run(name, tiling, epilogue, inputs, outputs, self._settings)

    def gradients(
        self, product: Product, name: str, tiling: Tiling, inputs: Named, keeps: bool
    ) -> Named:
        """`dgate`, `dup` and `dscores`, and with `keeps` also `hidden`.

        The product is the gradient of `hidden`. `inputs` has `gate` and `up`, and any of `addend`
        and `scores` with `slots`.
        """
        optional = ("addend", "up", "scores", "slots", "hidden", "dup", "dscores")
        constants, tiles = self._constants(keeps), 1 + len(self.inputs)
        epilogue = Epilogue("ActivationGradient", tiles, optional, constants, "addend" in inputs)
        names = [f"d{half}" for half in self.inputs] + ["hidden"] * keeps
        outputs = dict.fromkeys(names, (inputs["gate"].shape, product.dtype))
        if "scores" in inputs:
            shares = ceil_div(product.size[1], product.width(tiling))
            outputs["dscores"] = (*inputs["scores"].shape, shares), mx.float32
        results = product.run(name, tiling, epilogue, inputs, outputs, self._settings)
        if "scores" in inputs:
            results["dscores"] = apply(lambda x: x.sum(-1), results["dscores"])
        return results
