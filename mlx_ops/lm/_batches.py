"""Batches for mlx-lm's `train` and `evaluate`, to go with `lm.loss`."""

import bisect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.tuner import trainer

from mlx_ops.ops import checks as check

Batch = tuple[mx.array | None, ...]

_OP = "lm.packed_batches"


def _positions_of(targets: np.ndarray) -> mx.array:
    """The flat positions of the True elements, followed by -1s.

    Each length makes MLX trace a step again, so it is rounded up by at most 25%, or to 32.
    """
    found = np.flatnonzero(targets)
    step = max(1 << max(len(found).bit_length() - 3, 0), 32)
    length = min(max(-(-len(found) // step), 1) * step, targets.size)
    return mx.array(np.pad(found, (0, length - len(found)), constant_values=-1), mx.int32)


def counted_batches(*args: Any, **options: Any) -> Iterator[Batch]:
    """mlx-lm's own batches, each with the positions of the targets that count."""
    for batch, lengths in trainer.iterate_batches(*args, **options):
        bounds, position = np.array(lengths), np.arange(1, batch.shape[1])
        yield (
            batch,
            lengths,
            None,
            _positions_of((bounds[:, :1] <= position) & (position <= bounds[:, 1:])),
        )


def _rows(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The documents of each row. From the longest down, each goes where it fits most tightly."""
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []  # the room left in each row and its number, in order
    for number in sorted(np.random.permutation(len(lengths)), key=lambda n: -lengths[n]):
        at = bisect.bisect_left(free, (lengths[number], 0))
        if at == len(free):
            rows.append([])
            free.append((room, len(rows) - 1))
        left, row = free.pop(at)
        rows[row].append(number)
        bisect.insort(free, (left - lengths[number], row))
    return rows


def _batch(rows: list[list[tuple[Any, int]]], shape: tuple[int, int]) -> Batch:
    """Rows of documents, each of which is its tokens and the position of its first target."""
    tokens, segments = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    targets, lengths = np.zeros(shape, bool), np.zeros((shape[0], 2), np.int32)
    for i, row in enumerate(rows):
        start = 0
        for segment, (document, offset) in enumerate(row):
            end = start + len(document)
            tokens[i, start:end], segments[i, start:end] = document, segment
            targets[i, start + max(offset, 1) : end] = True
            start = lengths[i, 1] = end
    return mx.array(tokens), mx.array(lengths), mx.array(segments), _positions_of(targets[:, 1:])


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
        max_seq_length: The length of a row. A longer document is cut to it, with a warning.
        loop: Whether to go on for ever.
        seed: Seeds NumPy's random numbers, which all ranks must share, as in mlx-lm.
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
    if len(dataset) == 0:
        raise ValueError(f"[{_OP}] the dataset is empty.")
    items = [dataset[i] for i in range(len(dataset))]
    items = [item if len(item) == 2 and np.ndim(item[0]) else (item, 0) for item in items]
    if cut := sum(len(tokens) > max_seq_length for tokens, _ in items):
        warnings.warn(f"[{_OP}] {cut} documents are cut to {max_seq_length} tokens.", stacklevel=2)
    documents = [(tokens[:max_seq_length], offset) for tokens, offset in items]
    if seed is not None:
        np.random.seed(seed)
    while True:
        rows = _rows([len(tokens) for tokens, _ in documents], max_seq_length)
        order = np.random.permutation(len(rows))
        for start in range(0, len(rows), batch_size):
            mine = order[start : start + batch_size][rank::ranks]
            shape = batch_size // ranks, max_seq_length
            yield _batch([[documents[number] for number in rows[row]] for row in mine], shape)
        if not loop:
            return
