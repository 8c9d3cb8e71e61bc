"""The choices that `python -m mlx_ops tune` has made for this device, and the file that holds them.

A family is a kind of op in one type, and has a choice for some of its classes of shape. A class
without one runs as it does untuned.
"""

import hashlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
from platformdirs import user_cache_path

from mlx_ops.runtime import source
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, Function

Choices = Mapping[str, Mapping[str, Any]]

FORMAT = 1
BUILTIN, KERNEL = "mlx", "ours"

LENGTHS = tuple(1 << power for power in range(6, 19))  # the longest row of each class
LARGE = 1 << 22  # elements, from which a call is no longer mostly the host's time

_trials: list[Choices] = []


def length_class(length: int) -> int:
    return min(max(1 << (length - 1).bit_length(), LENGTHS[0]), LENGTHS[-1])


def size_class(x: mx.array) -> str:
    return "small" if x.size < LARGE else "large"


def row_class(x: mx.array) -> str:
    return f"{length_class(x.shape[-1])} {size_class(x)}"


def width_class(key: int, value: int) -> str:
    return f"{key} {value}"


def family_name(kind: str, dtype: mx.Dtype | int) -> str:
    """Launch configs go by the size of an element, and MLX's kernels by its type."""
    return (
        f"{kind}, {8 * dtype}-bit"
        if isinstance(dtype, int)
        else f"{kind}, {str(dtype).rpartition('.')[2]}"
    )


def family(context: Context, kind: str, dtype: mx.Dtype | int) -> Mapping[str, Any]:
    """The choice for each tuned class of a family."""
    if not context.has_kernels():
        return {}
    choices = _trials[-1] if _trials else stored(context.stream.device.type)
    return choices.get(family_name(kind, dtype), {}) if choices else {}


def or_builtin(
    context: Context,
    kind: str,
    dtype: mx.Dtype,
    ours: Function,
    builtin: Callable[[mx.array], mx.array],
    classify: Callable[[mx.array], str],
) -> Function:
    """`ours`, except on the classes of one array where MLX's own kernel was found faster."""
    classes = {name for name, choice in family(context, kind, dtype).items() if choice == BUILTIN}

    def either(arrays: Arrays) -> Arrays:
        x = arrays[0]
        return [builtin(x)] if x.ndim and classify(x) in classes else ours(arrays)

    return either if classes else ours


@contextmanager
def trying(choices: Choices) -> Iterator[None]:
    """Put these in place of the stored choices. Plans hold on to choices, so they are dropped."""
    _trials.append(choices)
    cached.cache_clear()
    try:
        yield
    finally:
        _trials.pop()
        cached.cache_clear()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _checksum(choices: Any) -> str:
    return _digest(json.dumps(choices, sort_keys=True).encode())


def _identity(device: mx.DeviceType) -> dict[str, str]:
    """What a choice holds for."""
    return {
        "device": re.sub(r"\W+", "_", str(mx.device_info(device)["device_name"])),
        "mlx": version("mlx"),
        "kernels": _digest(
            b"".join(file.read_bytes() for file in sorted(source.KERNELS.rglob("*.h")))
        ),
    }


def folder() -> Path:
    return user_cache_path("mlx_ops") / "tuning"


def path(device: mx.DeviceType) -> Path:
    return folder() / f"{'-'.join(_identity(device).values())}.json"


def save(device: mx.DeviceType, choices: Choices) -> Path:
    """Replace the file in one step, so that a reader or another writer never meets half of it."""
    record = {
        "format": FORMAT,
        **_identity(device),
        "checksum": _checksum(choices),
        "choices": choices,
    }
    folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder()) as scratch:
        (draft := Path(scratch, "draft")).write_text(json.dumps(record, indent=1) + "\n")
        os.replace(draft, path(device))
    stored.cache_clear()
    cached.cache_clear()
    return path(device)


def _read(device: mx.DeviceType) -> Choices | str:
    """The stored choices, or else what is wrong with their file."""
    stale = "is for another version of MLX or of mlx_ops"
    if not any(folder().glob("*.json")):
        return {}
    identity = _identity(device)
    try:
        record = json.loads(path(device).read_bytes())
        if record["format"] > FORMAT:
            return "is from a newer release of mlx_ops"
        if record["checksum"] != _checksum(record["choices"]):
            return "is damaged"
        return record["choices"] if identity.items() <= record.items() else stale
    except FileNotFoundError:
        return stale if any(folder().glob(f"{identity['device']}-*.json")) else {}
    except (ValueError, TypeError, KeyError):
        return "is damaged"


@cache
def stored(device: mx.DeviceType) -> Choices:
    """The choices for a device, read once in a process."""
    try:
        found = _read(device)
    except OSError as error:
        found = f"cannot be read ({error.strerror})"
    if not isinstance(found, str):
        return found
    warnings.warn(
        f"[mlx_ops] the tuning file in {folder()} {found}, so the defaults are in use. "
        "Run python -m mlx_ops tune again, or delete it.",
        stacklevel=1,
    )
    return {}
