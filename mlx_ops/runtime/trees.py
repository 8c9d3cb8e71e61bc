"""The arrays in a tree of lists, tuples and dicts."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map


def arrays_in(tree: Any) -> list[mx.array]:
    """The arrays of a tree. A model's state holds other values too."""
    return [leaf for leaf in dict(tree_flatten(tree)).values() if isinstance(leaf, mx.array)]


def size_of(tree: Any) -> int:
    """The bytes of a tree's arrays."""
    return sum(array.nbytes for array in arrays_in(tree))


def flattened(tree: Any) -> tuple[list[mx.array], Callable[[Sequence[Any]], Any]]:
    """The arrays of a tree, and a function that puts others in their places."""
    # The function keeps none of the old arrays, whose graphs would then stay in memory.
    skeleton = tree_map(lambda x: mx.array if isinstance(x, mx.array) else x, tree)

    def with_arrays(arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return tree_map(lambda x: next(rest) if x is mx.array else x, skeleton)

    return arrays_in(tree), with_arrays
