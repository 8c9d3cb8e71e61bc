"""The benchmark cases of attention. Stock is MLX called as mlx-lm calls it."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.families import stock
from mlx_ops.families.attention import variant_benchmarks
from mlx_ops.families.benchmark import Case, Function, length_cut, normals
from mlx_ops.families.stock import with_backward


class Shape(NamedTuple):
    """A batch of causal sequences."""

    heads: int
    kv_heads: int
    size: int
    length: int = 8192
    window: int | None = None
    documents: int = 1
    softcap: float | None = None
    rows: int = 1
    value_size: int | None = None

    def fitted(self) -> "Shape":
        """The same, cut to what this device has room for. A CPU also takes fewer heads."""
        cut = length_cut()
        fewer = min(max(cut // 8, 1), self.kv_heads)
        return self._replace(
            heads=self.heads // fewer,
            kv_heads=self.kv_heads // fewer,
            length=self.length // cut,
            rows=min(self.rows, max(16 // cut, 2)),
        )

    def segments(self) -> np.ndarray:
        """The id of each position's document. Their lengths are uneven if there are many rows."""
        positions = np.arange(self.length)
        if self.rows == 1:
            return positions[None] * self.documents // self.length
        starts = np.random.default_rng(0).random((self.rows, self.documents - 1, 1)) * self.length
        return np.asarray((positions >= starts).sum(1))

    @property
    def flops(self) -> float:
        """The operations in the two products of a forward pass, over the visible scores alone."""
        lengths = np.concatenate([np.bincount(row) for row in self.segments()])
        seen = sum(np.minimum(np.arange(1, n + 1), self.window or n).sum() for n in lengths)
        return 2.0 * self.heads * (self.size + (self.value_size or self.size)) * int(seen)


SHAPES = {
    "Causal": Shape(32, 8, 128),
    "Ragged": Shape(32, 8, 128, length=8160),
    "16 packed documents": Shape(32, 8, 128, documents=16),
    "Window of 128": Shape(64, 8, 64, window=128),
    "Wide heads": Shape(8, 4, 256),
    "Softcap 50": Shape(8, 4, 256, softcap=50.0),
    "Window of 1,024": Shape(8, 4, 256, window=1024),
    "16 rows of 736": Shape(32, 8, 128, length=736, rows=16),
}

_HEADS = {**dict.fromkeys((32, 64, 96, 128), (32, 8)), 256: (8, 4)}
WIDTHS = {
    **{f"{n}, documents": Shape(*h, n, 4096, documents=4, rows=4) for n, h in _HEADS.items()},
    **{f"{n}, window": Shape(*h, n, window=512) for n, h in _HEADS.items()},
    "320": Shape(8, 2, 320),
    "512": Shape(8, 2, 512),
    "512, documents": Shape(8, 2, 512, documents=16),
    "576 and 512": Shape(8, 1, 576, value_size=512),
}


def _inputs(shape: Shape, queries: int, backward: bool) -> list[Any]:
    """Any cotangent, then q, k, v, the segments and stock's mask."""
    q, k = (shape.rows, shape.heads, queries), (shape.rows, shape.kv_heads, shape.length)
    key, value = shape.size, shape.value_size or shape.size
    sizes = [(*q, value)] * backward + [(*q, key), (*k, key), (*k, value)]
    arrays, positions = normals(mx.bfloat16, *sizes, std=1.0), mx.arange(shape.length)
    ids, behind = mx.array(shape.segments(), mx.int32), positions[:, None] - positions
    if shape.documents > 1:
        return [*arrays, ids, (behind >= 0) & (ids[:, None, :, None] == ids[:, None, None])]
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
    if group.startswith(("attention", "widths")):
        case = case._replace(flops=shape.flops * (3.5 if backward else 1))
    return case._replace(kernel=prepared(kernel)) if group.startswith("attention") else case


def cases() -> Iterator[Case]:
    for group, backward in (("attention", False), ("attention + backward", True)):
        for name, shape in SHAPES.items():
            yield _case(group, name, shape.fitted(), backward)
    for group, backward in (("widths", False), ("widths + backward", True)):
        for name, shape in WIDTHS.items():
            # The GPU waits while MLX encodes its first kernels, so short calls need long rounds.
            batch = 32 if shape.window else 16 >> backward
            yield _case(group, name, shape.fitted(), backward)._replace(batch=batch)

    for name in ("Softcap 50", "Wide heads"):
        yield _case("decode", name, SHAPES[name].fitted(), False, queries=1)
    for name, backward in (("attention", False), ("attention + backward", True)):
        short, long = (SHAPES["Softcap 50"]._replace(length=n).fitted() for n in (3200, 32000))
        yield _case("large", name, short, backward)
        yield _case("large", name, long, backward)._replace(stock=None, batch=1)
    yield from variant_benchmarks.cases()
