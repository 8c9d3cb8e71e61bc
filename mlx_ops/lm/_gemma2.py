"""Gemma 2's modules on our kernels. It writes its attention out by hand, so it needs its own.

Each class adds no state to the one that it extends, so an instance can change between the two
and keep its weights, their names and any LoRA or quantized layers inside it.
"""

import operator
from functools import partial
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.lm._activations import geglu
from mlx_ops.lm._attention import attend
from mlx_ops.lm._masks import Mask, create_mask
from mlx_ops.lm._probe import class_of
from mlx_ops.lm._stock import find

_Attention: Any = find("mlx_lm.models.gemma2.Attention")
_MLP: Any = find("mlx_lm.models.gemma2.MLP")
_GemmaModel: Any = find("mlx_lm.models.gemma2.GemmaModel")
_Model: Any = find("mlx_lm.models.gemma2.Model")


class Attention(_Attention):
    def _heads(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, -1, (-1, self.head_dim)).swapaxes(1, 2)

    def __call__(self, x: mx.array, mask: Mask = None, cache: Any = None) -> mx.array:
        offset = 0 if cache is None else cache.offset
        q = self.rope(self._heads(self.q_proj(x)), offset=offset)
        k = self.rope(self._heads(self.k_proj(x)), offset=offset)
        v = self._heads(self.v_proj(x))
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        mixed = attend(q, k, v, self.scale, mask, softcap=self.attn_logit_softcapping)
        result: mx.array = self.o_proj(mx.flatten(mixed.swapaxes(1, 2), 2))
        return result


class MLP(_MLP):
    def __call__(self, x: mx.array) -> mx.array:
        result: mx.array = self.down_proj(geglu(self.gate_proj(x), self.up_proj(x)))
        return result


def _takes_causal_masks(layer: Any) -> bool:
    stock = class_of(layer) is find("mlx_lm.models.gemma2.TransformerBlock")
    return stock and class_of(layer.self_attn) is Attention


class GemmaModel(_GemmaModel):
    """Passes on a `CausalMask` in place of an array, so that attention can skip what it hides.

    A layer whose attention is not ours still gets an array.
    """

    def __call__(self, inputs: mx.array, cache: Any = None) -> mx.array:
        caches = cache or [None] * len(self.layers)
        hidden: mx.array = self.embed_tokens(inputs) * self.args.hidden_size**0.5
        stock = [not _takes_causal_masks(layer) for layer in self.layers]
        create = partial(
            create_mask, find("mlx_lm.models.base.create_attention_mask"), operator.not_
        )
        masks = {s: create(hidden, caches[0], return_array=s) for s in set(stock)}
        for layer, is_stock, layer_cache in zip(self.layers, stock, caches, strict=False):
            hidden = layer(hidden, masks[is_stock], layer_cache)
        hidden = self.norm(hidden)
        return hidden


class Model(_Model):
    def __call__(self, inputs: mx.array, cache: Any = None) -> mx.array:
        logits = self.model.embed_tokens.as_linear(self.model(inputs, cache))
        return mlx_ops.softcap(logits, self.final_logit_softcapping)
