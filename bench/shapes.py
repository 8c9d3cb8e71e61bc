"""The shapes of real models, and how to build one with random weights. Needs mlx-lm."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_ops.families.benchmark import length_cut
from mlx_ops.lm.cli.phases import LORA, LORA_LAYERS
from mlx_ops.measure.timing import release
from mlx_ops.runtime.trees import arrays_in


class Shape(NamedTuple):
    """A model, the batch that it trains on, and its adapters. A dense one has a tied head."""

    architecture: str
    layers: int
    hidden: int
    mlp: int  # or the width of one expert
    heads: tuple[int, int, int]  # for queries, for keys, and their size
    vocabulary: int
    batch: tuple[int, int]
    experts: tuple[int, int] = (0, 0)  # in a layer, and for each token
    quantization: Mapping[str, Any] | None = None
    rank: int = 8
    dora: bool = False
    adapted_layers: int = LORA_LAYERS


_FOUR_BITS = {"group_size": 64, "bits": 4}
_MXFP4_EXPERTS = {
    "group_size": 32,
    "bits": 4,
    "mode": "mxfp4",
    "class_predicate": lambda _, m: "Switch" in type(m).__name__ and hasattr(m, "to_quantized"),
}

_QWEN = Shape("qwen3", 28, 2048, 6144, (16, 8, 128), 151936, (1, 4064))
_LLAMA = Shape("llama", 28, 3072, 8192, (24, 8, 128), 128256, (4, 736), rank=16)
_QWEN_MOE = Shape("qwen3_moe", 4, 2048, 768, (32, 4, 128), 151936, (1, 2048), (128, 8))
_GPT_OSS = Shape("gpt_oss", 4, 2880, 2880, (64, 8, 64), 201088, (1, 2048), (32, 4))
QWEN_4B = Shape("qwen3", 36, 2560, 9728, (32, 8, 128), 151936, (1, 4096), quantization=_FOUR_BITS)
GEMMA_4 = Shape("gemma4_text", 35, 1536, 6144, (8, 1, 256), 262144, (1, 4064))

SHAPES = {
    "Gemma 3 1B": Shape("gemma3_text", 26, 1152, 6912, (4, 1, 256), 262144, (1, 8192)),
    "Qwen 3 1.7B": _QWEN,
    "Gemma 2 2B": Shape("gemma2", 26, 2304, 9216, (8, 4, 256), 256000, (2, 2048)),
    "Gemma 4 E2B": GEMMA_4,
    "Llama 3.2 3B, 4 bits": _LLAMA._replace(quantization=_FOUR_BITS),
    "Qwen 3 MoE": _QWEN_MOE,
    "Qwen 3 MoE, 4 bits": _QWEN_MOE._replace(quantization=_FOUR_BITS),
    "gpt-oss": _GPT_OSS._replace(quantization=_MXFP4_EXPERTS),
}

# Three layers in four have the gated delta rule, which mlx-lm cannot train at this length.
QWEN_HYBRID = Shape("qwen3_5", 32, 2560, 9216, (16, 4, 256), 248320, (1, 8192))

# These are only trained.
VARIANTS = {
    "Qwen 3 1.7B, rank 64": _QWEN._replace(rank=64),
    "Qwen 3 1.7B, DoRA": _QWEN._replace(dora=True),
    "Llama 3.2 3B": _LLAMA,
}


def config_of(shape: Shape) -> dict[str, Any]:
    """It is shrunk to fit the device, in sizes that can still be quantized."""
    cut, (experts, choices) = length_cut(), shape.experts
    hidden, mlp = (max(size // cut // 64, 1) * 64 for size in (shape.hidden, shape.mlp))
    layers = max(shape.layers // cut, min(shape.layers, 6))
    gemma_4 = {
        "global_head_dim": max(512 // cut, 16),
        "num_kv_shared_layers": min(20, layers - 5),
        "hidden_size_per_layer_input": max(256 // cut, 8),
        "vocab_size_per_layer_input": shape.vocabulary // cut,
    }
    return (gemma_4 if shape.architecture == GEMMA_4.architecture else {}) | {
        "model_type": shape.architecture,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), mlp),
        **dict.fromkeys(
            ("num_experts", "num_local_experts"), experts and max(experts // cut, choices + 1)
        ),
        "num_experts_per_tok": choices,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "num_attention_heads": shape.heads[0],
        "num_key_value_heads": shape.heads[1],
        **dict.fromkeys(("head_dim", "query_pre_attn_scalar"), max(shape.heads[2] // cut, 8)),
        "linear_num_key_heads": max(16 // cut, 1),
        "linear_num_value_heads": max(32 // cut, 2),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), max(128 // cut, 8)),
        "vocab_size": shape.vocabulary // cut,
        "sliding_window": (128 if experts else 512) // cut,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": not experts,
    }


def build(shape: Shape, lora: bool) -> nn.Module:
    """The stock model, frozen, in bfloat16."""
    module = importlib.import_module(f"mlx_lm.models.{shape.architecture}")
    model: nn.Module = module.Model(module.ModelArgs.from_dict(config_of(shape)))
    if shape.architecture in ("gemma2", "gemma3_text"):
        if "lm_head" in model:  # Gemma 3 ties its head on loading weights that have none.
            model.sanitize({})
        # Its norms multiply by 1 + weight. At twice the size, rounding errors grow without bound.
        model.update(tree_map(lambda w: w if w.ndim > 1 else mx.zeros_like(w), model.parameters()))
    if (
        shape.architecture == GEMMA_4.architecture
    ):  # Its scores have no scale but that of this norm.
        for attention in (layer.self_attn for layer in model.layers if layer.self_attn.has_kv):
            attention.k_norm.weight *= attention.head_dim**-0.5
    # On a CPU, MLX has a product for dense experts only in float32.
    if mx.default_device().type == mx.gpu or not shape.experts[0]:
        model.set_dtype(mx.bfloat16)
    if shape.quantization:
        nn.quantize(model, **shape.quantization)
    model.freeze()
    if lora:
        layers = min(shape.adapted_layers, len(model.layers))
        linear_to_lora_layers(model, layers, LORA | {"rank": shape.rank}, shape.dora)
    for array in arrays_in(model.parameters()):  # Each is made in float32, so one at a time.
        mx.eval(array)
    release()
    return model
