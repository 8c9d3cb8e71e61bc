"""The documents of a tokenized data set, made to fit rows of one length."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np


class Document(NamedTuple):
    """Token ids, and the position of the first that is a target."""

    tokens: np.ndarray
    offset: int


def read_item(op: str, number: int, item: Any) -> Document:
    if isinstance(item, Mapping | str) or not hasattr(item, "__len__"):
        raise TypeError(
            f"[{op}] item {number} must be tokens, or tokens and an offset, got "
            f"{type(item).__name__}. mlx_lm.tuner.datasets.CacheDataset tokenizes a data set."
        )
    has_offset = len(item) == 2 and np.ndim(item[0]) > 0 and np.ndim(item[1]) == 0
    tokens, offset = item if has_offset else (item, 0)
    try:
        tokens, offset = np.asarray(tokens), np.asarray(offset)
    except ValueError:
        raise TypeError(f"[{op}] item {number} must be one flat list of token ids.") from None
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(
            f"[{op}] item {number} must be one flat list of token ids, "
            f"got {tokens.dtype} of shape {tokens.shape}."
        )
    if offset.dtype.kind not in "iu" or offset < 0:
        raise ValueError(f"[{op}] the offset of item {number} must be a position, got {offset}.")
    return Document(tokens, int(offset))


def _pieces(tokens: np.ndarray, length: int) -> Iterator[Document]:
    """Each piece starts with the last token of the one before, so that no target is lost."""
    starts = range(0, max(len(tokens) - 1, 1), length - 1)
    return (Document(tokens[start : start + length], 0) for start in starts)


class Fitted(NamedTuple):
    """Documents that each fit a row, and what it took.

    Attributes:
        documents: The documents, with the pieces of a long text among them.
        empty: How many items had no tokens.
        long_prompts: How many were dropped, since the prompt alone fills a row.
        split: How many had no prompt, and were split into pieces.
        cut: How many were cut short, since the rest would lack its prompt.
        lost_targets: The targets of those that were dropped or cut.
    """

    documents: list[Document]
    empty: int
    long_prompts: int
    split: int
    cut: int
    lost_targets: int

    @classmethod
    def of(cls, op: str, dataset: Any, length: int) -> "Fitted":
        items = [read_item(op, number, dataset[number]) for number in range(len(dataset))]
        documents: list[Document] = []
        empty = long_prompts = split = cut = lost = 0
        for tokens, offset in items:
            if not len(tokens):
                empty += 1
            elif len(tokens) <= length:
                documents.append(Document(tokens, offset))
            elif offset <= 1:
                documents += _pieces(tokens, length)
                split += 1
            elif offset < length:
                documents.append(Document(tokens[:length], offset))
                cut, lost = cut + 1, lost + len(tokens) - length
            else:
                long_prompts, lost = long_prompts + 1, lost + max(len(tokens) - offset, 0)
        return cls(documents, empty, long_prompts, split, cut, lost)

    def losses(self, length: int) -> list[str]:
        """A sentence for each way in which data was left out."""
        counts = {
            "empty documents are skipped": self.empty,
            f"documents are dropped, as their prompts fill a row of {length}": self.long_prompts,
            f"documents with a prompt are cut to {length} tokens": self.cut,
        }
        return [f"{count} {what}" for what, count in counts.items() if count]
