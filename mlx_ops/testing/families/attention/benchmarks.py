"""The benchmark cases of attention. Stock is MLX called as mlx-lm calls it."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

import mlx_ops
from mlx_ops.testing import stock
from mlx_ops.testing.families.benchmark import Case, Function, length_cut, normals
from mlx_ops.testing.stock import with_backward


class Shape(NamedTuple):
    """One causal sequence."""

    heads: int
    kv_heads: int
    size: int
    length: int = 8192
    window: int | None = None
    documents: int = 1
    softcap: float | None = None

    def fitted(self) -> "Shape":
        """The same, cut to what this device has room for. A CPU also takes fewer heads."""
        cut = length_cut()
        fewer = min(max(cut // 8, 1), self.kv_heads)
        return self._replace(
            heads=self.heads // fewer, kv_heads=self.kv_heads // fewer, length=self.length // cut
        )

    @property
    def flops(self) -> float:
        """Those of the two products of a forward pass, over the visible scores alone."""
        document = self.length // self.documents
        seen = sum(min(i + 1, self.window or document) for i in range(document))
        return 4.0 * self.heads * self.size * seen * self.documents


SHAPES = {
    "Causal": Shape(32, 8, 128),
    "Ragged": Shape(32, 8, 128, length=8160),
    "16 packed documents": Shape(32, 8, 128, documents=16),
    "Window of 128": Shape(64, 8, 64, window=128),
    "Wide heads": Shape(8, 4, 256),
    "Softcap 50": Shape(8, 4, 256, softcap=50.0),
    "Window of 1,024": Shape(8, 4, 256, window=1024),
}


def _inputs(shape: Shape, queries: int, backward: bool) -> list[Any]:
    """Any cotangent, then q, k, v, the segments and stock's mask."""
    sizes = [(shape.heads, queries)] * (1 + backward) + [(shape.kv_heads, shape.length)] * 2
    arrays = normals(mx.bfloat16, *[(1, *size, shape.size) for size in sizes], std=1.0)
    positions = mx.arange(shape.length)
    segments, behind = positions * shape.documents // shape.length, positions[:, None] - positions
    if shape.documents > 1:
        return [*arrays, segments, (behind >= 0) & (segments[:, None] == segments)]
    if shape.window:
        return [*arrays, None, (behind >= 0) & (behind < shape.window)]
    return [*arrays, None, "causal" if queries > 1 else None]


def _case(group: str, name: str, shape: Shape, backward: bool, queries: int = 0) -> Case:
    scale, queries = shape.size**-0.5, queries or shape.length
    options: Any = {"mask": "causal", "window_size": shape.window or -1, "softcap": shape.softcap}

    def ours(q: mx.array, k: mx.array, v: mx.array, segments: Any, _: Any, **more: Any) -> Any:
        return mlx_ops.attention(q, k, v, scale=scale, segments=segments, **options, **more)

    def kernel(*inputs: Any) -> Any:
        """MLX has no logsumexp to give, so asking for it keeps the call on our kernels."""
        return ours(*inputs, return_logsumexp=True)[0]

    def builtin(q: mx.array, k: mx.array, v: mx.array, _: Any, mask: Any) -> mx.array:
        if shape.softcap:
            return stock.attention(q, k, v, scale, shape.softcap, mask)
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)

    def prepared(function: Function) -> Function:
        return mx.compile(with_backward(function, 3) if backward else function)

    case = Case(
        group,
        name,
        (queries, shape.length),
        mx.bfloat16,
        partial(_inputs, shape, queries, backward),
        prepared(ours),
        prepared(builtin),
        batch=100 if queries == 1 else 4,
        memory=True,
        exclusive=group == "large",
    )
    if not group.startswith("attention"):
        return case
    return case._replace(kernel=prepared(kernel), flops=shape.flops * (3.5 if backward else 1))


def cases() -> Iterator[Case]:
    for group, backward in (("attention", False), ("attention + backward", True)):
        for name, shape in SHAPES.items():
            yield _case(group, name, shape.fitted(), backward)

    for name in ("Softcap 50", "Wide heads"):
        yield _case("decode", name, SHAPES[name].fitted(), False, queries=1)
    for name, backward in (("attention", False), ("attention + backward", True)):
        short, long = (SHAPES["Softcap 50"]._replace(length=n).fitted() for n in (3200, 32000))
        yield _case("large", name, short, backward)
        yield _case("large", name, long, backward)._replace(stock=None, batch=1)
