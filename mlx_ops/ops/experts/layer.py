"""What a layer of experts is made of, and its definition in plain MLX."""

from typing import Any, NamedTuple, cast

import mlx.core as mx

from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.weight import WEIGHT_FIELDS, Quantization, Weight
from mlx_ops.runtime.launch import Named


class Projection(NamedTuple):
    """One linear layer for each expert, as mlx-lm holds them.

    Attributes:
        arrays: The arrays of a `Weight` of shape `(experts, outputs, inputs)`, and any of `bias`
            `(experts, outputs)`, `lora_a` `(experts, rank, inputs)` and `lora_b`
            `(experts, outputs, rank)`. For dropout, `kept` is a bool for each slot and input.
        quantization: None for a weight of floats.
        scale: The adapter's scale.
        trained: Which of `weight` and `bias` are expected to need gradients. For the others, field
            of the backward pass would run twice.
    """

    arrays: Named
    quantization: Quantization | None = None
    scale: float = 1.0
    trained: frozenset[str] = frozenset()

    @property
    def weight(self) -> Weight:
        return Weight.among(self.arrays, self.quantization)


class Layer(NamedTuple):
    """All of a layer but its arrays, which are named `PROJECTION_FIELD`.

    The projections are `gate`, `up` if the activation is gated, and `down`. Those that read `x`
    have their `lora_a` in one array, `first_lora_a`. The bias of `down` is added outside.
    """

    activation: Activation
    quantizations: tuple[Quantization | None, ...]
    scales: tuple[float, ...]

    @property
    def projections(self) -> tuple[str, ...]:
        return (*self.activation.inputs, "down")

    def weight(self, name: str, a: Named) -> Weight:
        arrays = {field: a[f"{name}_{field}"] for field in WEIGHT_FIELDS if f"{name}_{field}" in a}
        return Weight(arrays, self.quantizations[self.projections.index(name)])

    def scale(self, name: str) -> float:
        return self.scales[self.projections.index(name)]

    def ranks(self, a: Named) -> dict[str, range]:
        """The rows of `first_lora_a` that belong to each projection which has any."""
        found, start = {}, 0
        for name in self.activation.inputs:
            if f"{name}_lora_b" in a:
                found[name] = range(start, start := start + a[f"{name}_lora_b"].shape[2])
        return found

    def definition(self, a: Named) -> mx.array:
        """The layer's result.

        Each slot gets a copy of its weights of floats. That takes much memory, but MLX's gathered
        products have no JVP, `vmap` or second derivative.
        """
        indices, ranks = mx.stop_gradient(a["indices"]), self.ranks(a)

        def times(x: mx.array, weight: Weight) -> mx.array:
            if weight.quantization is None:
                w = weight.arrays["weight"]
                chosen = (indices[..., None] == mx.arange(len(w))) @ w.flatten(1)
                return mx.expand_dims(mx.sum(x * mx.unflatten(chosen, -1, weight.shape), -1), -2)
            return gathered_product(x, weight, indices)

        def project(name: str, x: mx.array) -> mx.array:
            y = times(x, self.weight(name, a))
            if f"{name}_bias" in a:
                y = y + a[f"{name}_bias"][indices][..., None, :]
            if f"{name}_lora_b" not in a:
                return y
            if f"{name}_kept" in a:
                x = mx.where(mx.expand_dims(a[f"{name}_kept"], -2), x, 0)
            rows = ranks.get(name)
            first = a["first_lora_a"][:, rows.start : rows.stop] if rows else a["down_lora_a"]
            for factor in (first, a[f"{name}_lora_b"]):
                x = times(x, Weight({"weight": factor}))
            return (y + self.scale(name) * x).astype(y.dtype)

        x = a["x"].reshape(*indices.shape[:-1], 1, 1, -1)
        gate, *up = (project(name, x) for name in self.activation.inputs)
        hidden = self.activation.definition(gate, up[0] if up else None).astype(x.dtype)
        y = project("down", hidden).squeeze(-2)
        return (y * a["scores"][..., None]).sum(-2) if "scores" in a else y


def gathered_product(
    x: mx.array, weight: Weight, indices: mx.array, transpose: bool = True, in_order: bool = False
) -> mx.array:
    """MLX's product of each matrix in `x` with the weight of its expert."""
    w, options = weight.arrays["weight"], {"rhs_indices": indices, "sorted_indices": in_order}
    if weight.quantization is None:
        product = cast(Any, mx.gather_mm)(x, w.swapaxes(1, 2) if transpose else w, **options)
    else:
        options |= {"transpose": transpose, **weight.arguments()}
        product = cast(Any, mx.gather_qmm)(x, w, **options)
    return cast(mx.array, product)
