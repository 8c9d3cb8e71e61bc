"""What a benchmark case is, and how large one may be on this device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

FULL_SIZE = 1 << 29  # elements in the largest array of any case


class Case(NamedTuple):
    """`ours` and `stock` take `inputs()` and give the same arrays."""

    group: str
    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype
    inputs: Callable[[], Sequence[Any]]
    ours: Callable[..., Any]
    stock: Callable[..., Any] | None
    passes: float = 0  # times that arrays of `shape` must be read or written; 0 if not the limit
    batch: int = 20
    memory: bool = False  # also measure the peak
    tolerance: float | None = None


def room() -> int:
    """The elements that one array may have here, so that a batch of results fits."""
    if mx.default_device().type == mx.cpu:
        return 1 << 19
    info = mx.device_info(mx.gpu)
    memory = int(
        info["max_recommended_working_set_size" if mx.metal.is_available() else "total_memory"]
    )
    return min(1 << (memory // 128).bit_length() - 1, FULL_SIZE)


def fit(*shape: int) -> tuple[int, ...]:
    """`shape`, with its first axis cut to what there is room for."""
    return (max(min(shape[0], room() // math.prod(shape[1:])), 1), *shape[1:])


def normals(dtype: mx.Dtype, *shapes: tuple[int, ...], std: float = 3.0) -> list[mx.array]:
    return [mx.random.normal(shape, dtype, scale=std) for shape in shapes]


def leaves(tree: Any) -> list[mx.array]:
    return list(dict(tree_flatten(tree)).values())
