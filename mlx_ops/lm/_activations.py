"""Gated activations in patched models, where ours keep less for the backward pass."""

import mlx.core as mx
from mlx_lm.models import activations, gemma3_text

import mlx_ops
from mlx_ops.runtime.internals import may_be_transformed

# A smaller call, as in decoding, is bound by the host, where MLX's own is the cheapest.
LEAST_ELEMENTS = 1 << 18


def swiglu(gate: mx.array, x: mx.array) -> mx.array:
    """mlx-lm's is one kernel too, so ours gains only where a gradient may follow."""
    ours = gate.size >= LEAST_ELEMENTS and may_be_transformed()
    result: mx.array = (mlx_ops.swiglu if ours else activations.swiglu)(gate, x)
    return result


class Gemma3MLP(gemma3_text.MLP):
    def __call__(self, x: mx.array) -> mx.array:
        result: mx.array = self.down_proj(mlx_ops.geglu(self.gate_proj(x), self.up_proj(x)))
        return result
