"""Reads the data files of `lora` as people save them."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_lm.tuner import datasets

Row = dict[str, Any]
Fields = tuple[str, ...]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}


class DataError(ValueError):
    """A data file is of no use. The message names the file, the line and the cause."""


def _is_empty(row: Row, fields: Fields) -> bool:
    """Whether it has nothing to learn. An empty completion of a prompt is something."""
    values = [row[field] for field in fields]
    return not any(v.strip() if isinstance(v, str) else v for v in values)


def _formats(config: Any) -> tuple[Fields, Fields, Fields]:
    """The fields of mlx-lm's formats, in its order of preference."""
    prompt, completion, text = (
        getattr(config, f"{name}_feature", name) for name in ("prompt", "completion", "text")
    )
    return (prompt, completion), (getattr(config, "chat_feature", "messages"),), (text,)


def _message(message: Any) -> dict[str, Any]:
    """A turn of a chat, with a `role` and its `content`. ShareGPT calls them `from` and `value`."""
    if isinstance(message, dict) and "role" not in message and {"from", "value"} <= message.keys():
        if (role := _SHAREGPT_ROLES.get(str(message["from"]))) is None:
            raise ValueError(f"a turn is from {message['from']!r}, not one of {[*_SHAREGPT_ROLES]}")
        message = {"role": role, "content": message["value"]}
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"each message must have a 'role' and a 'content', got {message!r:.60}")
    if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
        raise ValueError(f"a message's 'content' must be text, got {message!r:.60}")
    return message


def _as_chat(row: Row, config: Any) -> Row:
    """A row that holds messages in another way, as one of mlx-lm's chats. Others are unchanged."""
    pair, (chat,), _ = _formats(config)
    prompt, completion = (row.get(field) for field in pair)
    if chat not in row and "conversations" in row:
        return row | {chat: row["conversations"]}
    if None in (prompt, completion) or list not in (type(prompt), type(completion)):
        return row
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    if not isinstance(prompt, list) or not isinstance(completion, list):
        return row
    if len(completion) > 1 and getattr(config, "mask_prompt", False):
        raise ValueError(f"--mask-prompt trains on one message, and {pair[1]!r} has several")
    others = {field: value for field, value in row.items() if field not in pair}
    return others | {chat: prompt + completion if completion else []}


def _fields(row: Row, formats: Sequence[Fields]) -> Fields | None:
    """The format that a row has values for, or None if it has only nulls."""
    if not (present := [fields for fields in formats if row.keys() >= set(fields)]):
        raise ValueError(f"it needs the fields of one of {formats}, and has {tuple(row)}")
    filled = [fields for fields in present if row[fields[-1]] is not None]
    return min(filled, key=lambda fields: row[fields[0]] is None, default=None)


def _checked(row: Row, fields: Fields, chat: str) -> Row:
    """The row with only these fields and any tools, since mlx-lm chooses a format by the keys."""
    for field in fields:
        if not isinstance(row[field], kind := list if field == chat else str):
            raise ValueError(f"{field!r} must be a {kind.__name__}, got {row[field]!r:.40}")
    row = {field: row[field] for field in (*fields, "tools") if field in row}
    if chat in row:
        row[chat] = [*map(_message, row[chat])]
    try:
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ValueError(f"it has {half!a}, which is half of a surrogate pair") from None
    return row


def _read_row(line: str, expected: Fields | None, config: Any) -> tuple[Row | None, Fields | None]:
    """A line's row, or None if it is empty, and the file's format if that is known by now."""
    if not isinstance(row := json.loads(line), dict):
        raise ValueError(f"it must be one JSON object, got a {type(row).__name__}")
    row, formats = _as_chat(row, config), _formats(config)
    if expected and not any(row.keys() >= set(fields) for fields in formats):
        missing = next(field for field in expected if field not in row)
        raise ValueError(f"it lacks the field {missing!r}, which the first row has")
    if (fields := _fields(row, [expected, *formats] if expected else formats)) is None:
        return None, expected
    if expected not in (None, fields):
        raise ValueError(f"it has {fields}, where the first row has {expected}")
    row = _checked(row, fields, formats[1][0])
    return None if _is_empty(row, fields) else row, fields


def _rows(path: Path, config: Any) -> list[Row]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error}). Save it as that.") from None
    rows, empty = [], 0
    fields: Fields | None = None
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row, fields = _read_row(line, fields, config)
        except json.JSONDecodeError as error:
            problem = f"each line must be one JSON object ({error.msg} at column {error.colno})"
            raise DataError(f"{path}, line {number}: {problem}.") from None
        except ValueError as error:
            raise DataError(f"{path}, line {number}: {error}.") from None
        if row is None:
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
