"""What a benchmark case is, and how large one may be on this device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_ops.testing.measure import gpu_memory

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
    batch: int = 40
    repeats: int = 1  # times the usual number of rounds, for a case that is short and noisy
    calls: int = 1  # of the op in one call of `ours`; times are for one
    memory: bool = False  # also measure the peak
    tolerance: float | None = None
    kernel: Callable[..., Any] | None = None  # `ours`, but never handed to MLX's own kernel
    truth: Callable[..., Any] | None = None  # to check against, where `stock` is too inexact
    tokens: int = 0  # that one call trains on
    flops: float = 0  # in one call, where those are the limit


def room() -> int:
    """The elements that one array may have here."""
    if mx.default_device().type == mx.cpu:
        return 1 << 19
    return min(1 << (gpu_memory() // 128).bit_length() - 1, FULL_SIZE)


def length_cut() -> int:
    """The power of two by which sequences are shortened here, since their scores are square."""
    return 1 << math.ceil(math.log2(FULL_SIZE // room()) / 2)


def batch_of(case: Case) -> int:
    """The calls in one round: no more than leave their results in a fifth of the memory."""
    if mx.default_device().type == mx.cpu:
        return 1
    each = math.prod(case.shape) * case.dtype.size * case.passes / 2
    return max(min(case.batch, int(gpu_memory() / 5 / each)), 1) if each else case.batch


def rounds_of(case: Case, rounds: int) -> int:
    """How many rounds to time. On the CPU no case is short enough to need more than the usual."""
    return rounds if mx.default_device().type == mx.cpu else rounds * case.repeats


def fit(*shape: int) -> tuple[int, ...]:
    """`shape`, with its first axis cut to what there is room for."""
    return (max(min(shape[0], room() // math.prod(shape[1:])), 1), *shape[1:])


def normals(dtype: mx.Dtype, *shapes: tuple[int, ...], std: float = 3.0) -> list[mx.array]:
    return [mx.random.normal(shape, dtype, scale=std) for shape in shapes]


def leaves(tree: Any) -> list[mx.array]:
    return list(dict(tree_flatten(tree)).values())
