"""The parts of a patch that `compare --save` found slower than stock on this device."""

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
    entries = tuning_file.stored(mx.default_device().type).get(_KEY)
    return entries[0].choices.get(_bucket(model), []) if entries else []


def save(model: nn.Module, parts: Collection[str]) -> None:
    def change(entries: Entries) -> None:
        choices = entries[_KEY][0].choices if entries.get(_KEY) else {}
        choices[_bucket(model)] = sorted(parts)
        entries[_KEY] = [Entry(None, backends.MLX_VERSION, choices, [])]

    tuning_file.update(mx.default_device().type, change)
