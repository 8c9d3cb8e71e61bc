"""Finds kernel text in `mlx_ops/kernels/`, and joins it for each GPU's compiler."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[1] / "kernels"


def include_lines(names: Sequence[str]) -> str:
    """Directives for NVRTC, which reads the files itself. MLX then has less to hash each call."""
    return "".join(f'#include "{(KERNELS / name).as_posix()}"\n' for name in names)


def _lines(path: Path, seen: set[Path]) -> Iterator[str]:
    if path in seen:
        return
    seen.add(path)
    for line in path.read_text("ascii").splitlines():
        code = line.partition("//")[0].strip()
        if code.startswith('#include "'):
            yield from _lines((path.parent / code.split('"')[1]).resolve(), seen)
        elif code and code != "#pragma once":
            yield code + "\n"


@cache
def expanded(names: tuple[str, ...]) -> str:
    """The files and all that they include, once each and without comments.

    Metal's run-time compiler cannot be relied on to find files.
    """
    seen: set[Path] = set()
    return "".join(line for name in names for line in _lines(KERNELS / name, seen))


def digest(names: tuple[str, ...], *more: object) -> str:
    """A hash of the files' code and of `more`. An edit to a comment does not change it."""
    return hashlib.sha256(f"{expanded(names)}{more}".encode()).hexdigest()[:16]
