"""What the ways of computing attention are given."""

from typing import NamedTuple

import mlx.core as mx

from mlx_ops.runtime.launch import Arrays

UNLIMITED = 1 << 30  # more keys than any call has

Named = dict[str, mx.array]


class Options(NamedTuple):
    """The checked arguments of a call, but for its arrays.

    Attributes:
        scale: Multiplies the products of queries and keys.
        cap: The softcap, if any.
        before: How many keys before its own position a query sees.
        after: How many after it: 0 under a causal mask.
        logsumexp: Whether that is a second result.
        names: Those of the arrays: q, k and v, then any of sinks, segments and mask. Segments are
            `(B, S)`, and a mask has four axes.
    """

    scale: float
    cap: float | None
    before: int
    after: int
    logsumexp: bool
    names: tuple[str, ...]

    def named(self, arrays: Arrays) -> Named:
        return dict(zip(self.names, arrays, strict=True))

    def gradient_groups(self, dtypes: tuple[mx.Dtype, ...]) -> list[tuple[int, ...]]:
        """The inputs whose gradients are made together. A mask's is seldom wanted."""
        usual = tuple(i for i, name in enumerate(self.names) if name not in ("segments", "mask"))
        additive = "mask" in self.names and dtypes[-1] != mx.bool_
        return [usual, (len(dtypes) - 1,)] if additive else [usual]
