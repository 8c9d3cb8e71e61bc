"""What the tiny models of mlx-vlm need beyond the configurations of mlx-lm's."""

from tests.lm.architectures import VOCABULARY, _all

IMAGE, START, END = 90, 92, 93  # the ids of an image's tokens, and of those around them

# A model takes those of these that it knows.
TEXT = (
    _all(VOCABULARY, "embedding_size org_vocab_size")
    | _all(2, "top_k_experts moe_k o_groups hc_mult indexer_n_heads ve_stored_heads")
    | _all(4, "hybrid_mla_num_attention_heads additional_vocab_size rope_dim vha_rank")
    | _all(8, "attention_head_dim o_lora_rank hc_lowrank indexer_head_dim zaya_mlp_expansion")
    | _all(8, "hybrid_mla_qk_nope_head_dim hybrid_mla_qk_rope_head_dim hybrid_mla_v_head_dim")
    | _all(16, "hybrid_mla_q_lora_rank hybrid_mla_kv_lora_rank moe_latent_size")
    | _all(64, "mlp_hidden_size")
    | _all(4, "mm_tokens_per_image")
)
VISION = (
    _all(16, "hidden_size embed_dim width hidden_dim d_model vt_hidden_size mm_hidden_size")
    | _all(16, "qkv_hidden_size num_position_embeddings num_patches position_embedding_size")
    | _all(32, "intermediate_size out_hidden_size projection_dim text_hidden_size proj_inner_dim")
    | _all(32, "vt_intermediate_size proj_out_dim projection_intermediate_size mm_embed_dim")
    | _all(32, "output_proj_dims")
    | _all(2, "num_hidden_layers depth layers num_layers vt_num_hidden_layers")
    | _all(2, "num_attention_heads num_heads heads num_key_value_heads vt_num_attention_heads")
    | _all(8, "image_size head_dim global_head_dim window_size crop_size")
    | _all(2, "patch_size spatial_patch_size mlp_ratio")
    | _all(4, "init_pos_emb_height init_pos_emb_width pos_emb_height pos_emb_width")
    | _all(1e-5, "layer_norm_eps norm_eps rms_norm_eps")
    | {
        "drop_path_rate": 0.0,
        "num_channels": 3,
        "fullatt_block_indexes": [1],
        "deepstack_visual_indexes": [],
    }
)
TOP = (
    _all(IMAGE, "image_token_id image_token_index media_placeholder_token_id img_context_token_id")
    | _all(IMAGE, "im_patch_id image_patch_id")
    | _all(91, "video_token_id video_token_index")
    | _all(START, "vision_start_token_id image_start_token_id")
    | _all(END, "vision_end_token_id image_end_token_id")
    | _all(32, "projector_hidden_size out_hidden_size")
    | _all(16, "mm_hidden_size pixel_hidden_size")
    | {"pad_token_id": 0, "eos_token_id": [1]}
)

_SECTIONS = {"type": "default", "rope_type": "default", "mrope_section": [2, 1, 1]}
_MROPE = {"rope_scaling": _SECTIONS, "partial_rotary_factor": 1.0}
_QWEN_3_5 = {
    "text": {"rope_parameters": _SECTIONS | {"rope_theta": 1e4, "partial_rotary_factor": 1.0}}
}
_QWEN_3_VL = {"text": _MROPE, "vision": {"deepstack_visual_indexes": [0]}}
_CLIP = {"like": "llama", "vision": {"model_type": "clip_vision_model"}}
_LFM = {"like": "lfm2"}
_WIDE_TOWER = {"vision": {"hidden_size": 32}}
_DEEPSEEK = {
    "vision": {"model_type": "vision"},
    "top": {"projector_config": {"input_dim": 16, "n_embed": 32}},
}

# "like" names the architecture of mlx-lm that the language model follows. The other keys hold
# changes to the configuration of the text, of the vision tower and of the whole.
OWN = {
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "indic_ocr"], _QWEN_3_5),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], _QWEN_3_VL),
    **dict.fromkeys(["llava", "llava_next"], _CLIP),
    **dict.fromkeys(["d1", "lfm2_vl", "lfm3"], _LFM),
    "lfm3_vl": _LFM | {"vision": {"layer_types": ["conv", "full_attention"]}},
    "deepseek_vl_v2": _DEEPSEEK,
    "dots_ocr": {"vision": {"temporal_patch_size": 2, "hidden_size": 32}},
    "ernie4_5_moe_vl": {"text": {"mrope_section": [1, 1, 2], "freq_allocation": 2}},
    "gemma3": {"like": "gemma3_text"},
    "gemma4": {"text": {"use_bidirectional_attention": "vision"}},
    "glm4v": {"text": _MROPE, "vision": {"model_type": "glm4v"}},
    "glm4v_moe": {"text": _MROPE, "vision": {"model_type": "glm4v_moe"}},
    "glm5_next": {"text": {"num_key_value_heads": 4, "qk_rope_head_dim": 0}},
    "granite4_vision": {"vision": {"hidden_size": 64}},
    "idefics2": {
        "vision": {"model_type": "idefics2"},
        "top": {
            "perceiver_config": {
                "model_type": "idefics2",
                "resampler_depth": 1,
                "resampler_head_dim": 8,
                "resampler_n_heads": 4,
                "resampler_n_latents": 4,
            }
        },
    },
    "limite": {"text": {"rope_n_pairs": 2, "attn_gate_channels": 8, "ve_dim": 8}},
    "gemma4_unified": {"vision": {"model_patch_size": 2}, "top": {"audio_config": None}},
    "molmo": {
        "vision": _all(16, "image_emb_dim image_mlp_dim")
        | _all(2, "image_num_heads image_num_key_value_heads image_num_layers")
        | {"image_head_dim": 8, "vit_layers": [-1]}
    },
    "muse_glimmer": {"top": {"out_hidden_size": 64}},
    "falcon_ocr": {"top": {"img_id": IMAGE, "img_end_id": END}},
    "got": {
        "vision": {
            "img_size": 8,
            "out_chans": 8,
            "out_dim": 32,
            "global_attn_indexes": [1],
            "window_size": 2,
        },
        "top": {"im_patch_token": IMAGE},
    },
    "jina_vlm": {"vision": {"vit_layers": [-1], "output_size": 32, "connector_hidden_size": 32}},
    "llava_onevision": {"top": {"image_grid_pinpoints": [[8, 8]]}},
    "nemotron_h_nano_omni": {"like": "nemotron_h", "top": {"vit_hidden_size": 16}},
    "paddleocr_vl": {"text": {"hidden_size": 1024, "rope_scaling": _SECTIONS}},
    "plamo2vl": {"vision": {"image_feature_size": 16, "image_proj_hidden_size": 32}},
    "kolibri1": {"like": "olmo3"},
    "lille_130m": {"like": "lille-130m"},
    "llama4": {
        "vision": _all(32, "projector_input_dim projector_output_dim vision_output_dim")
        | {"intermediate_size": 64, "initializer_range": 0.1, "pixel_shuffle_ratio": 0.5}
        | {"projector_dropout": 0.0, "rope_theta": 1e4, "vision_feature_layer": -1}
        | {"vision_feature_select_strategy": "default", "model_type": "llama4_vision_model"}
    },
    "llava_bunny": {"like": "qwen2", "top": {"auto_map": {}}},
    "mage_vl": {"vision": {"hidden_size": 64}},
    "minimax_m3": {"text": {"moe_layer_freq": [0, 1], "dense_intermediate_size": 64}},
    "mllama": {
        "text": {"cross_attention_layers": [1]},
        "vision": {
            "num_global_layers": 1,
            "vision_output_dim": 32,
            "intermediate_layers_indices": [0],
        },
    },
    "moondream3": {"text": {"num_key_value_heads": 4, "moe_start_layer": 1}},
    "nemotron_nas": {"like": "nemotron-nas"},
    "qwen2_vl": {"text": {"rope_scaling": _SECTIONS}} | _WIDE_TOWER,
}

# These give embeddings, masks or scores, or generate by diffusion, so they have no next-token loss.
NO_TEXT = [
    *("clef", "colidefics3", "colqwen2_5", "d1_lfm3_omni", "d1_lfm3_vl", "diffusion_gemma"),
    *("minicpm_ocr_jev", "qwen3_vl_embedding", "sam3", "sam3_1"),
]
# Many of these have a tower of fixed size. BitNet needs Metal, and stock cannot train MiMo V2 or
# Phi-3 Small.
NOT_BUILT = [
    *("deepseek_v41", "deepseekocr", "deepseekocr_2", "falcon_perception", "fastvlm", "florence2"),
    *("gemma3n", "hunyuan_vl", "lfm3_audio", "lfm3_omni", "mimo_v2", "mistral5", "molmo2"),
    *("molmo3", "molmo_point", "multi_modality", "muse_spark", "nemotron_parse", "phi3_v"),
    *("phi4_siglip", "phi4mm", "prism_hadamard_qwen35", "qwen3_omni_moe", "raon1_mini"),
    *("sensenova_loop", "unlimited_ocr", "unlimited_svg", "bitnet", "phi3small"),
]
