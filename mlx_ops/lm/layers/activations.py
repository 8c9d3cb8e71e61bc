"""Gated activations in patched models, where ours keep less for the backward pass."""

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

import mlx_ops
from mlx_ops.patching import forward
from mlx_ops.patching.notes import Noted
from mlx_ops.runtime.backends import context_of, under, verified
from mlx_ops.runtime.pacing import paced


class Activated(NamedTuple):
    """The note on a gated activation's result. An adapter can make that again, not keep it."""

    function: str  # a key of `GATED_MAPS`
    gate: mx.array
    up: mx.array


@verified
def _activate(function: str, op: Callable[..., mx.array], gate: mx.array, x: mx.array) -> mx.array:
    hidden = paced(op(gate, x))
    if forward.current().decoding or (gate.shape, gate.dtype) != (x.shape, x.dtype):
        return hidden
    return Noted(hidden, Activated(function, copy(gate), copy(x)))


def _gains(gate: mx.array) -> bool:
    """mlx-lm's activation is one kernel too, so ours gains only where a gradient may follow."""
    return forward.is_training() and forward.is_large(gate)


def swiglu(stock: Callable[..., mx.array], gate: mx.array, x: mx.array) -> mx.array:
    if forward.current().decoding or not _gains(gate):
        return stock(gate, x)
    return _activate("silu", mlx_ops.swiglu, gate, x)


def geglu(stock: Callable[..., mx.array], gate: mx.array, x: mx.array) -> mx.array:
    return _activate("gelu_approx", mlx_ops.geglu, gate, x) if _gains(gate) else stock(gate, x)


class GemmaMLP(nn.Module):
    """Gemma 2, 3 and 3n write their activation out, in two kernels."""

    def __call__(self, x: mx.array) -> Any:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(_activate("gelu_approx", mlx_ops.geglu, gate, up))


def is_dense(mlp: Any) -> bool:
    """Gemma 3n's first layers keep only their largest gates."""
    return not getattr(mlp, "activation_sparsity", 1)


class Gemma2Model(nn.Module):
    def __call__(self, inputs: mx.array, cache: Any = None) -> mx.array:
        logits = self.model.embed_tokens.as_linear(self.model(inputs, cache))
        # The losses read the cap from a row of test logits, which a dry run must really compute.
        softcap = under("skipped" if context_of(None).is_dry else "verified", mlx_ops.softcap)
        return softcap(logits, self.final_logit_softcapping)
