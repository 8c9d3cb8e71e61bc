"""Batches for mlx-lm's `train` and `evaluate`, to go with `lm.loss`."""

import bisect
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.tuner import trainer

from mlx_ops.lm.packing.documents import Document, Fitted
from mlx_ops.ops import checks as check
from mlx_ops.ops.tiling import rounded_up

Batch = tuple[mx.array | None, ...]

_OP = "lm.packed_batches"


def _rounded_count(targets: np.ndarray) -> int:
    """The number of targets, rounded up by at most 25% or to 32, since each takes a new trace."""
    count = max(int(targets.sum()), 1)
    return min(rounded_up(count, per_doubling=4, min_step=32), targets.size)


def _positions_of(targets: np.ndarray, length: int) -> mx.array:
    """The flat positions of the True elements, followed by -1s."""
    found = np.flatnonzero(targets)
    return mx.array(np.pad(found, (0, length - len(found)), constant_values=-1), mx.int32)


def _targets(batch: mx.array, lengths: mx.array) -> np.ndarray:
    bounds, position = np.array(lengths), np.arange(1, batch.shape[1])
    targets: np.ndarray = (bounds[:, :1] <= position) & (position <= bounds[:, 1:])
    return targets


def counted_batches(
    dataset: Any, batch_size: int, *args: Any, steps: int = 0, **options: Any
) -> Iterator[Batch]:
    """mlx-lm's own batches, each with the positions of the targets that count.

    In mlx-lm the padding token after each row counts too, and here it does not.
    The batches of the first `steps` steps are read ahead. Those of one shape then all get as many
    positions, so that a step is traced no more often than in mlx-lm.
    """
    stock = trainer.iterate_batches(dataset, batch_size, *args, **options)
    batches = ((batch, lengths - mx.array([0, 1])) for batch, lengths in stock)
    ahead = list(itertools.islice(batches, min(steps, len(dataset) // batch_size)))
    most: dict[tuple[int, ...], int] = {}

    def count(targets: np.ndarray) -> int:
        most[targets.shape] = max(most.get(targets.shape, 0), _rounded_count(targets))
        return most[targets.shape]

    for each in ahead:
        count(_targets(*each))
    for batch, lengths in itertools.chain(ahead, batches):
        targets = _targets(batch, lengths)
        yield batch, lengths, None, _positions_of(targets, count(targets))


def _rows(lengths: Sequence[int], room: int, order: Iterable[int]) -> list[list[int]]:
    """The documents of each row. From the longest down, each goes where it fits most tightly.

    Documents of one length take their turns in `order`.
    """
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []  # the room left in each row and its number, in order
    for number in sorted(order, key=lambda n: -lengths[n]):
        at = bisect.bisect_left(free, (lengths[number], 0))
        if at == len(free):
            rows.append([])
            free.append((room, len(rows) - 1))
        left, row = free.pop(at)
        rows[row].append(number)
        bisect.insort(free, (left - lengths[number], row))
    return rows


def _batch(rows: list[list[Document]], shape: tuple[int, int]) -> Batch:
    tokens, segments = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    targets, lengths = np.zeros(shape, bool), np.zeros((shape[0], 2), np.int32)
    for i, row in enumerate(rows):
        start = 0
        for segment, (document, offset) in enumerate(row):
            end = start + len(document)
            tokens[i, start:end], segments[i, start:end] = document, segment
            targets[i, start + max(offset, 1) : end] = True
            start = lengths[i, 1] = end
    positions = _positions_of(targets[:, 1:], _rounded_count(targets[:, 1:]))
    return mx.array(tokens), mx.array(lengths), mx.array(segments), positions


def row_length(lengths: Sequence[int], rows: int, most: int) -> int:
    """`most`, or the least multiple of 32 with which all documents still fit in so many rows."""
    least = max(max(lengths), -(-sum(lengths) // rows))
    shorter = range(-(-least // 32) * 32, most, 32)
    order = range(len(lengths))
    return next((room for room in shorter if len(_rows(lengths, room, order)) <= rows), most)


def row_count(documents: Sequence[Document], batch_size: int, max_seq_length: int) -> int:
    """How many rows `packed_batches` makes of documents that each fit one."""
    lengths = [len(tokens) for tokens, _ in documents]
    return len(_rows(lengths, row_length(lengths, batch_size, max_seq_length), range(len(lengths))))


def packed_batches(
    dataset: Any,
    batch_size: int,
    max_seq_length: int,
    loop: bool = False,
    seed: int | None = None,
    comm_group: mx.distributed.Group | None = None,
) -> Iterator[Batch]:
    """Rows filled with whole documents, for `train(..., iterate_batches=)` with `lm.loss`.

    Every document comes once in each pass, in a random order. The last batch may have empty rows.

    Args:
        dataset: Items that are tokens, or pairs of tokens and the position of the first target.
        batch_size: The rows of a batch, over all ranks. A row holds several documents.
        max_seq_length: The length of a row, unless one batch of shorter rows holds everything. A
            longer text is split. A longer document with a prompt is cut, or dropped if the prompt
            fills the row, with a warning.
        loop: Whether to go on for ever.
        seed: Alone decides the order of all passes. Without it, one is drawn from NumPy's random
            numbers, which all ranks must then share, as in mlx-lm.
        comm_group: The ranks that share each batch.

    Yields:
        The `batch`, `lengths`, `segments` and `positions` of `lm.loss`.

    Example:
        >>> documents = [[1, 2, 3], [4, 5], [6]]
        >>> batch, lengths, segments, _ = next(mlx_ops.lm.packed_batches(documents, 1, 8))
        >>> batch.tolist(), segments.tolist()
        ([[1, 2, 3, 4, 5, 6, 0, 0]], [[0, 0, 0, 1, 1, 2, -1, -1]])
    """
    rank, ranks = (0, 1) if comm_group is None else (comm_group.rank(), comm_group.size())
    if check.integer(_OP, "batch_size", batch_size) < 1 or batch_size % ranks:
        raise ValueError(
            f"[{_OP}] batch_size must be a positive multiple of {ranks} ranks, got {batch_size}."
        )
    if check.integer(_OP, "max_seq_length", max_seq_length) < 2:
        raise ValueError(f"[{_OP}] max_seq_length must be at least 2, got {max_seq_length}.")
    fitted = Fitted.of(_OP, dataset, max_seq_length)
    if not (documents := fitted.documents):
        why = "; ".join(fitted.losses(max_seq_length))
        raise ValueError(f"[{_OP}] the dataset is empty{': ' * bool(why)}{why}.")
    for each in fitted.losses(max_seq_length):
        warnings.warn(f"[{_OP}] {each}.", stacklevel=2)
    generator = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)
    lengths = [len(tokens) for tokens, _ in documents]
    room = row_length(lengths, batch_size, max_seq_length)
    while True:
        rows = _rows(lengths, room, generator.permutation(len(lengths)))
        order = generator.permutation(len(rows))
        for start in range(0, len(rows), batch_size):
            mine = order[start : start + batch_size][rank::ranks]
            shape = batch_size // ranks, room
            yield _batch([[documents[number] for number in rows[row]] for row in mine], shape)
        if not loop:
            return
