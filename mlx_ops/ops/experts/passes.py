"""The forward and the backward pass of a layer of experts.

Each row is one slot, and the rows of an expert lie together. A row's score multiplies its hidden
activation, so the result is a plain sum of rows, and a score's gradient needs no result of `down`.
Only `gate`, `up` and the adapters' narrow products are kept for the backward pass.

    Pass      Product                             Epilogue
    Forward   The gathered tokens by gate and up  The activation, times the slot's score
              That by down                        Rounding. A last kernel sums each token's rows.
    Backward  The gathered cotangent by down      The gradients of gate, up and the scores
              Those by gate and up                Rounding, and the same sum

An adapter is one more term of each product. Where MLX makes the large products, they are the
addends of the same kernels.
"""

from collections.abc import Collection, Sequence
from functools import partial

import mlx.core as mx

from mlx_ops.ops.experts import launch_configs as configs
from mlx_ops.ops.experts.adapters import Adapters
from mlx_ops.ops.experts.layer import Layer, gathered_product
from mlx_ops.ops.experts.routing import Routing, sum_slots
from mlx_ops.ops.lora.launch_configs import Kind
from mlx_ops.ops.lora.launch_configs import tiling_for as adapter_tiling
from mlx_ops.ops.matmul.factors import Factor, Term
from mlx_ops.ops.matmul.product import Product, Tiling
from mlx_ops.ops.matmul.weight import Quantization, Weight
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import Arrays, Named
from mlx_ops.runtime.pacing import flushed, is_paced
from mlx_ops.runtime.passes import after, apply


class Passes:
    """Runs on the named arrays of one call. They may be placeholders."""

    def __init__(self, context: Context, layer: Layer, a: Named, routing: Routing) -> None:
        self._context, self._layer, self._a, self._routing = context, layer, a, routing
        self._dtype, self._rows = a["x"].dtype, routing.slots.size
        self._hidden, self._width = layer.weight("gate", a).shape
        self._halves, self._ranks = layer.activation.inputs, layer.ranks(a)
        self._adapters = Adapters(context, layer, a, routing)
        self._x = Factor(a["x"], indices=routing.tokens)
        self._scores = {"scores": a["scores"], "slots": routing.slots} if "scores" in a else {}
        self._quantized = any(layer.quantizations)
        self._multiplies = configs.multiplies(context, self._dtype, self._quantized)

    def _large_tiling(self, first: bool = False) -> Tiling:
        each = self._rows / len(self._a["gate_weight"])
        return configs.tiling_for(self._context, self._dtype, self._quantized, each, first)

    def _tiling(self, kind: Kind, first: bool = False) -> Tiling:
        """The tiling of a product. Without its large term, it takes an adapter's."""
        if self._multiplies:
            return self._large_tiling(first)
        return adapter_tiling(self._context, kind, 1, self._dtype)

    def _product(self, columns: int, terms: Sequence[Term]) -> Product:
        size = self._rows, columns
        return Product(self._context, self._dtype, size, terms, self._routing.offsets)

    def _weight(self, name: str, transposed: bool = False) -> Factor:
        return Factor(self._layer.weight(name, self._a), transposed, per_group=True)

    def _by_mlx(self, rows: mx.array, weight: Weight, transpose: bool = True) -> mx.array:
        product = partial(_sorted_product, tuple(weight.arrays), weight.quantization, transpose)
        return apply(product, rows, self._routing.experts, *weight.arrays.values())

    def _sum_of(
        self, name: str, large: Sequence[Term], small: Sequence[Term], addends: Arrays
    ) -> mx.array:
        """A row for each slot. The left factors of the large terms have their rows in order."""
        columns = large[0][1].shape[0]
        if not self._multiplies:
            by_mlx = [self._by_mlx(x.as_array(), w.weight, not w.transposed) for x, w in large]
            addends, large = addends + by_mlx, []
        inputs = _total(addends)
        if not small and not large:
            return inputs["addend"]
        product = self._product(columns, [*small, *large])
        return product.plus(name, self._tiling("project_up"), inputs, product.size)["out"]

    def forward(self, shape: tuple[int, ...], dtype: mx.Dtype, keeps: bool) -> Named:
        """`out`, of this shape and type. With `keeps`, also all that `backward` needs."""
        a, adapters, kept, inputs, terms = self._a, self._adapters, {}, dict(self._scores), []
        inputs |= {f"{n}_bias": a[f"{n}_bias"] for n in self._halves if f"{n}_bias" in a}
        if self._ranks:
            low = kept["first_low"] = adapters.project_down("first", self._x)
            # If only one of gate and up has LoRA, offset the other's B so that it reads zeros.
            spare = adapters.b(next(iter(self._ranks)), shift=(0, low.shape[1]))
            halves = (
                adapters.b(n, shift=(0, self._ranks[n].start)) if n in self._ranks else spare
                for n in self._halves
            )
            terms.append((Factor(low, scale=1.0), *halves))
        if self._multiplies:
            terms.append((self._x, *map(self._weight, self._halves)))
        else:
            x = self._x.as_array()
            inputs |= {f"{n}_addend": self._by_mlx(x, self._weight(n).weight) for n in self._halves}
        product = self._product(self._hidden, terms)
        tiling = self._tiling("activation_gradient", first=True)
        kept |= self._layer.activation.apply(product, "experts_activate", tiling, inputs, keeps)

        hidden, small = Factor(kept.pop("hidden")), []
        if "down_lora_a" in a:
            kept["down_low"] = adapters.project_down("down", hidden)
            small.append((Factor(kept["down_low"], scale=1.0), adapters.b("down")))
        y = self._sum_of("experts_down", [(hidden, self._weight("down"))], small, [])
        out = self._paced(sum_slots(self._context, y, self._routing, shape, dtype))
        return {"out": out} | (kept if keeps else {})

    def backward(self, cotangent: mx.array, kept: Named, trained: Collection[str]) -> Named:
        """The gradients of `x`, the scores, the adapters and the `trained` arrays."""
        a, adapters, routing, found = self._a, self._adapters, self._routing, {}
        rows = routing.tokens if self._scores else routing.slots
        dy = Factor(cotangent.astype(self._dtype), indices=rows)
        terms: list[Term] = []
        addends: Arrays = []
        if "down_lora_a" in a:
            dlow = adapters.low("down", [(dy, adapters.b("down", transposed=True))])
            terms, addends = adapters.input_gradient("down", dlow)
        if self._multiplies:
            terms.append((dy, self._weight("down", transposed=True)))
        else:
            addends.append(self._by_mlx(dy.as_array(), self._weight("down").weight, False))
        d = self._layer.activation.gradients(
            self._product(self._hidden, terms),
            "experts_activation_gradient",
            self._tiling("activation_gradient"),
            self._scores | {name: kept[name] for name in self._halves} | _total(addends),
            keeps="down_lora_a" in a or "down_weight" in trained,
        )
        if self._scores:
            found["scores"] = d["dscores"].astype(a["scores"].dtype)
        if "down_lora_a" in a:
            found["down_lora_a"] = adapters.a_gradient("down", Factor(d["hidden"]), dlow)
            found["down_lora_b"] = adapters.summed(dy, kept["down_low"], self._layer.scale("down"))
        if "down_weight" in trained:
            found["down_weight"] = self._weight_gradient("down", dy, Factor(d["hidden"]))
        halves = {name: Factor(d[f"d{name}"]) for name in self._halves}
        return self._with_first_gradients(found, halves, kept, trained)

    def _with_first_gradients(
        self, found: Named, halves: dict[str, Factor], kept: Named, trained: Collection[str]
    ) -> Named:
        """Adds the gradients of `x` and of the projections that read it."""
        a, adapters = self._a, self._adapters
        small: list[Term] = []
        addends: Arrays = []
        if self._ranks:
            terms = [(halves[n], adapters.b(n, True, (r.start, 0))) for n, r in self._ranks.items()]
            dlow = adapters.low("first", terms)
            small, addends = adapters.input_gradient("first", dlow)
            found["first_lora_a"] = adapters.a_gradient("first", self._x, dlow)
        for name, half in halves.items():
            if name in self._ranks:
                low, scale = kept["first_low"], self._layer.scale(name)
                found[f"{name}_lora_b"] = adapters.summed(half, low, scale, self._ranks[name])
            if f"{name}_weight" in trained:
                found[f"{name}_weight"] = self._weight_gradient(name, half, self._x)
            if f"{name}_bias" in trained:
                sums = adapters.summed(
                    half, apply(lambda slots: mx.ones((len(slots), 1)), self._routing.slots)
                )
                found[f"{name}_bias"] = sums[..., 0].astype(a[f"{name}_bias"].dtype)

        # The rows of the last product can take the memory of the forward pass's, once that is over.
        dgate = after(halves["gate"].as_array(), list(found.values()))
        halves["gate"] = Factor(self._paced(dgate, wait=True))
        large = [(half, self._weight(name, True)) for name, half in halves.items()]
        dx = self._sum_of("experts_input_gradient", large, small, addends)
        dx = sum_slots(self._context, dx, self._routing, a["x"].shape, self._dtype)
        return found | {"x": self._paced(dx)}

    def _paced(self, array: mx.array, wait: bool = False) -> mx.array:
        """`array`. In a large layer on CUDA, a command buffer ends after it."""
        if not is_paced(self._context, self._rows * self._width):
            return array
        return flushed(self._context, array, self._a["gate_weight"], wait)

    def _weight_gradient(self, name: str, dy: Factor, x: Factor) -> mx.array:
        weight = self._a[f"{name}_weight"]
        if not self._multiplies:
            rows = x.after(cotangent := dy.as_array()).as_array()
            return apply(_sorted_weight_gradient, rows, self._routing.experts, weight, cotangent)
        term = dy._replace(transposed=True), x._replace(transposed=True)
        product = self._product(0, [term])._replace(size=(weight.shape[1], weight.shape[2]))
        out = weight.shape, weight.dtype
        return product.stored("experts_weight_gradient", self._large_tiling(), out)


def _sorted_product(
    names: tuple[str, ...],
    quantization: Quantization | None,
    transpose: bool,
    rows: mx.array,
    experts: mx.array,
    *arrays: mx.array,
) -> mx.array:
    """MLX's product of each row with its expert's weight, for rows sorted by expert."""
    weight = Weight(dict(zip(names, arrays, strict=True)), quantization)
    return gathered_product(rows[:, None], weight, experts, transpose, True).squeeze(1)


def _sorted_weight_gradient(
    rows: mx.array, experts: mx.array, weight: mx.array, cotangent: mx.array
) -> mx.array:
    product = partial(_sorted_product, ("weight",), None, True, rows, experts)
    return mx.vjp(product, [weight], [cotangent])[1][0]


def _total(addends: Arrays) -> Named:
    return {"addend": apply(lambda *each: sum(each[1:], each[0]), *addends)} if addends else {}
