"""The forward and the backward pass of a layer of experts.

Each row is one slot, and the rows of an expert lie together. A row's score multiplies its hidden
activation, so the result is a plain sum of rows, and a score's gradient needs no result of `down`.
Only `gate`, `up` and the adapters' narrow products are kept for the backward pass.

Where MLX makes the large products, they are the addends of the same kernels.
"""

from collections.abc import Collection, Sequence

import mlx.core as mx

from mlx_ops.ops.experts import launch_configs as configs
from mlx_ops.ops.experts.layer import Layer, gathered_product
from mlx_ops.ops.experts.routing import Routing, sum_slots
from mlx_ops.ops.grouped.product import Product, Tiling
from mlx_ops.ops.grouped.terms import Factor, Term
from mlx_ops.ops.grouped.weight import Weight
from mlx_ops.ops.lora.launch_configs import Kind
from mlx_ops.ops.lora.launch_configs import tiling_for as adapter_tiling
from mlx_ops.ops.lora.products import narrow_product
from mlx_ops.runtime.autodiff import pull_back
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.internals import LEAST_PACED_ELEMENTS, after_earlier_buffers
from mlx_ops.runtime.launch import Named, after


class Passes:
    """Runs on the named arrays of one call. Its stream must be the default one."""

    def __init__(self, context: Context, layer: Layer, a: Named, routing: Routing) -> None:
        self._context, self._layer, self._a, self._routing = context, layer, a, routing
        self._dtype, self._rows = a["x"].dtype, routing.slots.size
        self._hidden, self._width = layer.weight("gate", a).shape
        self._halves, self._ranks = layer.activation.inputs, layer.ranks(a)
        self._x = Factor(a["x"], indices=routing.tokens)
        self._scores = {"scores": a["scores"], "slots": routing.slots} if "scores" in a else {}
        quantized = any(layer.quantizations)
        self._multiplies = configs.multiplies(context, self._dtype, quantized)
        each = self._rows / len(a["gate_weight"])
        self._large_tiling = configs.tiling_for(context, self._dtype, quantized, each)

    def _tiling(self, kind: Kind) -> Tiling:
        """That of a product. Without its large term, it is bound by memory as an adapter's is."""
        if self._multiplies:
            return self._large_tiling
        return adapter_tiling(self._context, kind, 1, self._dtype)

    def _product(self, columns: int, terms: Sequence[Term]) -> Product:
        size = self._rows, columns
        return Product(self._context, self._dtype, size, terms, self._routing.offsets)

    def _weight(self, name: str, flipped: bool = False) -> Factor:
        return Factor(self._layer.weight(name, self._a), flipped, per_group=True)

    def _adapter(self, name: str, flipped: bool = False, shift: tuple[int, int] = (0, 0)) -> Factor:
        projection, _, part = name.partition("_")
        scale = self._layer.scale(projection) if part == "lora_b" else 1.0
        return Factor(self._a[name], flipped, per_group=True, scale=scale, shift=shift)

    def _by_mlx(self, rows: mx.array, weight: Weight, transpose: bool = True) -> mx.array:
        experts = self._routing.experts
        return gathered_product(rows[:, None], weight, experts, transpose, True).squeeze(1)

    def _low(self, terms: list[Term], rank: int) -> mx.array:
        return narrow_product(self._context, "project_down", terms, rank, self._routing.offsets)[0]

    def _sum_of(
        self, name: str, columns: int, large: Sequence[Term], small: Sequence[Term]
    ) -> mx.array:
        """A row for each slot. The left factors of the large terms have their rows in order."""
        inputs = {}
        if not self._multiplies:
            first, *rest = (self._by_mlx(_rows(x), w.weight, not w.flipped) for x, w in large)
            inputs["addend"], large = sum(rest, first), []
            if not small:
                return inputs["addend"]
        product = self._product(columns, [*small, *large])
        return product.plus(name, self._tiling("project_up"), inputs, (self._rows, columns))

    def forward(self, shape: tuple[int, ...], dtype: mx.Dtype, keeps: bool) -> Named:
        """`out`, of this shape and type. With `keeps`, also all that `backward` needs."""
        a, kept, inputs, terms = self._a, {}, dict(self._scores), []
        inputs |= {f"{n}_bias": a[f"{n}_bias"] for n in self._halves if f"{n}_bias" in a}
        if self._ranks:
            rank = a["first_lora_a"].shape[1]
            kept["first_low"] = self._low([(self._x, self._adapter("first_lora_a"))], rank)
            # A half without an adapter gets the other's, moved past the end of the sum.
            spare = self._adapter(f"{next(iter(self._ranks))}_lora_b", shift=(0, rank))
            halves = (
                self._adapter(f"{n}_lora_b", shift=(0, self._ranks[n].start))
                if n in self._ranks
                else spare
                for n in self._halves
            )
            terms.append((Factor(kept["first_low"], scale=1.0), *halves))
        if self._multiplies:
            terms.append((self._x, *map(self._weight, self._halves)))
        else:
            x = _rows(self._x)
            inputs |= {f"{n}_addend": self._by_mlx(x, self._weight(n).weight) for n in self._halves}
        product, tiling = self._product(self._hidden, terms), self._tiling("activation_gradient")
        kept |= self._layer.activation.apply(product, "experts_activate", tiling, inputs, keeps)

        hidden, small = Factor(kept.pop("hidden")), []
        if "down_lora_a" in a:
            rank = a["down_lora_a"].shape[1]
            kept["down_low"] = self._low([(hidden, self._adapter("down_lora_a"))], rank)
            small.append((Factor(kept["down_low"], scale=1.0), self._adapter("down_lora_b")))
        y = self._sum_of("experts_down", shape[-1], [(hidden, self._weight("down"))], small)
        out = sum_slots(self._context, y, self._routing, shape, dtype)
        return {"out": out} | (kept if keeps else {})

    def backward(self, cotangent: mx.array, kept: Named, trained: Collection[str]) -> Named:
        """The gradients of `x`, the scores, the adapters and the `trained` arrays."""
        a, routing, found = self._a, self._routing, {}
        rows = routing.tokens if self._scores else routing.slots
        dy = Factor(cotangent.astype(self._dtype), indices=rows)
        inputs, terms = self._scores | {name: kept[name] for name in self._halves}, []
        if "down_lora_a" in a:
            rank = a["down_lora_a"].shape[1]
            dlow = self._low([(dy, self._adapter("down_lora_b", flipped=True))], rank)
            terms.append((Factor(dlow, scale=1.0), self._adapter("down_lora_a", flipped=True)))
        if self._multiplies:
            terms.append((dy, self._weight("down", flipped=True)))
        else:
            inputs["addend"] = self._by_mlx(_rows(dy), self._weight("down").weight, False)
        d = self._layer.activation.gradients(
            self._product(self._hidden, terms),
            "experts_activation_gradient",
            self._tiling("activation_gradient"),
            inputs,
            keeps="down_lora_a" in a or "down_weight" in trained,
        )
        d["dgate"] = self._after_the_forward_pass(d["dgate"])
        if self._scores:
            found["scores"] = d["dscores"].astype(a["scores"].dtype)
        if "down_lora_a" in a:
            found["down_lora_a"] = self._summed(Factor(d["hidden"]), dlow, transpose=True)
            found["down_lora_b"] = self._summed(dy, kept["down_low"], self._layer.scale("down"))
        if "down_weight" in trained:
            found["down_weight"] = self._weight_gradient("down", dy, Factor(d["hidden"]))
        halves = {name: Factor(d[f"d{name}"]) for name in self._halves}
        return found | self._first_gradients(halves, kept, trained)

    def _after_the_forward_pass(self, array: mx.array) -> mx.array:
        """`array`. On CUDA, the forward pass's large arrays are freed before it is used.

        The host waits for that while the GPU makes `array`, so the GPU is not left idle.
        """
        if self._context.backend != "cuda" or self._rows * self._width < LEAST_PACED_ELEMENTS:
            return array
        return after_earlier_buffers(self._context, array, self._a["gate_weight"])

    def _first_gradients(
        self, halves: dict[str, Factor], kept: Named, trained: Collection[str]
    ) -> Named:
        """The gradients of `x` and of the projections that read it, from those of their results."""
        a, found, small = self._a, {}, []
        if self._ranks:
            terms: list[Term] = [
                (halves[name], self._adapter(f"{name}_lora_b", True, (rows.start, 0)))
                for name, rows in self._ranks.items()
            ]
            dlow = self._low(terms, a["first_lora_a"].shape[1])
            small.append((Factor(dlow, scale=1.0), self._adapter("first_lora_a", flipped=True)))
            found["first_lora_a"] = self._summed(self._x, dlow, transpose=True)
        for name, half in halves.items():
            if name in self._ranks:
                low, scale = kept["first_low"], self._layer.scale(name)
                found[f"{name}_lora_b"] = self._summed(half, low, scale, self._ranks[name])
            if f"{name}_weight" in trained:
                found[f"{name}_weight"] = self._weight_gradient(name, half, self._x)
            if f"{name}_bias" in trained:
                sums = self._summed(half, mx.ones((self._rows, 1)))
                found[f"{name}_bias"] = sums.squeeze(2).astype(a[f"{name}_bias"].dtype)
        large: list[Term] = [(half, self._weight(name, True)) for name, half in halves.items()]
        dx = self._sum_of("experts_input_gradient", self._width, large, small)
        found["x"] = sum_slots(self._context, dx, self._routing, a["x"].shape, self._dtype)
        return found

    def _summed(
        self,
        rows: Factor,
        low: mx.array,
        scale: float = 1.0,
        columns: range | None = None,
        transpose: bool = False,
    ) -> mx.array:
        """`scale * rows.T @ low[:, columns]`, over the rows of each expert."""
        columns = columns or range(low.shape[1])
        term = (
            rows._replace(flipped=True),
            Factor(low, True, scale=scale, shift=(-columns.start, 0)),
        )
        offsets = self._routing.offsets
        return narrow_product(
            self._context, "weight_gradient", [term], len(columns), offsets, transpose
        )

    def _weight_gradient(self, name: str, dy: Factor, x: Factor) -> mx.array:
        weight = self._a[f"{name}_weight"]
        if not self._multiplies:
            cotangent = _rows(dy)
            rows = _rows(x._replace(source=after(x.weight.arrays["weight"], [cotangent])))
            return pull_back(
                lambda w: [self._by_mlx(rows, Weight({"weight": w[0]}))], [weight], [cotangent], [0]
            )[0]
        term = dy._replace(flipped=True), x._replace(flipped=True)
        product = self._product(0, [term])._replace(size=(weight.shape[1], weight.shape[2]))
        return product.stored("experts_weight_gradient", self._large_tiling, weight.dtype)[:, 0]


def _rows(factor: Factor) -> mx.array:
    """The factor as an array, for MLX's products, which do not gather."""
    rows = factor.weight.arrays["weight"].reshape(factor.stored)
    return rows if factor.indices is None else rows[factor.indices]
