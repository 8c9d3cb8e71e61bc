"""The loss for mlx-vlm's trainer."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_ops.lm.layers.examples import parameters_of
from mlx_ops.lm.losses.arguments import IGNORED, check_model, integers
from mlx_ops.lm.losses.predictions import predict
from mlx_ops.patching.copies import stock_of

_OP = "lm.vlm_loss"
_OF_THE_TEXT = ("input_ids", "attention_mask", "completion_mask", "labels")


def _field(batch: Any, name: str) -> mx.array:
    if not isinstance(batch, Mapping):
        raise TypeError(f"[{_OP}] batch must be a dict of arrays, got {type(batch).__name__}.")
    if batch.get(name) is None:
        raise ValueError(f"[{_OP}] the batch has no {name}.")
    array = integers(_OP, name, batch[name]) if name == "input_ids" else mx.array(batch[name])
    if array.ndim != 2 or array.shape[1] < 2 or array.shape != mx.array(batch["input_ids"]).shape:
        raise ValueError(
            f"[{_OP}] {name} must have the shape (B, T) of the tokens, with T of at least 2, "
            f"got {array.shape}."
        )
    return array


def _completions(batch: Mapping[str, Any], ids: mx.array, assistant_id: int | None) -> mx.array:
    """Without a mask in the batch, a completion is all that follows the first `assistant_id`."""
    if "completion_mask" in batch or assistant_id is None:
        return _field(batch, "completion_mask").astype(mx.bool_)
    return mx.cumsum(mx.equal(ids, assistant_id).astype(mx.int32), 1, inclusive=False) > 0


def vlm_loss(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    train_on_completions: bool = False,
    assistant_id: int | None = 77091,
    mtp_loss_weight: float = 0.0,
) -> tuple[mx.array, dict[str, mx.array]]:
    """mlx-vlm's `vlm_sft_loss` without the array of logits, for its trainer's `loss_fn`.

    It needs no `patch`. A placeholder for an image whose id is no class of the head is no target.

    Args:
        model: A whole model of mlx-vlm, with its vision tower.
        batch: As from `collate_vlm_batch`: `input_ids`, `attention_mask`, any `completion_mask`,
            and the model's other inputs, such as `pixel_values`.
        train_on_completions: Count only the targets in each row's completion.
        assistant_id: The token after which a completion starts, if the batch has no mask for that.
        mtp_loss_weight: It must be 0, since a head for multi-token prediction makes its own logits.

    Returns:
        The mean loss, and the metrics of `vlm_sft_loss`. `token_accuracy` would need all the
        logits, and is not among them.

    Example:
        >>> from mlx_vlm.models import gemma3
        >>> text = gemma3.TextConfig("gemma3", 32, 2, 64, num_attention_heads=4, vocab_size=100)
        >>> vision = gemma3.VisionConfig("siglip_vision_model", 1, 16, 16, 2, 14)
        >>> model = gemma3.Model(gemma3.ModelConfig(text, vision, "gemma3"))
        >>> ids = mx.array([[5, 6, 7, 0]])
        >>> batch = {"input_ids": ids, "attention_mask": ids > 0}
        >>> mean, metrics = mlx_ops.lm.vlm_loss(model, batch)
        >>> mean.shape, metrics["num_tokens"].item()
        ((), 2)
    """
    from mlx_vlm.trainer.vlm.cross_entropy import runtime  # mlx-vlm is optional.

    check_model(_OP, model)
    if mtp_loss_weight:
        raise ValueError(
            f"[{_OP}] mtp_loss_weight must be 0, got {mtp_loss_weight}. Take mlx-vlm's own loss."
        )
    ids, mask = _field(batch, "input_ids"), _field(batch, "attention_mask")
    counts = mask.astype(mx.bool_)
    if train_on_completions:
        counts = counts & _completions(batch, ids, assistant_id)

    # mlx-vlm passes the pixels and the mask by position, and its models name them in several ways.
    inputs = {name: value for name, value in batch.items() if name not in _OF_THE_TEXT}
    padding = mask[:, :-1] if runtime.model_uses_padding_mask(model) else None
    names = (each.name for each in parameters_of(stock_of(model)))
    inputs |= zip(names, (inputs.pop("pixel_values", None), padding), strict=False)
    found, targets = predict(model, ids[:, :-1], None, **inputs), ids[:, 1:].astype(mx.int64)
    if found.rows.shape[:-1] != targets.shape:
        raise ValueError(
            f"[{_OP}] this model makes predictions of shape {found.rows.shape[:-1]} for targets of "
            f"shape {targets.shape}, so it has added tokens of its own."
        )
    counts = counts[:, 1:] & (targets >= 0) & (targets < found.classes)
    mean, count = found.mean_loss(mx.where(counts, targets, IGNORED)), counts.sum()
    metrics = runtime.vlm_batch_metrics({"input_ids": ids, "attention_mask": mask}, model)
    return mean, {"weight": count, "num_tokens": count, "nll": mean, **metrics}
