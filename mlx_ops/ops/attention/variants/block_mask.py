"""`block_mask`: a mask that is a function, with a table of the blocks that it hides or shows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.attention import summaries
from mlx_ops.ops.attention.summaries import CELL, CHANGES, SHOWS, cells
from mlx_ops.ops.attention.variants import functions
from mlx_ops.runtime import matrix
from mlx_ops.runtime.autodiff import one_by_one
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import SIMD, Arrays, Function, Named, Shape, launch, settings_of
from mlx_ops.runtime.plan import Op
from mlx_ops.runtime.program import Kernel
from mlx_ops.tracing import table
from mlx_ops.tracing.graph import Spec
from mlx_ops.tracing.scalars import ScalarFunction

_OP = "block_mask"
_TABLES = "cells", "seeing_queries", "seen_keys"
_EXAMPLE_RUN = 2 * CELL + 9


@dataclass(frozen=True, eq=False)
class BlockMask:
    """What `block_mask` makes, for the `mask` of `attention`. It has no public constructor.

    Attributes:
        shape: `(B, H, L, S)`.
    """

    shape: Shape
    function: ScalarFunction = field(repr=False)
    arrays: Named = field(repr=False)

    def __deepcopy__(self, _: Any) -> "BlockMask":
        return self  # It never changes.

    def to_array(self) -> mx.array:
        """The whole mask as a bool array, to look at or to test against."""
        return _shown(self.function, self.shape, self.arrays, slice(0, self.shape[2]))


def _shown(function: ScalarFunction, shape: Shape, operands: Named, rows: slice) -> mx.array:
    scalars = functions.indices(shape, rows, slice(0, shape[3]))
    return mx.broadcast_to(
        function(scalars, operands), (*shape[:2], rows.stop - rows.start, shape[3])
    )


def example(function: ScalarFunction, shape: Shape, arrays: Named) -> Named:
    """For verification, a block mask's arrays at another shape, from made-up operands.

    Their values come in runs, so that a mask of documents has cells of every kind.
    """
    operands = {
        name: (mx.arange(x.size) // _EXAMPLE_RUN % 3).astype(x.dtype)
        for name, x in arrays.items()
        if name.startswith("mask_operand")
    }
    tables = _definition(function, shape, [*operands], [*operands.values()])
    return operands | dict(zip(_TABLES, tables, strict=True))


def _definition(
    function: ScalarFunction, shape: Shape, names: Sequence[str], arrays: Arrays
) -> Arrays:
    """The tables in plain MLX, a row of cells at a time."""
    operands, (queries, keys) = dict(zip(names, arrays, strict=False)), shape[2:]
    columns = mx.minimum(mx.arange(cells(keys) * CELL), keys - 1).reshape(-1, CELL)
    flags, seeing, seen = [], [], mx.array(False)
    for first in range(0, queries, CELL):
        shown = _shown(function, shape, operands, slice(first, min(first + CELL, queries)))
        to_any, to_all = shown.any(2), shown.all(2)
        flags.append(SHOWS * to_any[..., columns].any(-1) + CHANGES * ~to_all[..., columns].all(-1))
        seeing.append(shown.any(3))
        seen = seen | to_any
    return [mx.stack(flags, 2).astype(mx.uint8), mx.concatenate(seeing, 2), seen]


@cache
def _kernel(backend: str, header: str, entry: str, text: str) -> Kernel:
    files = header, "attention/cells.h", *table.files_for(backend)
    body = f"ops::{entry}<ops::MaskFunction>(args, place);\n"
    return Kernel(entry, files, text, body, contiguous=True)


def _by_kernels(
    context: Context,
    header: str,
    function: ScalarFunction,
    shape: Shape,
    names: Sequence[str],
    arrays: Arrays,
) -> Arrays:
    (batch, heads, queries, keys), inputs = shape, dict(zip(names, arrays, strict=True))
    kernel = partial(_kernel, context.backend, header, text=functions.mask_text(function))
    flags = summaries.cells_of(
        context, kernel("summarize_cells"), inputs, shape, **function.numbers
    )
    seen = launch(
        context,
        kernel("find_seen"),
        inputs | {"cells": flags},
        {
            "seeing_queries": ((batch, heads, queries), mx.bool_),
            "seen_keys": ((batch, heads, keys), mx.bool_),
        },
        summaries.threads(batch * heads * (queries + keys) * SIMD),
        settings_of(**summaries.sizes_of(shape), **function.numbers),
    )
    return [flags, *seen.values()]


def _op(
    context: Context,
    function: ScalarFunction,
    shape: Shape,
    types: tuple[tuple[str, mx.Dtype], ...],
) -> Function:
    names, dtypes = [name for name, _ in types], [dtype for _, dtype in types]
    definition = partial(_definition, function, shape, names)
    if not context.has_kernels() or mx.float64 in dtypes:
        return definition
    if (units := matrix.units_for(context.backend, mx.float32)) is None:
        return definition
    forward = partial(_by_kernels, context, units.header, function, shape, names)
    return Op(context, forward, definition, [], batching=one_by_one)


def _traced(
    mask_mod: Callable[..., Any], batch: int, heads: int, operands: tuple[tuple[str, Spec], ...]
) -> ScalarFunction:
    def broadcast(b: mx.array, h: mx.array, *rest: Any) -> Any:
        """A mask of one batch row or head is the same for all."""
        return mask_mod(mx.minimum(b, batch - 1), mx.minimum(h, heads - 1), *rest)

    functions.check_arity(_OP, "mask_mod", mask_mod, len(operands))
    functions.check_buffers(_OP, ["cells", *(name for name, _ in operands)])
    return functions.traced(_OP, "mask_mod", broadcast, operands)


def block_mask(
    mask_mod: Callable[..., Any],
    shape: Sequence[int],
    *operands: Any,
    stream: StreamOrDevice = None,
) -> BlockMask:
    """A mask for `attention` from a function, made without an L x S array.

    Attention skips the blocks that it hides, and evaluates the function only in those that it
    shows in part. Make it once, for all layers.

    Args:
        mask_mod: `mask_mod(b, h, i, j, *operands)` says whether query `i` sees key `j`, in batch
            row `b` and query head `h`. It takes scalars, and uses elementwise ops.
        shape: `(B, H, L, S)`. `B` or `H` is 1 if the function does not depend on it.
        *operands: The arrays that the function indexes. New values compile nothing.
        stream: The stream or device to run on.

    Returns:
        A `BlockMask`, which is computed when it is first needed.

    Example:
        >>> prefix = mlx_ops.block_mask(lambda b, h, i, j, n: (j <= i) | (j < n), (1, 1, 3, 3), 2)
        >>> prefix.to_array().sum(-1)
        array([[[2, 2, 3]]], dtype=int32)
    """
    if not isinstance(shape, tuple | list) or len(shape) != 4:
        raise ValueError(f"[{_OP}] shape must be (B, H, L, S), got {shape}.")
    sizes = tuple(check.integer(_OP, "each size of shape", size) for size in shape)
    if min(sizes) < 1 or math.prod(sizes[:2]) * cells(sizes[2]) * cells(sizes[3]) >= 1 << 31:
        raise ValueError(
            f"[{_OP}] shape must have positive sizes and under 2^31 cells of {CELL} x {CELL} "
            f"scores, got {sizes}."
        )
    named = functions.named_operands(_OP, "mask_mod", mask_mod, operands)
    specs = tuple((name, Spec(x.shape, x.dtype)) for name, x in named.items())
    function, context = cached(_traced, mask_mod, *sizes[:2], specs), context_of(stream)
    with mx.stream(context.stream):
        flat = {name: functions.flat(mx.stop_gradient(x)) for name, x in named.items()}
        given = flat or {"unused": mx.zeros(4, mx.int32)}  # A launch needs some input.
        op = cached(_op, context, function, sizes, tuple((n, x.dtype) for n, x in given.items()))
        return BlockMask(
            sizes, function, flat | dict(zip(_TABLES, op([*given.values()]), strict=True))
        )
