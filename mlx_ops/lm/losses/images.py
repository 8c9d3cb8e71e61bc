"""Sees that an mlx-vlm language model is told all that it needs to know of an image."""

import inspect
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_ops.lm.losses.arguments import on_host
from mlx_ops.patching.copies import has_positions_for, stock_of

_GIVE_POSITIONS = {"position_ids", "image_grid_thw", "video_grid_thw"}
_DEEP_FEATURES = "deepstack_visual_embeds"


def _missing(model: Any, tokens: mx.array, inputs: dict[str, Any]) -> str | None:
    if _GIVE_POSITIONS.isdisjoint(inputs) and not has_positions_for(model, tokens):
        return "position_ids"
    takes_features = _DEEP_FEATURES in inspect.signature(stock_of(model).__call__).parameters
    return _DEEP_FEATURES if takes_features and _DEEP_FEATURES not in inputs else None


def check_image_inputs(op: str, model: Any, tokens: mx.array, inputs: dict[str, Any]) -> None:
    """Models such as Qwen's take more of an image than its embeddings, and say nothing without."""
    if inputs.get("inputs_embeds") is None or not hasattr(model, "get_rope_index"):
        return
    config = getattr(model, "config", None)
    ids = [int(getattr(config, f"{kind}_token_id", None) or -1) for kind in ("image", "video")]
    if (name := _missing(model, tokens, inputs)) is None:
        return
    if (known := on_host(tokens)) is None or np.isin(known[0], ids).any():
        raise ValueError(
            f"[{op}] this language model needs an image's {name} too. Pass the whole model, with "
            "pixel_values and its other inputs."
        )
