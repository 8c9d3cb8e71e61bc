"""A model as it was before its adapters were added."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.nn as nn

# The names under which the adapters of mlx-lm and mlx-vlm hold the layers that they adapt.
_BASES = ("linear", "embedding", "original_layer")


def _adapters(node: Any) -> Iterator[tuple[Any, Any, nn.Module, nn.Module]]:
    """The holder of each adapter, its key there, the adapter and the layer that it adapts."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, nn.Module) and not {"lora_a", "A"}.isdisjoint(child):
            yield from ((node, key, child, child[name]) for name in _BASES if name in child)
        if isinstance(child, dict | list):
            yield from _adapters(child)


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[nn.Module]:
    """Inside it, the model has the layers that its LoRA or DoRA layers were added to.

    That makes it the reference model of DPO or GRPO, with no copy of a weight. Results may be
    evaluated afterwards.

    Args:
        model: An mlx-lm model, patched or not.

    Yields:
        The same model.

    Example:
        >>> import mlx.nn as nn
        >>> from mlx_lm.tuner.lora import LoRALinear
        >>> model = nn.Sequential(LoRALinear.from_base(nn.Linear(4, 4)))
        >>> with mlx_ops.lm.without_adapters(model):
        ...     print(type(model.layers[0]).__name__)
        Linear
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"[lm.without_adapters] model must be an nn.Module, got {type(model).__name__}."
        )
    found = [*_adapters(model)]
    for holder, key, _, base in found:
        holder[key] = base
    try:
        yield model
    finally:
        for holder, key, adapter, _ in found:
            holder[key] = adapter
