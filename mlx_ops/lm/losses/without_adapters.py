"""A model as it was before its adapters were added."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.nn as nn

from mlx_ops.lm.losses.arguments import WITHOUT_ADAPTERS
from mlx_ops.ops.layers import stock_class
from mlx_ops.patching.copies import copied, modules_of
from mlx_ops.patching.model_patch import check_model

_OP = "lm.without_adapters"

# The names under which the adapters of mlx-lm and mlx-vlm hold the layers that they adapt.
_BASES = ("linear", "embedding", "original_layer")


def _base(node: Any) -> Any:
    """The layer that `node` adapts, or None if it is no adapter."""
    if not isinstance(node, nn.Module) or ("lora_a" not in node and "A" not in node):
        return None
    return next((node[name] for name in _BASES if name in node), None)


def _rounds(node: Any) -> int:
    """How many adapters are stacked on one layer. A later one goes inside an earlier one."""
    return 0 if (base := _base(node)) is None else 1 + _rounds(base)


def _latest_adapters(model: nn.Module) -> list[nn.Module]:
    adapters = [each for each in modules_of(model)[1:] if _base(each) is not None]
    latest = [each for each in adapters if _rounds(each) == 1]
    if len(adapters) != len(latest) * max(map(_rounds, adapters), default=0):
        raise ValueError(
            f"[{_OP}] adapters were added more than once, to different layers, so the latest "
            "cannot be told from the earlier ones. Fuse the earlier ones first."
        )
    return latest


def _write_back(original: Any, copy: Any) -> Any:
    """`original`, with all that has happened to the copy of it that lacks adapters."""
    if _rounds(original) == 1:
        return original
    is_same_kind = stock_class(type(copy)) is stock_class(type(original))
    if copy is original or not is_same_kind or not isinstance(copy, dict | list):
        return copy
    for key in copy.keys() & original.keys() if isinstance(copy, dict) else range(len(copy)):
        original[key] = _write_back(original[key], copy[key])
    if isinstance(original, nn.Module):
        vars(original).update(vars(copy))
        object.__setattr__(original, "__class__", type(copy))
    return original


class _Marker(nn.Module):
    """Shows that a model is without its adapters, and whether its mode has been set since."""

    def __init__(self) -> None:
        super().__init__()
        self._training: Any = None


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[nn.Module]:
    """Inside it, the model has the layers that its latest LoRA or DoRA layers were added to.

    That makes it the reference model of DPO or GRPO, with no copy of a weight. Results may be
    evaluated or differentiated afterwards.

    Args:
        model: An mlx-lm model, patched or not. If it has no adapters, there is a warning.

    Yields:
        The same model.

    Raises:
        ValueError: Adapters were added more than once, and not to the same layers.

    Example:
        >>> import mlx.nn as nn
        >>> from mlx_lm.tuner.lora import LoRALinear
        >>> model = nn.Sequential(LoRALinear.from_base(nn.Linear(4, 4)))
        >>> with mlx_ops.lm.without_adapters(model):
        ...     print(type(model.layers[0]).__name__)
        Linear
    """
    check_model(_OP, model)
    if WITHOUT_ADAPTERS in model:
        yield model
        return
    if not (latest := {id(each): _base(each) for each in _latest_adapters(model)}):
        warnings.warn(f"[{_OP}] the model has no adapters, so it stays as it is.", stacklevel=3)
    # Gradient checkpointing runs a layer again after this block has ended. So the model gets copies
    # of its layers, which stay without adapters for good.
    children = dict(model)
    dict.update(model, copied(children, lambda node: latest.get(id(node))))
    model[WITHOUT_ADAPTERS] = _Marker()
    try:
        yield model
    finally:
        mode = model.pop(WITHOUT_ADAPTERS).training
        dict.update(model, _write_back(children, dict(model)))
        if mode is not None:
            model.train(mode)
