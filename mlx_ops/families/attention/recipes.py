"""The variants of docs/attention-variants.md, at any length, for the benchmarks.

Their functions use only Python's operators, so they run in MLX, NumPy and PyTorch alike.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import mlx_ops

_WIDTH, _BLOCK, _DRAFTED = 64, 128, 64  # of an image, of a chosen block, and of a tree


class Recipe(NamedTuple):
    """A `score_mod` or a `mask_mod`.

    Attributes:
        operands: Makes them in NumPy, from the heads and the length.
        learned: How many of the first operands get a gradient.
        by_head: Whether a mask differs between heads.
        as_segments: Whether `attention` takes its one operand as `segments` instead.
    """

    function: Callable[..., Any]
    operands: Callable[[int, int], list[Any]] = lambda heads, length: []
    changes_scores: bool = False
    causal: bool = False
    learned: int = 0
    by_head: bool = False
    as_segments: bool = False

    @property
    def has_block_mask(self) -> bool:
        return not (self.changes_scores or self.as_segments)

    def mask_shape(self, heads: int, length: int) -> tuple[int, ...]:
        return 1, heads if self.by_head else 1, length, length

    def options(self, heads: int, length: int, operands: Sequence[mx.array]) -> dict[str, Any]:
        """The keywords for `attention`."""
        if self.changes_scores:
            mask = "causal" if self.causal else None
            return {"score_mod": self.function, "operands": tuple(operands), "mask": mask}
        if self.as_segments:
            return {"segments": operands[0]}
        shape = self.mask_shape(heads, length)
        return {"mask": mlx_ops.block_mask(self.function, shape, *operands)}


def _normal(*shape: int) -> Any:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _integers(values: Any) -> Any:
    return np.asarray(values, np.int32)


def _t5_operands(heads: int, length: int) -> list[Any]:
    distances = np.arange(1 - length, length)
    far = 8 + 2 * np.log2(np.maximum(abs(distances), 8) / 8)
    buckets = np.minimum(np.minimum(abs(distances), far), 15) + 16 * (distances > 0)
    return [_normal(32, heads), _integers(buckets)]


def _images(_: int, length: int) -> list[Any]:
    runs = np.arange(length) * 32 // length
    return [_integers(np.where(runs % 2, runs, -1))]


def _ancestors(_: int, length: int) -> list[Any]:
    """A binary tree, whose nodes are the last tokens of a causal row."""
    nodes = np.arange(1, _DRAFTED + 1)
    return [np.any([nodes[:, None] >> up == nodes for up in range(7)], 0), _integers([length])]


def _tree(b: Any, h: Any, i: Any, j: Any, ancestors: Any, length: Any) -> Any:
    return (j <= i) & ((j < length[0] - _DRAFTED) | ancestors[i % _DRAFTED, j % _DRAFTED])


def _chosen(heads: int, length: int) -> list[Any]:
    """An eighth of the blocks, for each head and each block of queries."""
    blocks = length // _BLOCK
    return [_normal(heads, blocks, blocks).argsort(-1) < max(blocks // 8, 1)]


RECIPES = {
    "ALiBi": Recipe(
        lambda score, b, h, i, j, slopes: score + slopes[h] * (j - i),
        lambda heads, _: [2 ** (-8 * np.arange(1, heads + 1, dtype=np.float32) / heads)],
        changes_scores=True,
        causal=True,
    ),
    "T5's buckets": Recipe(
        lambda score, b, h, i, j, table, buckets: (
            score + table[buckets[j - i + buckets.shape[0] // 2], h]
        ),
        _t5_operands,
        changes_scores=True,
        learned=1,
    ),
    "SAM's bias": Recipe(
        lambda score, b, h, i, j, rows, columns: (
            score + rows[h, i, j // _WIDTH] + columns[h, i, j % _WIDTH]
        ),
        lambda heads, n: [_normal(heads, n, n // _WIDTH), _normal(heads, n, _WIDTH)],
        changes_scores=True,
        learned=2,
    ),
    "Prefix-LM": Recipe(
        lambda b, h, i, j, lengths: (j <= i) | (j < lengths[b]),
        lambda _, length: [_integers([length // 4])],
    ),
    "Image spans": Recipe(
        lambda b, h, i, j, images: (j <= i) | ((images[i] == images[j]) & (images[i] >= 0)), _images
    ),
    "Chunks": Recipe(lambda b, h, i, j: (j <= i) & (i // 1024 == j // 1024)),
    "Unequal windows": Recipe(lambda b, h, i, j: (j >= i - 768) & (j <= i + 128)),
    "Neighbourhood": Recipe(
        lambda b, h, i, j: (
            (abs(i // _WIDTH - j // _WIDTH) <= 6) & (abs(i % _WIDTH - j % _WIDTH) <= 6)
        )
    ),
    "Tree": Recipe(_tree, _ancestors),
    "Top-k blocks": Recipe(
        lambda b, h, i, j, chosen: chosen[h, i // _BLOCK, j // _BLOCK], _chosen, by_head=True
    ),
    "16 documents": Recipe(
        lambda b, h, i, j, ids: ids[i] == ids[j],
        lambda _, length: [_integers(np.arange(length) * 16 // length)],
        as_segments=True,
    ),
    "Causal as a block mask": Recipe(lambda b, h, i, j: j <= i),
}
