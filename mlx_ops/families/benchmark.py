"""What a benchmark case is, and how large one may be on this device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.families.stock import with_backward
from mlx_ops.runtime.device import gpu_memory

FULL_SIZE = 1 << 29  # elements in the largest array of any case
BF16 = mx.bfloat16

Function = Callable[..., Any]


class Case(NamedTuple):
    """`ours` and `stock` take `inputs()` and give the same arrays.

    `stock` is the fastest way to write the same thing in MLX.
    """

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
    checkpointed: Callable[..., Any] | None = None  # `stock`, with gradient checkpointing
    truth: Callable[..., Any] | None = None  # to check against, where `stock` is too inexact
    tokens: int = 0  # that one call trains on
    flops: float = 0  # in one call, where those are the limit
    exclusive: bool = False  # whether it takes too much memory to share the GPU with other cases


def room() -> int:
    """The elements that one array may have here."""
    if mx.default_device().type == mx.cpu:
        return 1 << 19
    return min(1 << (gpu_memory() // 128).bit_length() - 1, FULL_SIZE)


def length_cut() -> int:
    """The power of two by which sequences are shortened here, since their scores are square."""
    return 1 << math.ceil(math.log2(FULL_SIZE // room()) / 2)


def fit(*shape: int) -> tuple[int, ...]:
    """`shape`, with its first axis cut to what there is room for."""
    return (max(min(shape[0], room() // math.prod(shape[1:])), 1), *shape[1:])


def normals(dtype: mx.Dtype, *shapes: tuple[int, ...], std: float = 3.0) -> list[mx.array]:
    return [mx.random.normal(shape, dtype, scale=std) for shape in shapes]


def in_float32(function: Function, *arrays: mx.array) -> Any:
    """The function of widened inputs, as a case's `truth`."""
    return function(*(array.astype(mx.float32) for array in arrays))


def on_normals(
    group: str,
    name: str,
    shape: tuple[int, ...],
    dtype: mx.Dtype,
    ours: Function,
    builtin: Function,
    passes: float = 2,
    count: int = 1,
) -> Case:
    """A case on `count` random arrays of one shape."""
    return Case(
        group, name, shape, dtype, partial(normals, dtype, *[shape] * count), ours, builtin, passes
    )


def trained(function: Function, count: int = 1) -> Function:
    """Forward and backward, compiled as a training step would be."""
    return mx.compile(with_backward(function, count))
