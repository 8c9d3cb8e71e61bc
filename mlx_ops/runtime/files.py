"""Writes the files that several processes share: compiled kernels and the tuning file."""

import os
from pathlib import Path

from filelock import FileLock


def locked(path: Path) -> FileLock:
    """A lock that writers of `path` take in turn. Readers need none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path}.lock")


def replace(path: Path, data: bytes) -> None:
    """Write a file in one step, so that no reader meets half of it. Hold the lock meanwhile."""
    draft = Path(f"{path}.draft")
    draft.write_bytes(data)
    os.replace(draft, path)
