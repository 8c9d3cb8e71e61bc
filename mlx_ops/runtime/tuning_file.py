"""The file in which `python -m mlx_ops tune` keeps its choices.

docs/reference/tuning.md has the format.
"""

import hashlib
import json
import re
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from platformdirs import user_cache_path

from mlx_ops.runtime import files

FORMAT = 2


class Entry(NamedTuple):
    """The choices for one kernel in one type.

    Attributes:
        kernel: A hash of the kernel's text when they were made. Format 1 had none for each kernel.
        mlx: The version of MLX when they were made.
        choices: The choice for each bucket of shapes in which the default was beaten.
        timed: The buckets that the latest run of the tuner has finished.
    """

    kernel: str | None
    mlx: str
    choices: dict[str, Any]
    timed: list[str]


# Each name has an entry for every version of its kernel that was tuned, the newest first.
Entries = dict[str, list[Entry]]


class NewerFormatError(ValueError):
    """The file was written by a later release, and must be left as it is."""


@cache
def earlier_digests() -> dict[str, list[str]]:
    """For the hash of a kernel's text, those of released texts whose choices still fit it."""
    found: dict[str, list[str]] = json.loads(Path(__file__).with_name("digests.json").read_bytes())
    return found


def folder() -> Path:
    return user_cache_path("mlx_ops") / "tuning"


def path(device: mx.DeviceType) -> Path:
    name = re.sub(r"\W+", "_", str(mx.device_info(device)["device_name"]))
    return folder() / f"{name}.json"


def _checksum(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def _parse(file: Path) -> Entries:
    """The entries of a file of either format. It raises ValueError if the file is of no use."""
    try:
        record = json.loads(file.read_bytes())
        if record["format"] > FORMAT:
            raise NewerFormatError("is from a newer release of mlx_ops")
        contents = record["choices" if record["format"] == 1 else "entries"]
        if record["checksum"] != _checksum(contents):
            raise ValueError
        if record["format"] == 1:
            return {name: [Entry(None, record["mlx"], dict(c), [])] for name, c in contents.items()}
        return {name: [Entry(**each) for each in entries] for name, entries in contents.items()}
    except NewerFormatError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError("is damaged") from None


def _read(device: mx.DeviceType) -> Entries:
    """The device's file or, until it has one, its files of format 1."""
    own, entries = path(device), Entries()
    try:
        found = [own] if own.exists() else list(folder().glob(f"{own.stem}-*.json"))
        found.sort(key=lambda file: file.stat().st_mtime, reverse=True)
    except OSError as error:
        _warn(own, f"cannot be read ({error.strerror})")
        return entries
    for file in found:
        try:
            for name, more in _parse(file).items():
                entries.setdefault(name, []).extend(more)
        except OSError as error:
            _warn(file, f"cannot be read ({error.strerror})")
        except ValueError as error:
            _warn(file, str(error))
    return entries


def _warn(file: Path, problem: str) -> None:
    warnings.warn(
        f"[mlx_ops] the tuning file {file} {problem}, so its choices are not in use.", stacklevel=1
    )


@cache
def stored(device: mx.DeviceType) -> Entries:
    """The entries of a device, read once in a process."""
    return _read(device)


def update(device: mx.DeviceType, change: Callable[[Entries], None]) -> None:
    """Read the file, change its entries and write it, all under a lock, so that no update is lost.

    Raises:
        NewerFormatError: The file is from a later release.
        OSError: It cannot be written.
    """
    with files.locked(file := path(device)):
        try:
            entries = _parse(file)
        except FileNotFoundError:
            entries = _read(device)
        except NewerFormatError:
            raise
        except ValueError:
            entries = {}
        change(entries)
        contents = {name: [entry._asdict() for entry in each] for name, each in entries.items()}
        record = {"format": FORMAT, "checksum": _checksum(contents), "entries": contents}
        files.replace(file, json.dumps(record, indent=1).encode() + b"\n")
    stored.cache_clear()
