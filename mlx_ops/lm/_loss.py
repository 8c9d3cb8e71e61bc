"""The training loss for mlx-lm models."""

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import gemma2, gemma3, gemma3_text, llama, qwen2, qwen3

import mlx_ops
from mlx_ops.lm import _gemma2
from mlx_ops.ops import checks as check
from mlx_ops.ops.losses.heads import is_head
from mlx_ops.ops.losses.rows import signed_indices

_PADDING = -100


class Parts(NamedTuple):
    """A model whose logits are `softcap(head(body(tokens)), cap)`."""

    body: nn.Module
    head: nn.Module
    cap: float | None = None


def _parts(model: Any) -> Parts | None:
    # By exact type: a subclass, or another model of the same layout, may scale its logits.
    kind = type(model)
    if kind is gemma3.Model:
        return _parts(model.language_model)
    if kind in (gemma2.Model, _gemma2.Model):
        return Parts(model.model, model.model.embed_tokens, model.final_logit_softcapping)
    if kind is gemma3_text.Model:
        tied = model.tie_word_embeddings
    elif kind in (llama.Model, qwen2.Model, qwen3.Model):
        tied = model.args.tie_word_embeddings
    else:
        return None
    return Parts(model.model, model.model.embed_tokens if tied else model.lm_head)


def fused_head(model: nn.Module) -> Parts | None:
    """The model in parts, if its head can be tiled. One wrapped in LoRA cannot."""
    parts = _parts(model)
    return parts if parts is not None and is_head(parts.head) else None


def _as_array(name: str, value: Any) -> mx.array:
    if isinstance(value, list | tuple):
        try:
            value = np.array(value)
        except ValueError:
            raise ValueError(f"[lm.loss] the rows of {name} must have one length.") from None
    return check.real("lm.loss", name, value)


def loss(model: nn.Module, batch: mx.array, lengths: mx.array) -> tuple[mx.array, mx.array]:
    """mlx-lm's `default_loss` without the array of logits, for `train(..., loss=)` and `evaluate`.

    Llama, Qwen 2 and 3, and Gemma 2 and 3 go through `linear_cross_entropy`, patched or not.
    Any other model, or one with LoRA on its head, makes its own logits for `cross_entropy`.

    Args:
        model: An mlx-lm model.
        batch: Token ids, `(B, T)`. It and `lengths` may also be NumPy arrays or lists.
        lengths: `(B, 2)`: the first and last position in each sequence whose token is a target.

    Returns:
        The mean loss over those tokens, or 0 if there are none, and their number.
    """
    batch, lengths = _as_array("batch", batch), _as_array("lengths", lengths)
    if batch.ndim != 2 or lengths.shape != (len(batch), 2):
        raise ValueError(
            "[lm.loss] batch and lengths must have shapes (B, T) and (B, 2), "
            f"got {batch.shape} and {lengths.shape}."
        )
    if not mx.issubdtype(batch.dtype, mx.integer):
        raise TypeError(f"[lm.loss] batch must hold integers, got {batch.dtype}.")
    position = mx.arange(1, batch.shape[1])
    counted = (lengths[:, :1] <= position) & (position <= lengths[:, 1:])
    labels = signed_indices(batch[:, 1:], _PADDING).astype(mx.int64)
    inputs, targets = batch[:, :-1], mx.where(counted, labels, _PADDING)
    if (parts := fused_head(model)) is None:
        mean = mlx_ops.cross_entropy(
            model(inputs), targets, reduction="mean", ignore_index=_PADDING
        )
    else:
        mean = mlx_ops.linear_cross_entropy(
            parts.body(inputs),
            parts.head,
            targets,
            reduction="mean",
            softcap=parts.cap,
            ignore_index=_PADDING,
        )
    return mean, counted.sum()
