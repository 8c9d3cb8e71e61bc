"""What each architecture of mlx-lm is expected to do. `survey.OUTCOMES` explains the keys."""

_NAMES = {
    "packs": """
    Klear afmoe apertus bailing_moe bailing_moe_v3 cohere cohere2 dbrx deepseek deepseek_v2
    deepseek_v3 dots1 ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon_h1 gemma gemma2 gemma3
    gemma3_text gemma3n gemma4 gemma4_text glm glm4 glm4_moe glm4_moe_lite gpt_neox gpt_oss gptj
    granite granitemoe granitemoehybrid helium internlm2 internlm3 kimi_k25 kimi_k3 kimi_linear
    kimi_vl laguna lfm2 lfm2-vl lfm2_moe lille-130m llama llama4_text longcat_flash mamba2 mellum
    mimo mimo_v2_flash minicpm minicpm3 minimax minimax_m3_vl ministral3 mistral3 mistral4 mixtral
    muse_glimmer nanbeige nanochat nemotron nemotron-nas nemotron_h olmo2 olmo3 olmo_hybrid olmoe
    openelm phi phi3 phimoe phixtral pixtral plamo plamo2 plamo3 qwen qwen2 qwen2_moe qwen2_vl qwen3
    qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe seed_oss smollm3 solar_open
    spark2_5 stablelm starcoder2 step3p5 telechat3 youtu_llm
    """,
    "tiled": """
    afm7 baichuan_m1 bailing_hybrid bailing_moe_linear deepseek_v32 gear glm_moe_dsa gpt2
    gpt_bigcode hunyuan hunyuan_v1_dense iquestloopcoder jamba llama4 longcat_flash_ngram mamba
    rwkv7
    """,
    "logits": "phi3small talkie",
    "no gradient": "deepseek_v41 recurrent_gemma",
}
EXPECTED = {name: outcome for outcome, names in _NAMES.items() for name in names.split()}

# These have no layer that `patch` replaces, so only their loss differs from stock's.
NOTHING_TO_PATCH = ("rwkv7",)

# These pack, but have no RoPE layer to which positions could be given.
REPEATS_PROMPTS = {"nanochat", "talkie"}

# In mlx-lm its sparse layers see later tokens, so any padding changes its results.
NOT_CAUSAL = {"phi3small"}
