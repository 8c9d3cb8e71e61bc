"""What a layer of experts is made of, and its definition in plain MLX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import mlx.core as mx

from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.weight import WEIGHT_FIELDS, Quantization, Weight
from mlx_ops.runtime.launch import Named
from mlx_ops.runtime.verification.examples import Maker

_Times = Callable[[mx.array, Weight, mx.array], mx.array]  # as `gathered_product`
_ROUNDING = 2**-5  # the most that bfloat16 changes a sum of the example, whose terms are near 1


class Projection(NamedTuple):
    """One linear layer for each expert, as mlx-lm holds them.

    Attributes:
        arrays: The arrays of a `Weight` of shape `(experts, outputs, inputs)`, and any of `bias`
            `(experts, outputs)`, `lora_a` `(experts, rank, inputs)` and `lora_b`
            `(experts, outputs, rank)`. For dropout, `kept` is a bool for each slot and input.
        quantization: None for a weight of floats.
        scale: The adapter's scale.
        trained: Which of `weight` and `bias` are expected to need gradients. For the others, part
            of the backward pass would run twice.
    """

    arrays: Named
    quantization: Quantization | None = None
    scale: float = 1.0
    trained: frozenset[str] = frozenset()

    @classmethod
    def of(cls, layer: Any) -> "Projection":
        """A `SwitchLinear`, dense or quantized, or a LoRA layer around one. Dropout is left out."""
        if "linear" in layer:
            base, factors = cls.of(layer.linear), {"lora_a": layer.lora_a, "lora_b": layer.lora_b}
            return base._replace(arrays=base.arrays | factors, scale=layer.scale)
        arrays, quantization = Weight.of(layer)
        arrays |= {"bias": layer["bias"]} if "bias" in layer else {}
        trained = {"bias"} if quantization else {"weight", "bias"}
        return cls(arrays, quantization, trained=frozenset(trained - layer._no_grad))

    @property
    def weight(self) -> Weight:
        return Weight.among(self.arrays, self.quantization)

    def with_dropout(self, dropout: Any, indices: mx.array) -> "Projection":
        """The `nn.Dropout` draws the mask, so that gradient checkpointing can repeat it."""
        if not dropout.training or dropout._p_1 == 1:
            return self
        ones = mx.broadcast_to(mx.array(1, mx.bfloat16), (*indices.shape, self.weight.shape[1]))
        arrays = self.arrays | {"kept": dropout(ones) != 0}
        return self._replace(arrays=arrays, scale=self.scale / dropout._p_1)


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

    def _results(self, a: Named, x: mx.array, indices: mx.array, times: _Times) -> mx.array:
        """The result of each slot, where `x` has a row vector that broadcasts to each."""
        ranks = self.ranks(a)

        def project(name: str, x: mx.array) -> mx.array:
            y = times(x, self.weight(name, a), indices)
            if f"{name}_bias" in a:
                y = y + a[f"{name}_bias"][indices][..., None, :]
            if f"{name}_lora_b" not in a:
                return y
            if f"{name}_kept" in a:
                x = mx.where(mx.expand_dims(a[f"{name}_kept"], -2), x, 0)
            rows = ranks.get(name)
            first = a["first_lora_a"][:, rows.start : rows.stop] if rows else a["down_lora_a"]
            for factor in (first, a[f"{name}_lora_b"]):
                x = times(x, Weight({"weight": factor}), indices)
            return (y + self.scale(name) * x).astype(y.dtype)

        gate, *up = (
            _as_saved(project(name, x), a.get(f"{name}_saved")) for name in self.activation.inputs
        )
        hidden = self.activation.definition(gate, up[0] if up else None).astype(x.dtype)
        return project("down", hidden).squeeze(-2)

    def definition(self, a: Named) -> mx.array:
        """The layer's result, in a form that has every derivative."""
        # Under `vmap`, MLX can misplace the axes of an `expand_dims` that adds several.
        x = mx.unflatten(a["x"], -1, (1, 1, a["x"].shape[-1]))
        indices = mx.stop_gradient(a["indices"])
        return _weighted(a, self._results(a, x, indices, _product_with_copies))

    def by_mlx(self, a: Named) -> mx.array:
        """The result as mlx-lm makes it, by gathered products of the slots sorted by expert."""
        indices = mx.stop_gradient(a["indices"])
        order = mx.argsort(experts := indices.flatten())
        x = a["x"].reshape(-1, 1, a["x"].shape[-1])[order // indices.shape[-1]]
        by_slot = (name for name in a if name.endswith(("_kept", "_saved")))
        rows = {name: a[name].flatten(0, -2)[order] for name in by_slot}
        y = self._results(a | rows, x, experts[order], partial(gathered_product, in_order=True))
        return _weighted(a, mx.unflatten(y[mx.argsort(order)], 0, indices.shape))

    def oracle(self, a: Named) -> mx.array:
        """`by_mlx` without MLX's quantized product, which on CUDA can be wrong.

        `a` may also have `gate_saved` and `up_saved`: what the kernels found for each slot.
        """
        weights = {
            f"{p}_weight": self.weight(p, a).dequantized(mx.float32) for p in self.projections
        }
        others = {name: x for name, x in a.items() if name.partition("_")[2] not in WEIGHT_FIELDS}
        return self._replace(quantizations=(None,) * len(weights)).by_mlx(others | weights)

    def example(self, a: Named, make: Maker) -> Named:
        """Random arrays with as many experts, of which some get many tokens and some none."""
        (*rows, choices), experts = a["indices"].shape, len(a["down_weight"])
        hidden, width = map(make.width, self.weight("gate", a).shape)
        slots = *make.rows(rows), choices
        found = {
            "indices": (experts * make.uniform(slots, 0, 0.99) ** 3).astype(a["indices"].dtype)
        }
        floats = {"x": ((*slots[:-1], width), 1.0), "scores": (slots, 1.0)}
        sizes = dict.fromkeys(self.activation.inputs, (hidden, width))
        sizes["down"] = make.width(self.weight("down", a).shape[0]), hidden
        for name, (outputs, inputs) in sizes.items():
            own = self.weight(name, a).example(make, experts, outputs, inputs)
            found |= {f"{name}_{field}": array for field, array in own.items()}
            found[f"{name}_kept"] = make.uniform((*slots, inputs)) < 0.8
            floats[f"{name}_bias"] = (experts, outputs), 1.0
            if (b := a.get(f"{name}_lora_b")) is not None:
                side, rank = "down" if name == "down" else "first", b.shape[2]
                ranks, std = a[f"{side}_lora_a"].shape[1], rank**-0.5 / (self.scale(name) or 1)
                floats[f"{name}_lora_b"] = (experts, outputs, rank), std
                floats[f"{side}_lora_a"] = (experts, ranks, inputs), inputs**-0.5
        found |= {
            n: make.normal(shape, a[n].dtype, std) for n, (shape, std) in floats.items() if n in a
        }
        return {name: found[name] for name in a}


def _as_saved(exact: mx.array, saved: mx.array | None) -> mx.array:
    """`exact`, but with the saved value wherever the two differ only by rounding.

    Rounding can carry a value past a kink of the activation, and so change its whole derivative.
    """
    if saved is None:
        return exact
    value, saved = mx.stop_gradient(exact), mx.expand_dims(saved, -2)
    is_close = mx.abs(saved - value) <= _ROUNDING * (1 + mx.abs(value))
    return mx.where(is_close, saved, value) + (exact - value)


def _weighted(a: Named, results: mx.array) -> mx.array:
    return (results * a["scores"][..., None]).sum(-2) if "scores" in a else results


def _product_with_copies(x: mx.array, weight: Weight, indices: mx.array) -> mx.array:
    """`gathered_product`, in which each slot gets a copy of its weight of floats.

    That takes much memory, but MLX's gathered products have no JVP, `vmap` or second derivative.
    """
    if weight.quantization is not None:
        return gathered_product(x, weight, indices)
    w = weight.arrays["weight"]
    chosen = (indices[..., None] == mx.arange(len(w))) @ w.flatten(1)
    return mx.expand_dims(mx.sum(x * mx.unflatten(chosen, -1, weight.shape), -1), -2)


def gathered_product(
    x: mx.array, weight: Weight, indices: mx.array, transpose: bool = True, in_order: bool = False
) -> mx.array:
    """MLX's product of each matrix in `x` with the weight of its expert."""
    w, options = weight.arrays["weight"], {"rhs_indices": indices, "sorted_indices": in_order}
    if weight.quantization is None:
        if in_order and mx.cuda.is_available():
            # There the sorted product assumes that the experts' matrices adjoin, which those of a
            # slice do not. This copies only such a weight.
            w = w.flatten().reshape(w.shape)
        product = cast(Any, mx.gather_mm)(x, w.swapaxes(1, 2) if transpose else w, **options)
    else:
        options |= {"transpose": transpose, **weight.arguments()}
        product = cast(Any, mx.gather_qmm)(x, w, **options)
    return cast(mx.array, product)
