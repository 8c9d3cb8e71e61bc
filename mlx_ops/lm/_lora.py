"""mlx-lm's LoRA layer, with its update on our kernels."""

import mlx.core as mx
from mlx_lm.tuner import lora

from mlx_ops.ops.lora import low_rank
from mlx_ops.runtime.backends import context_of

# Fewer rows, as in decoding, would leave most of the GPU idle in our kernels.
LEAST_ROWS = 128


class LoRALinear(lora.LoRALinear):
    def __call__(self, x: mx.array) -> mx.array:
        if x.size < LEAST_ROWS * x.shape[-1] or not isinstance(self.scale, int | float):
            result: mx.array = super().__call__(x)
            return result
        context, a, b = context_of(None), self.lora_a, self.lora_b
        y, kept = self.linear(x), self.dropout(x)
        if low_rank.suits(context, y, kept, a, b):
            return low_rank.add_low_rank(context, y, kept, a, b, self.scale)
        result = y + (self.scale * (kept @ a @ b)).astype(x.dtype)
        return result
