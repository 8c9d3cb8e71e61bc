"""The memory that a graph takes, by MLX's order of evaluation and its command buffers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mlx_ops.runtime.internals.command_buffers import BUFFER_LIMITS, BUFFERS_IN_FLIGHT
from mlx_ops.runtime.prediction.nodes import CONSTANT, INPUT, KERNEL, SUMMARY, Node, Value

_WIDTH = 20  # of MLX's breadth-first search
# Over its memory limit, MLX commits a GPU's open command buffer, but waits only for earlier ones.
# So that one may still run while the host fills the next.
_PACED_BUFFERS = {"metal": 2, "cuda": 2, "cpu": 1}

# These give views of their input. A reshape does so only if the input is row-contiguous.
_VIEWS = {"AsStrided", "Broadcast", "Copy", "Depends", "ExpandDims", "Slice", "Split", "Squeeze"}
_VIEWS |= {"StopGradient", "Transpose"}
_RESHAPES = {"Contiguous", "Flatten", "Reshape", "Unflatten", "View"}


class Peaks(NamedTuple):
    """Bytes beyond the constants.

    Attributes:
        free: The peak if the host runs as far ahead of the device as MLX lets it.
        paced: The peak if the host waits as often as a memory limit can make it.
        needed: The peak if each array were freed as soon as its last reader is encoded.
        largest: The most that one primitive allocates.
        command_buffers: How many the graph would fill by its ops alone, and by its elements alone.
    """

    free: int
    paced: int
    needed: int
    largest: int
    command_buffers: tuple[float, float]


@dataclass(eq=False, slots=True)
class _Buffer:
    size: int
    made: int  # the places, in the order of evaluation, of its first and its last node
    used: int
    readers: int = 0
    is_donated: bool = False


class _Array(NamedTuple):
    buffer: _Buffer
    strides: tuple[int, ...]


def _order(outputs: Sequence[Value]) -> list[Node]:
    """MLX searches back from the outputs, and takes a node once it has taken all its readers."""
    tape, readers = [Node("", [*outputs], [])], Counter[Node]()
    for node in (seen := [*tape]):
        for source, _ in node.inputs:
            if not readers[source]:
                seen.append(source)
            readers[source] += 1
    taken, waiting = 0, list[tuple[Node, int]]()
    while taken < len(tape) or waiting:
        node, first = (tape[taken], 0) if taken < len(tape) else waiting.pop()
        taken = min(taken + 1, len(tape))
        for k, (source, _) in enumerate(node.inputs[first:], first):
            if source.name in (INPUT, CONSTANT):
                continue
            if len(tape) - taken >= _WIDTH:
                waiting.append((node, k))
                break
            readers[source] -= 1
            if not readers[source]:
                tape.append(source)
    return [node for node in seen if node.name in (INPUT, CONSTANT)] + tape[:0:-1]


@lru_cache(4096)
def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of the axes that are longer than 1, and 0 for the others."""
    return tuple(math.prod(shape[k + 1 :]) * (size > 1) for k, size in enumerate(shape))


def _viewed(
    node: Node, output: int, source: _Array, before: Sequence[int]
) -> tuple[int, ...] | None:
    """The strides of a node's output, or None if it is no view of `source`."""
    shape, strides = node.outputs[output][0], source.strides
    if node.name in _RESHAPES:
        return _row_major(shape) if strides == _row_major(before) else None
    if node.name not in _VIEWS:
        return None
    if node.name == "Transpose":
        return tuple(strides[axis] for axis in node.arguments[0])
    if node.name in ("ExpandDims", "Squeeze"):
        long = (stride for stride, size in zip(strides, before, strict=True) if size > 1)
        return tuple(next(long) if size > 1 else 0 for size in shape)
    strides = ((0,) * len(shape) + strides)[len(strides) :]
    return tuple(stride * (size > 1) for stride, size in zip(strides, shape, strict=True))


def _may_take_over(node: Node, given: _Array, before: Sequence[int], size: int) -> bool:
    """Whether an elementwise primitive may write over an input, if nothing else reads that."""
    is_elementwise = (
        node.name not in (KERNEL, SUMMARY)
        and len(node.outputs) == 1
        and before == node.outputs[0][0]
    )
    return is_elementwise and given.buffer.size == size


def _buffers(
    order: list[Node], outputs: Sequence[Value], device: str
) -> tuple[list[_Buffer], list[tuple[float, float]]]:
    """All buffers, and each node's shares of a command buffer's two limits."""
    arrays: dict[Value, _Array] = {}
    buffers, shares, offers = list[_Buffer](), [(0.0, 0.0)], list[list[_Buffer]]()
    limits = BUFFER_LIMITS[device]
    for place, node in enumerate(order):
        given = [(arrays[value], value[0].outputs[value[1]][0]) for value in node.inputs]
        count = len(buffers)
        for k, (shape, dtype) in enumerate(node.outputs):
            source = given[k if node.name == "Depends" else 0] if given else None
            if source and (strides := _viewed(node, k, *source)) is not None:
                arrays[node, k] = _Array(source[0].buffer, strides)
                continue
            size = math.prod(shape) * dtype.size * (node.name != CONSTANT)
            buffers.append(_Buffer(size, place, place))
            arrays[node, k] = _Array(buffers[-1], _row_major(shape))
            offers.append([x.buffer for x, its in given if _may_take_over(node, x, its, size)])
        computes = len(buffers) > count and bool(given)
        for buffer in {x.buffer for x, _ in given}:
            buffer.used, buffer.readers = place, buffer.readers + computes
        elements = sum(math.prod(shape) for x, shape in given if any(x.strides))
        share = limits.shares(elements) if computes else (limits.of_a_view, 0.0)
        shares.append(node.arguments.command_buffers if node.name == SUMMARY else share)
    for value in outputs:
        arrays[value].buffer.used = len(order)
    for buffer, offered in zip(buffers, offers, strict=True):
        for each in [x for x in offered if (x.readers, x.used) == (1, buffer.made)][:1]:
            each.is_donated = True
    return buffers, shares


def peaks(outputs: Sequence[Value], device: str) -> Peaks:
    """An array is freed when the command buffer of its last reader has finished."""
    buffers, shares = _buffers(order := _order(outputs), outputs, device)
    size, made, used, is_donated = np.array(
        [(b.size, b.made, b.used, b.is_donated) for b in buffers]
    ).T
    encoded = np.cumsum(shares, 0).T  # the command buffers before each node, by either limit

    summaries = {k: node.arguments for k, node in enumerate(order) if node.name == SUMMARY}
    allocated = np.bincount(made, size, len(order) + 2).astype(np.int64)

    def held(freed: np.ndarray) -> np.ndarray:
        changes = allocated.copy()
        np.subtract.at(changes, np.where(is_donated, used, freed), size)
        return changes.cumsum()

    # A command buffer that starts at some place ends here, after the op that fills it.
    ends = np.minimum(*(np.searchsorted(e, e + 1 - 1e-9) for e in encoded)).clip(max=len(order))

    def peak(in_flight: int, field: str) -> int:
        freed = used
        for _ in range(in_flight):
            freed = ends[freed]
        found = held(np.maximum(freed, used + 1))
        for place, summary in summaries.items():
            # By the peak of a long graph, the command buffers from before it have finished.
            before = needed if max(summary.command_buffers) > 2 * in_flight else found
            found[place] = before[place] - allocated[place] + getattr(summary, field)
        return int(found.max())

    needed = held(used + 1)
    own = (allocated[k] for k, node in enumerate(order) if node.name not in (INPUT, SUMMARY))
    largest = int(max([*own, *(summary.largest for summary in summaries.values())]))
    return Peaks(
        peak(BUFFERS_IN_FLIGHT + 1, "free"),
        peak(_PACED_BUFFERS[device], "paced"),
        peak(0, "needed"),
        largest,
        (*encoded[:, -1],),
    )
