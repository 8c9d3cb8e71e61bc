"""The parts of a patch that `compare --save` found slower than stock on this device."""

import warnings
from collections.abc import Collection

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_ops.runtime import backends, tuning_file
from mlx_ops.runtime.tuning_file import Entries, Entry

_KEY = "lm.patch"


def name_of(model: nn.Module) -> str:
    return str(getattr(model, "model_type", type(model).__name__))


def _bucket(model: nn.Module) -> str:
    """What wins depends on a model's architecture and size, but not on its adapters."""
    arrays = dict(tree_flatten(model.parameters()))
    own = (a for name, a in arrays.items() if name.split(".")[-1] not in ("lora_a", "lora_b", "m"))
    return f"{name_of(model)} of {sum(array.nbytes for array in own)} bytes"


def losing_parts(model: nn.Module) -> list[str]:
    """The parts that lost with this version of MLX. Those of another version get a warning."""
    entries = tuning_file.stored(mx.default_device().type).get(_KEY, [])
    bucket = _bucket(model) if entries else ""
    found = {entry.mlx: entry.choices[bucket] for entry in entries if bucket in entry.choices}
    if backends.MLX_VERSION not in found and any(found.values()):
        warnings.warn(
            "[mlx_ops] what compare --save found for this model was for another version of MLX, "
            "so no part is left out. Run it again.",
            stacklevel=1,
        )
    parts: list[str] = found.get(backends.MLX_VERSION, [])
    return parts


def save(model: nn.Module, parts: Collection[str]) -> None:
    def change(entries: Entries) -> None:
        versions = {entry.mlx: entry for entry in entries.get(_KEY, [])}
        entry = versions.pop(backends.MLX_VERSION, Entry(None, backends.MLX_VERSION, {}, []))
        entry.choices[_bucket(model)] = sorted(parts)
        entries[_KEY] = [entry, *versions.values()]

    tuning_file.update(mx.default_device().type, change)
