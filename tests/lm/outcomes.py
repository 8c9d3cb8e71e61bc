"""What each architecture of mlx-lm is expected to do. `survey.OUTCOMES` explains the keys."""

_NAMES = {
    "packs": """
    Klear afmoe apertus bailing_moe cohere cohere2 dbrx deepseek deepseek_v2 deepseek_v3 dots1
    ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe gemma gemma2 gemma3 gemma3_text gemma4
    gemma4_text glm glm4 glm4_moe glm4_moe_lite gpt_neox gpt_oss gptj granite granitemoe helium
    internlm2 internlm3 kimi_k25 kimi_vl laguna lille-130m llama llama4_text longcat_flash mellum
    mimo mimo_v2_flash minicpm minicpm3 minimax minimax_m3_vl mistral3 mixtral muse_glimmer nanbeige
    nanochat nemotron-nas nemotron olmo2 olmo3 olmoe openelm phi phi3 phimoe phixtral pixtral plamo
    plamo3 qwen qwen2 qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe seed_oss smollm3
    solar_open spark2_5 stablelm starcoder2 step3p5 telechat3 youtu_llm
    """,
    "tiled": """
    afm7 baichuan_m1 bailing_hybrid bailing_moe_linear bailing_moe_v3 deepseek_v32 falcon_h1 gear
    gemma3n glm_moe_dsa gpt2 gpt_bigcode granitemoehybrid hunyuan hunyuan_v1_dense iquestloopcoder
    jamba kimi_k3 kimi_linear lfm2-vl lfm2 lfm2_moe llama4 longcat_flash_ngram mamba mamba2
    ministral3 mistral4 nemotron_h olmo_hybrid plamo2 qwen3_5 qwen3_5_moe qwen3_next rwkv7
    """,
    "logits": "phi3small talkie",
    "no gradient": "deepseek_v41 recurrent_gemma",
}
EXPECTED = {name: outcome for outcome, names in _NAMES.items() for name in names.split()}

# These have no layer that `patch` replaces, so only their loss differs from stock's.
NOTHING_TO_PATCH = ("rwkv7",)
