"""The graph that MLX would evaluate, with the size of every array."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

Spec = tuple[tuple[int, ...], mx.Dtype]

# A summary stands for a whole graph. Its arguments are that graph's `Peaks`.
KERNEL, INPUT, CONSTANT, SUMMARY = "CustomKernel", "Input", "Constant", "Summary"


@dataclass(eq=False, slots=True)
class Node:
    """One of MLX's primitives. An array is a node and the number of one of its outputs."""

    name: str
    inputs: list[tuple["Node", int]]
    outputs: list[Spec]
    arguments: Any = None


Value = tuple[Node, int]
