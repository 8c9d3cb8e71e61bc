"""Reads the data files of `lora` as people save them."""

import json
import sys
from pathlib import Path
from typing import Any

from mlx_lm.tuner import datasets


class DataError(ValueError):
    """A data file is of no use. The message names the file, the line and the cause."""


def _is_empty(row: dict[str, Any], fields: tuple[str, ...]) -> bool:
    """Whether it has nothing to learn. An empty completion of a prompt is something."""
    values = [row[field] for field in fields]
    return values[-1] is None or not any(v.strip() if isinstance(v, str) else v for v in values)


def _fields(row: dict[str, Any], config: Any) -> tuple[str, ...]:
    """The fields that mlx-lm reads from a file that starts with this row."""
    prompt, completion, text = (
        getattr(config, f"{name}_feature", name) for name in ("prompt", "completion", "text")
    )
    formats = ((prompt, completion), (getattr(config, "chat_feature", "messages"),), (text,))
    if found := next((fields for fields in formats if row.keys() >= set(fields)), None):
        return found
    raise ValueError(f"it needs the fields of one of {formats}, and has {tuple(row)}")


def _check(row: Any, fields: tuple[str, ...], chat: str) -> None:
    if missing := [field for field in fields if field not in row]:
        raise ValueError(f"it lacks the field {missing[0]!r}, which the first row has")
    for field in fields:
        kinds = (list,) if field == chat else (str,) if len(fields) == 1 else (str, list)
        if not isinstance(row[field], kinds) and row[fields[-1]] is not None:
            raise ValueError(f"{field!r} must be a {kinds[0].__name__}, got {row[field]!r:.40}")


def _rows(path: Path, config: Any) -> list[dict[str, Any]]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error}). Save it as that.") from None
    rows, empty = [], 0
    fields: tuple[str, ...] = ()
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            if not isinstance(row := json.loads(line), dict):
                raise ValueError(f"it must be one JSON object, got a {type(row).__name__}")
            fields = fields or _fields(row, config)
            _check(row, fields, getattr(config, "chat_feature", "messages"))
        except json.JSONDecodeError as error:
            problem = f"each line must be one JSON object ({error.msg} at column {error.colno})"
            raise DataError(f"{path}, line {number}: {problem}.") from None
        except ValueError as error:
            raise DataError(f"{path}, line {number}: {error}.") from None
        if _is_empty(row, fields):
            empty += 1
        else:
            rows.append(row)
    if empty:
        print(f"mlx_ops: skipped {empty} empty rows of {path}", file=sys.stderr)
    return rows


def load_local_dataset(folder: Path, tokenizer: Any, config: Any) -> tuple[Any, ...]:
    """mlx-lm's function of this name: the training, validation and test sets of a folder."""
    paths = [folder / f"{name}.jsonl" for name in ("train", "valid", "test")]
    splits = [_rows(path, config) if path.exists() else [] for path in paths]
    return tuple(
        datasets.create_dataset(rows, tokenizer, config) if rows else [] for rows in splits
    )
