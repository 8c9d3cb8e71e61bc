"""A tiny configuration for every architecture of mlx-lm."""

import copy
import importlib
import pkgutil

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_map

from tests.helpers import normal

VOCABULARY = 96
WINDOW = 5


def _all(value, names):
    return dict.fromkeys(names.split(), value)


# A model takes those of these that it knows.
_COMMON = (
    _all(VOCABULARY, "vocab_size num_vocab vocab_size_per_layer_input")
    | _all(32, "hidden_size n_embd d_model model_dim block_dim dim_model_base")
    | _all(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size")
    | _all(32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size share_expert_dim")
    | _all(64, "intermediate_size hidden_dim n_inner ffn_hidden_size ff_intermediate_size")
    | _all(64, "intermediate_size_mlp")
    | _all(2, "num_hidden_layers num_layers n_layer n_layers num_transformer_layers")
    | _all(4, "num_attention_heads num_heads n_head n_heads swa_num_attention_heads")
    | _all(2, "num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads")
    | _all(2, "num_attention_groups")
    | _all(8, "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim swa_head_dim swa_v_head_dim")
    | _all(8, "global_head_dim kv_channels hidden_size_per_head query_pre_attn_scalar rotary_dim")
    | _all(16, "kv_lora_rank q_lora_rank")
    | _all(4, "num_experts n_routed_experts num_local_experts moe_num_experts")
    | _all(2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k")
    | _all(1, "n_shared_experts num_shared_experts first_k_dense_replace num_dense_layers")
    | _all(1, "n_group topk_group n_groups decoder_sparse_step moe_layer_freq")
    | _all(WINDOW, "sliding_window sliding_window_size attention_window_size window_size")
    | _all(128, "max_position_embeddings n_positions n_ctx model_max_length block_size")
    | _all(1e-5, "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon")
    | _all(10000.0, "rope_theta swa_rope_theta rotary_emb_base")
    | _all(False, "attention_bias mlp_bias use_bias conv_bias mamba_proj_bias")
    | _all(True, "norm_topk_prob use_qk_norm use_conv_bias use_qkv_bias use_expert_bias")
    | _all(1.5, "routed_scaling_factor logits_scaling embedding_multiplier scale_depth scale_emb")
    | _all(0.5, "partial_rotary_factor rotary_pct attention_multiplier residual_multiplier")
    | _all(3, "conv_kernel conv_L_cache linear_conv_kernel_dim mamba_d_conv conv1d_width")
    | _all(32, "linear_key_head_dim linear_value_head_dim state_size ssm_state_size mamba_d_state")
    | _all(2, "linear_num_key_heads linear_num_value_heads sliding_window_pattern")
    | _all(False, "tie_word_embeddings")
    | _all(2, "layer_group_size group_norm_size zero_expert_num full_attention_interval")
    | _all(True, "mla_scale_q_lora mla_scale_kv_lora")
    | _all(8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim")
    | _all(8, "mamba_num_heads mamba_n_heads mamba_head_dim mamba_d_head")
    | _all(16, "index_head_dim")
    | _all(2, "index_n_heads mamba_expand")
    | {"mlp_only_layers": [], "time_step_rank": 4}
)
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_CONVOLVED = {"layer_types": ["conv", "full_attention"]}
_ROUTED = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_ROPE = {"rope_theta": 10000.0, "rope_type": "default"}
_LLAMA4_ROPE = _ROPE | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 4}
_KIMI = {
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 3,
    }
}
_LONGCAT = {"attention_method": "MLA", "zero_expert_type": "identity"}

# What an architecture needs beyond those.
_OWN = {
    "afm7": {"num_kv_reuse_layers": 1},
    "afmoe": _SLIDING,
    "apertus": {"post_norm": False, "qk_norm": True},
    "baichuan_m1": {"sliding_window_layers": [0], "conv_window": 2},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0},
    },
    "deepseek_v2": {
        "rope_scaling": {"factor": 2.0, "original_max_position_embeddings": 64, "type": "yarn"}
    },
    "exaone4": {"rope_scaling": None, "sliding_window_pattern": "LG"},
    "exaone_moe": _SLIDING | {"is_moe_layer": [False, True]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gear": {
        "layer_types": ["conv_mixer", "sliding_attention", "full_attention"],
        "num_hidden_layers": 3,
        "attn_logit_softcapping": 2.0,
    },
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3n": {
        "num_hidden_layers": 4,
        "layer_types": _SLIDING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "rope_local_base_freq": 10000.0,
        "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
        "final_logit_softcapping": 3.0,
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
    }
    | _all(8, "hidden_size_per_layer_input laurel_rank"),
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
    },
    "glm4_moe": {"rope_scaling": None},
    "glm_moe_dsa": _ROUTED | {"index_topk": 6, "rope_parameters": _ROPE},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_groups": 1,
        "mamba_conv_bias": True,
    },
    "hunyuan": {
        "num_shared_expert": 1,
        "use_mixed_mlp_moe": True,
        "use_cla": True,
        "cla_share_factor": 2,
        "rope_scaling": {"alpha": 2.0, "factor": 1.0, "type": "dynamic"},
    },
    "jamba": _all(1, "attn_layer_offset expert_layer_offset")
    | _all(2, "attn_layer_period expert_layer_period"),
    "kimi_k3": _KIMI,
    "kimi_linear": _KIMI,
    "lfm2": _CONVOLVED
    | {
        "block_multiple_of": 8,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
        "block_ff_dim": 64,
    },
    "lfm2_moe": _CONVOLVED,
    "lille-130m": {"n_embd": 128},
    "llama": _SLIDING,
    "llama4": {
        "attention_chunk_size": 4,
        "interleave_moe_layer_step": 2,
        "rope_scaling": None,
        "num_hidden_layers": 4,
        "num_experts_per_tok": 1,
    },
    "llama4_text": {"no_rope_layers": [1, 0]},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT
    | {"ngram_vocab_size_ratio": 2, "emb_neighbor_num": 3, "emb_split_num": 2},
    "mamba2": {"time_step_limit": (0.0, 100.0), "num_heads": 8},
    "mellum": _SLIDING | {"rope_parameters": dict.fromkeys(_SLIDING["layer_types"], _ROPE)},
    "mimo_v2_flash": _ROUTED
    | {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    },
    "minicpm3": {"rope_scaling": {}, "num_key_value_heads": 4},
    "minimax_m3_vl": {"moe_layer_freq": [0, 1], "dense_intermediate_size": 64},
    "ministral3": _SLIDING | {"rope_parameters": _LLAMA4_ROPE},
    "mistral4": {"rope_parameters": _LLAMA4_ROPE},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}}] * 2
    },
    "nemotron_h": {"hybrid_override_pattern": ["M", "*"]},
    "olmo3": _SLIDING,
    "olmo_hybrid": {
        "linear_allow_neg_eigval": True,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "openelm": {
        "ffn_dim_divisor": 8,
        "num_query_heads": [4, 4],
        "num_kv_heads": [2, 2],
        "ffn_multipliers": [1.0, 2.0],
    },
    # It hides some tokens by their numbers, so it needs its whole vocabulary.
    "phi3small": {"dense_attention_every_n_layers": 2, "gegelu_limit": 20.0, "vocab_size": 100352},
    "plamo": {"n_shared_head": 4},
    "qwen2": {"tie_word_embeddings": True},
    "recurrent_gemma": {"logits_soft_cap": 3.0, "block_types": ["recurrent", "attention"]},
    "spark2_5": _SLIDING | {"rope_parameters": dict.fromkeys(_SLIDING["layer_types"], _ROPE)},
}

# Those whose text model has a configuration of its own, and the architecture that it follows.
_WRAPPED = {
    "gemma3": "gemma3_text",
    "gemma3n": "gemma3_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "kimi_vl": "deepseek_v3",
    "lfm2-vl": "lfm2",
    "llama4": "llama4_text",
    "minimax_m3_vl": "minimax_m3_vl",
    "mistral3": "llama",
    "pixtral": "llama",
    "qwen3_vl_moe": "qwen3_moe",
}


CANNOT_RUN = {
    "bitnet": "needs Metal",
    "muse_spark": "needs Metal",
    "olmo": "needs another package",
    "prism_hadamard_qwen35": "needs its published weights",
}


def names():
    """The modules of `mlx_lm.models` that define a model which can run here."""
    found = pkgutil.iter_modules(mlx_lm.models.__path__)
    sources = {each.name: each.module_finder.find_spec(each.name) for each in found}
    names = (
        n for n, spec in sources.items() if "Model" in spec.loader.get_code(spec.name).co_names
    )
    return [name for name in names if name not in CANNOT_RUN]


def config(name):
    found = _COMMON | {"model_type": name} | _OWN.get(name, {})
    if name in _WRAPPED:
        found["text_config"] = found | _OWN.get(_WRAPPED[name], {}) | {"model_type": _WRAPPED[name]}
    return copy.deepcopy(found)


def tiny(name, **changes):
    """A model with random weights, none of them zero or one."""
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config(name) | changes))

    def shaken(weight):
        floats = mx.issubdtype(weight.dtype, mx.floating)
        return weight + normal(weight.shape, weight.dtype, std=0.1) if floats else weight

    model.update(tree_map(shaken, model.parameters()))
    return model


def tokens(batch, length):
    return (mx.abs(normal((batch, length), std=1000.0)) % VOCABULARY).astype(mx.int32)
