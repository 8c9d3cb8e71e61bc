"""Finds how each array of a graph broadcasts to the largest one, whatever the reshapes between.

Take the elements of the largest array in row-major order. A smaller array varies along some axes of
that order, and each of those has a stride and a size. A reshape changes none of them.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby, pairwise
from typing import NamedTuple

from mlx_ops.runtime.launch import LARGE_ARRAY, Shape
from mlx_ops.tracing import table
from mlx_ops.tracing.graph import CannotTraceError, Graph, Primitive

Axes = tuple[tuple[int, int], ...]  # the stride and the size of each, from the innermost on

ROW_OPS = {"Reduce", "Softmax", "LogSumExp"}
_MISMATCH = "it broadcasts one array along different axes, or along axes that a reshape has mixed"


class Domain(NamedTuple):
    """The shape in which all arrays of a function broadcast: the axes of its rows, then of one row.

    Attributes:
        rows: The sizes of the leading axes.
        columns: The sizes of the axes of a row.
        reduces: Whether the function reduces its rows. If not, they may be cut anywhere.
    """

    rows: Shape
    columns: Shape
    reduces: bool

    def has_columns(self, shape: Shape) -> bool:
        """Whether an array of this shape in the domain varies along a row."""
        return math.prod(shape[len(self.rows) :]) > 1

    def shape_of(self, axes: Axes) -> Shape:
        """The shape in this domain of an array that varies along `axes`."""
        sizes = self.rows + self.columns
        strides = (math.prod(sizes[k + 1 :]) for k in range(len(sizes)))
        return tuple(
            size if any(low <= stride < low * count for low, count in axes) else 1
            for size, stride in zip(sizes, strides, strict=True)
        )


def _joined(axes: Iterable[tuple[int, int]]) -> Axes:
    found: list[tuple[int, int]] = []
    for stride, size in sorted(each for each in axes if each[1] > 1):
        if found and math.prod(found[-1]) == stride:
            found[-1] = found[-1][0], found[-1][1] * size
        else:
            found.append((stride, size))
    return tuple(found)


def whole(size: int) -> Axes:
    """The axes of the largest array."""
    return _joined([(1, size)])


def before_broadcast(axes: Axes, shape: Shape, smaller: Shape) -> Axes:
    """The axes of an array of shape `smaller`, if it has `axes` once it is broadcast to `shape`."""
    pairs = zip(shape[::-1], (*smaller[::-1], *[1] * len(shape)), strict=False)
    rest, kept = [*axes], []
    for is_kept, run in groupby(((n, own) for n, own in pairs if n > 1), lambda pair: pair[1] > 1):
        wanted = math.prod(n for n, _ in run)
        while wanted > 1:
            stride, size = rest.pop(0)
            if size % (taken := min(size, wanted)) or wanted % taken:
                raise CannotTraceError(_MISMATCH)
            kept += [(stride, taken)] * is_kept
            rest[:0] = _joined([(stride * taken, size // taken)])
            wanted //= taken
    return _joined(kept)


def has_columns(axes: Axes, columns: int) -> bool:
    return bool(axes) and axes[0][0] < columns


def _with_columns(axes: Axes, columns: int) -> Axes:
    if any(stride % columns for stride, _ in axes):
        raise CannotTraceError("it broadcasts the result of a reduction along another axis")
    return _joined([(1, columns), *axes])


def _row_length(graph: Graph, primitive: Primitive) -> int:
    shape = graph.specs[primitive.inputs[0]].shape
    reduced = primitive.arguments[1] if primitive.name == "Reduce" else [len(shape) - 1]
    length = math.prod(shape[axis] for axis in reduced)
    if length != math.prod(shape[min(reduced) :]):
        name = table.name_of(primitive).lower()
        raise CannotTraceError(f"it takes a {name} over other axes than the last")
    return length


def row_length(graph: Graph) -> int | None:
    """The elements that each reduction of a function takes, or None if it has none."""
    lengths = {_row_length(graph, each) for each in graph.primitives if each.name in ROW_OPS}
    if len(lengths) > 1:
        raise CannotTraceError(f"it reduces rows of different lengths, {sorted(lengths)}")
    if max(lengths, default=0) >= LARGE_ARRAY:
        raise CannotTraceError(f"it reduces rows of {LARGE_ARRAY:,} elements or more")
    return max(lengths, default=None)


def axes_of_result(shape: Shape, size: int, columns: int) -> Axes:
    """The axes of a result, in a function whose largest array has `size` elements."""
    if math.prod(shape) not in (size, size / columns):
        raise CannotTraceError(
            f"its result of shape {shape} has a value neither for each element nor for each row"
        )
    return whole(size) if math.prod(shape) == size else _joined([(columns, size // columns)])


def depending_on(graph: Graph, names: Iterable[str]) -> set[str]:
    found = set(names)
    for primitive in graph.primitives:
        if not found.isdisjoint(primitive.inputs):
            found.add(primitive.output)
    return found


def of_cotangents(graph: Graph, given: Mapping[str, Axes], columns: int) -> dict[str, Axes]:
    """The axes of all that a VJP makes from its cotangents, whose own axes are given."""
    found = dict(given)
    for name, _, inputs, output in graph.primitives:
        if (source := next((each for each in inputs if each in found), None)) is None:
            continue
        before, after, axes = graph.specs[source].shape, graph.specs[output].shape, found[source]
        if name == "Reduce":
            axes = before_broadcast(axes, before, after)
        elif math.prod(after) > math.prod(before):  # This is the VJP of a reduction.
            axes = _with_columns(axes, columns)
        found[output] = axes
    return found


def of_all(
    graph: Graph, given: Mapping[str, Axes], columns: int, settled: Collection[str] = ()
) -> dict[str, Axes]:
    """The axes of each array that is no constant, from those of the arrays that it leads to.

    Those in `settled` keep the axes that are given.
    """
    found, varying = dict(given), depending_on(graph, graph.inputs).difference(settled)
    for name, _, inputs, output in reversed(graph.primitives):
        for source in (each for each in inputs if each in varying and output in found):
            axes = found[output]
            if name == "Broadcast":
                axes = before_broadcast(axes, graph.specs[output].shape, graph.specs[source].shape)
            elif name in ("Reduce", "LogSumExp"):
                axes = _with_columns(axes, columns)
            elif name == "Softmax" and columns > 1 and (axes[0][0] > 1 or axes[0][1] % columns):
                raise CannotTraceError("it broadcasts the result of a softmax along another axis")
            if found.setdefault(source, axes) != axes:
                raise CannotTraceError(_MISMATCH)
    return found


def domain_of(inputs: Collection[Axes], largest: Shape, columns: int | None) -> Domain:
    """The fewest axes in which the inputs broadcast. Without `columns`, a row is the last one."""
    size = math.prod(largest)
    edges = {1, size, columns or 1}
    edges |= {edge for axes in inputs for low, count in axes for edge in (low, low * count)}
    if any(high // low >= LARGE_ARRAY for low, high in pairwise(sorted(edges))):
        edges |= {math.prod(largest[k:]) for k in range(len(largest))}  # An axis must fit an int.
    ordered = sorted(edges)
    if any(high % low for low, high in pairwise(ordered)):
        raise CannotTraceError(_MISMATCH)
    sizes = [high // low for low, high in pairwise(ordered)]
    inner = ordered.index(columns) if columns else 1
    return Domain(
        tuple(sizes[inner:][::-1]) or (1,), tuple(sizes[:inner][::-1]) or (1,), bool(columns)
    )
