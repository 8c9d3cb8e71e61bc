"""Makes the tokenized data sets of `lora` fit its rows, and says what that does to them."""

from typing import Any

from mlx_ops.lm.cli.data import DataError
from mlx_ops.lm.packing.batches import row_count, row_length
from mlx_ops.lm.packing.documents import Fitted

_ADVICE = "Raise --max-seq-length."
_MAX_SCANNED = 20_000  # items, which take some seconds to tokenize
_PADDING = 32  # the most that mlx-lm adds to a row


def for_packing(dataset: Any, name: str, args: Any, steps: int) -> tuple[Any, str]:
    """The documents, and a line about them. `steps` is 0 unless they are trained on."""
    length, size = args.max_seq_length, args.batch_size
    fitted = Fitted.of("lora", dataset, length)
    if not fitted.documents:
        raise DataError(f"every prompt of the {name} set fills a row of {length}. {_ADVICE}")
    rows = row_count(fitted.documents, size, length)
    facts = [f"packed {len(dataset)} {name} documents into {rows} rows"]
    if steps:
        facts.append(
            f"{steps} steps make {steps / -(-rows // size):.3g} passes, "
            f"and would make {steps * size / len(dataset):.3g} without --pack"
        )
    facts += [f"{fitted.split} long documents are split"] * bool(fitted.split)
    facts += [*fitted.losses(length), f"{fitted.lost_targets} tokens are lost"]
    return fitted.documents, "; ".join(facts)


def without_long_prompts(dataset: Any, name: str, args: Any) -> tuple[Any, str]:
    """The rows that keep a target when they are cut to length, and a line about any others."""
    length, size = args.max_seq_length, args.batch_size
    items = [dataset[number] for number in range(len(dataset))]
    kept = [(tokens, offset) for tokens, offset in items if offset < length]
    if len(kept) == len(items):
        return dataset, ""
    dropped = f"{len(items) - len(kept)} of {len(items)} {name} rows have a prompt that fills "
    dropped += f"{length} tokens"
    if len(kept) < size:
        raise DataError(f"{dropped}, which leaves less than a batch of {size}. {_ADVICE}")
    return kept, f"{dropped}, and are dropped"


def longest_row(datasets: list[Any], args: Any) -> int:
    """The most tokens in a row of any batch. A large data set is taken to fill its rows."""
    most: int = args.max_seq_length
    if sum(map(len, datasets)) > _MAX_SCANNED:
        return most
    lengths = [[len(each[number][0]) for number in range(len(each))] for each in datasets]
    if args.pack:
        return max(row_length(each, args.batch_size, most) for each in lengths)
    return min(max(map(max, lengths)) + _PADDING, most)
