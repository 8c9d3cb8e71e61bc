"""The kinds of output projection that `linear_cross_entropy` can take apart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.ops import checks as check
from mlx_ops.runtime.launch import Arrays

# Exact types: a subclass may compute something else.
DENSE = (nn.Linear, nn.Embedding)
QUANTIZED = (nn.QuantizedLinear, nn.QuantizedEmbedding)


class Head(NamedTuple):
    """`project([hidden, *arrays])` gives logits. Each array has a row for every class."""

    arrays: Arrays
    project: Callable[[Arrays], Arrays]
    features: int

    @property
    def classes(self) -> int:
        return self.arrays[0].shape[0]


def _dense(arrays: Arrays) -> Arrays:
    hidden, weight, *bias = arrays
    return [mx.addmm(bias[0], hidden, weight.T) if bias else hidden @ weight.T]


def _quantized(module: Any) -> Head:
    names = [
        name for name in ("weight", "scales", "biases", "bias") if module.get(name) is not None
    ]
    options = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}

    def project(arrays: Arrays) -> Arrays:
        part = dict(zip(names, arrays[1:], strict=True))
        logits = mx.quantized_matmul(
            arrays[0], part["weight"], part["scales"], part.get("biases"), **options
        )
        return [logits + part["bias"] if "bias" in part else logits]

    return Head(
        [module[name] for name in names], project, module["scales"].shape[1] * module.group_size
    )


def as_head(op: str, head: Any) -> Head:
    if type(head) in QUANTIZED:
        return _quantized(head)
    if type(head) in DENSE:
        arrays = [head[name] for name in ("weight", "bias") if name in head]
    elif isinstance(head, mx.array | np.ndarray):
        arrays = [check.array(op, "head", head)]
    else:
        raise TypeError(
            f"[{op}] head must be a (V, D) array, an nn.Linear, an nn.Embedding or either's "
            f"quantized form, got {type(head).__name__}."
        )
    if arrays[0].ndim != 2:
        raise ValueError(f"[{op}] head must have shape (V, D), got {arrays[0].shape}.")
    if not mx.issubdtype(arrays[0].dtype, mx.floating):
        raise TypeError(f"[{op}] head must hold floats, got {arrays[0].dtype}.")
    return Head(arrays, _dense, arrays[0].shape[1])
