"""The file of a benchmark's results. It is saved after each case, so that a run can be resumed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.tables import Result
from mlx_ops.runtime.files import replace

Key = tuple[Any, ...]


def key_of(result: Result) -> Key:
    return result["group"], result["name"], tuple(result["shape"]), result["dtype"]


class Record:
    """The results of one device and set of versions. Each names the commit that it measured.

    Args:
        path: The file, which may hold earlier results.
        header: The `command` and the `environment`.
        order: The keys of the cases, in the order in which the file lists them.
    """

    def __init__(self, path: Path, header: Result, order: Sequence[Key]) -> None:
        earlier = json.loads(path.read_text()) if path.exists() else header | {"results": []}
        if earlier["environment"] != header["environment"]:
            raise ValueError(
                f"{path} is from {earlier['environment']}, and this is {header['environment']}. "
                "Name another file, or delete that one."
            )
        self._path, self._header = path, header
        self._places = {key: place for place, key in enumerate(order)}
        self.results = {key_of(result): result for result in earlier["results"]}

    def has(self, key: Key, commit: str) -> bool:
        return key in self.results and self.results[key]["commit"] == commit

    def add(self, result: Result) -> None:
        self.results[key_of(result)] = result
        keys = sorted(self.results, key=lambda key: self._places.get(key, len(self._places)))
        text = json.dumps(self._header | {"results": [self.results[k] for k in keys]}, indent=1)
        replace(self._path, f"{text}\n".encode())
