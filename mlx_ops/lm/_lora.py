"""mlx-lm's LoRA layers: the update on our kernels, and their form as the head of a loss."""

from typing import Any

import mlx.core as mx

from mlx_ops.lm._stock import find
from mlx_ops.lm._trial import in_trial
from mlx_ops.ops.linear_losses.heads import READERS, Head, read_module
from mlx_ops.ops.lora import low_rank
from mlx_ops.runtime.backends import context_of

# Fewer rows, as in decoding, would leave most of the GPU idle in our kernels.
LEAST_ROWS = 128
LIMITS = f"our kernels take float32 adapters of rank {low_rank.LARGEST_RANK} or less"

StockLoRALinear: Any = find("mlx_lm.tuner.lora.LoRALinear")
_LoRAEmbedding: Any = find("mlx_lm.tuner.lora.LoRAEmbedding")


def suits(layer: Any) -> bool:
    """Whether the kernels take a layer's adapter."""
    a, b = layer.get("lora_a"), layer.get("lora_b")
    if not isinstance(a, mx.array) or not isinstance(b, mx.array):
        return False
    return a.dtype == b.dtype == mx.float32 and len(b) <= low_rank.LARGEST_RANK


class LoRALinear(StockLoRALinear):
    def __call__(self, x: mx.array) -> mx.array:
        few = x.size < LEAST_ROWS * x.shape[-1] and not in_trial.get()
        if few or not isinstance(self.scale, int | float):
            result: mx.array = super().__call__(x)
            return result
        context, a, b = context_of(None), self.lora_a, self.lora_b
        y, kept = self.linear(x), self.dropout(x)
        if low_rank.suits(context, y, kept, a, b):
            return low_rank.add_low_rank(context, y, kept, a, b, self.scale)
        result = y + (self.scale * (kept @ a @ b)).astype(x.dtype)
        return result


def _as_head(layer: Any) -> Head | None:
    """The head inside a LoRA layer, plus the product of the features `low_rank` and `lora`."""
    if "embedding" in layer:  # Used as a linear layer, an embedding applies its factors in reverse.
        base, down, up, name = layer.embedding, layer.lora_b.T, layer.lora_a, "lora_a"
    else:
        base, down, up, name = layer.linear, layer.lora_a, layer.lora_b.T, "lora_b"
    if (head := read_module(base)) is None or head.trained is None or "lora" in head.arrays:
        return None
    return head._replace(
        arrays=head.arrays | {"lora": up},
        trained=head.trained | ({"lora"} if name in layer.trainable_parameters() else set()),
        features=lambda x: {"hidden": x, "low_rank": layer.scale * (layer.dropout(x) @ down)},
    )


READERS.update(dict.fromkeys((StockLoRALinear, _LoRAEmbedding, LoRALinear), _as_head))
