"""Tiny mlx-lm models with random weights."""

import importlib

import mlx.core as mx
from mlx.utils import tree_map

from tests.helpers import normal

VOCABULARY = 96
_COMMON = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-6,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 128,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_GEMMA3 = {"sliding_window": 4, "sliding_window_pattern": 2}
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma2": {
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 8,
    },
    "gemma3_text": _GEMMA3,
    "gemma3": {"text_config": _COMMON | _GEMMA3 | {"model_type": "gemma3_text"}},
    "cohere": {"logit_scale": 0.25},  # laid out as Llama is, but scales its logits
}


def tiny(family, **changes):
    module = importlib.import_module(f"mlx_lm.models.{family}")
    mx.random.seed(0)
    model = module.Model(
        module.ModelArgs.from_dict(_COMMON | {"model_type": family} | FAMILIES[family] | changes)
    )
    model.update(tree_map(lambda w: w + normal(w.shape, std=0.1), model.parameters()))
    return model


def tokens(batch, length):
    return (mx.abs(normal((batch, length), std=1000.0)) % VOCABULARY).astype(mx.int32)
