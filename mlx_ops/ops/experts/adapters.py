"""The narrow products of the experts' adapters, with dropout."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.experts.layer import Layer
from mlx_ops.ops.experts.routing import Routing
from mlx_ops.ops.lora.launch_configs import tiling_for
from mlx_ops.ops.lora.products import narrow_product
from mlx_ops.ops.matmul.factors import Factor, Term
from mlx_ops.ops.matmul.product import Product
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import Arrays, Named
from mlx_ops.runtime.passes import apply, concatenated


class _Ranks(NamedTuple):
    """Some `ranks` of a `lora_a`. Under dropout, their input counts only where it is `kept`."""

    a: mx.array
    ranks: range
    kept: mx.array | None = None

    def dropped(self, x: mx.array) -> mx.array:
        assert self.kept is not None
        return apply(lambda x, kept: mx.where(kept, x, 0), x, self.kept)

    def input(self, x: Factor) -> Factor:
        return x if self.kept is None else Factor(self.dropped(x.as_array()))


class Adapters(NamedTuple):
    """The adapters of one call. `side` is `"first"` or `"down"`, as in `first_lora_a`."""

    context: Context
    layer: Layer
    a: Named
    routing: Routing

    def b(self, name: str, transposed: bool = False, shift: tuple[int, int] = (0, 0)) -> Factor:
        """A projection's `lora_b`, times its scale."""
        b, scale = self.a[f"{name}_lora_b"], self.layer.scale(name)
        return Factor(b, transposed, per_group=True, scale=scale, shift=shift)

    def low(self, side: str, terms: Sequence[Term]) -> mx.array:
        """A row for each slot, as wide as the side's rank."""
        shape = self.routing.slots.size, self.a[f"{side}_lora_a"].shape[1]
        offsets = self.routing.offsets
        return narrow_product(self.context, "project_down", terms, shape[1], shape, offsets).array

    def summed(
        self,
        rows: Factor,
        low: mx.array,
        scale: float = 1.0,
        columns: range | None = None,
        transpose: bool = False,
    ) -> mx.array:
        """`scale * rows.T @ low[:, columns]`, over the rows of each expert."""
        columns, offsets = columns or range(low.shape[1]), self.routing.offsets
        left, rank = rows._replace(transposed=True), len(columns)
        terms = [(left, Factor(low, True, scale=scale, shift=(-columns.start, 0)))]
        shape = len(offsets) - 1, *(left.shape[0], rank)[:: -1 if transpose else 1]
        context = self.context
        return narrow_product(
            context, "weight_gradient", terms, rank, shape, offsets, transpose
        ).array

    def _rank_groups(self, side: str) -> list[_Ranks]:
        """Without dropout, all ranks read the same input, and so are taken together."""
        a, slots = self.a[f"{side}_lora_a"], self.routing.slots
        ranks = self.layer.ranks(self.a) if side == "first" else {side: range(a.shape[1])}
        masks = {name: self.a.get(f"{name}_kept") for name in ranks}
        if all(mask is None for mask in masks.values()):
            return [_Ranks(a, range(a.shape[1]))]
        return [
            _Ranks(
                a[:, ranks[name].start : ranks[name].stop],
                ranks[name],
                None if mask is None else Factor(mask, indices=slots).as_array(),
            )
            for name, mask in masks.items()
        ]

    def project_down(self, side: str, x: Factor) -> mx.array:
        terms = [
            (
                group.input(x),
                Factor(group.a, per_group=True, scale=1.0, shift=(group.ranks.start, 0)),
            )
            for group in self._rank_groups(side)
        ]
        return self.low(side, terms)

    def a_gradient(self, side: str, x: Factor, dlow: mx.array) -> mx.array:
        x, groups = x.after(dlow), self._rank_groups(side)
        return concatenated([self.summed(p.input(x), dlow, 1.0, p.ranks, True) for p in groups], 1)

    def input_gradient(self, side: str, dlow: mx.array) -> tuple[list[Term], Arrays]:
        """The adapters' share of their input's gradient: as terms, and under dropout as arrays."""
        terms: list[Term] = []
        addends, dtype = [], self.a["x"].dtype
        for group in self._rank_groups(side):
            a = Factor(group.a, True, per_group=True, scale=1.0, shift=(0, group.ranks.start))
            term = Factor(dlow, scale=1.0), a
            if group.kept is None:
                terms.append(term)
                continue
            size = len(dlow), a.shape[0]
            product = Product(self.context, dtype, size, [term], self.routing.offsets)
            tiling = tiling_for(self.context, "project_up", len(group.ranks), dtype)
            addends.append(group.dropped(product.plus("experts_dropped", tiling, {}, size)["out"]))
        return terms, addends
