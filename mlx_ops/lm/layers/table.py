"""All that `lm.patch` replaces."""

from functools import partial

import mlx.nn as nn

from mlx_ops.lm.layers import (
    activations,
    adapters,
    attention,
    examples,
    experts,
    latent,
    masks,
    mixers,
    norms,
    quantized,
    recurrent,
)
from mlx_ops.lm.layers.masks import ATTENTION
from mlx_ops.patching.table import Function, Layer, Table

PARTS = ("attention", "activations", "adapters", "quantized", "experts", "recurrent")
LORA, DORA, QUANTIZED, EXPERTS = "LoRA", "DoRA", "quantized layers", "experts"
GATED_DELTA, NORMS, TOKEN_NORMS = "gated delta rule", "head norms", "RMS norms"
_UNREPORTED = ""

_LM, _VLM, _TUNER = "mlx_lm.models", "mlx_vlm.models", "mlx_lm.tuner"
_masks = partial(
    Function,
    "attention",
    "masks",
    ours=masks.create_attention_mask,
    parameters="h cache window_size return_array",
    mixin=masks.MakesMasks,
)
_gated_delta = partial(
    Function, "recurrent", GATED_DELTA, parameters="q k v g beta state mask", mixin=mixers.Mixer
)

FUNCTIONS = (
    Function("attention", ATTENTION, masks.BUILTIN, attention.fast_attention),
    Function(
        "attention",
        ATTENTION,
        masks.HELPER,
        attention.scaled_dot_product_attention,
        "queries keys values cache scale mask sinks",
    ),
    Function(
        "attention",
        ATTENTION,
        masks.WITH_SOFTCAP,
        attention.softcap_attention,
        "queries keys values scale softcap mask",
    ),
    _masks(f"{_LM}.base.create_attention_mask"),
    _masks(f"{_VLM}.base.create_attention_mask"),
    Function(
        "attention",
        _UNREPORTED,
        f"{_LM}.ministral3._get_llama_4_attn_scale",
        masks.query_scales,
        "size offset beta max_position_embeddings",
    ),
    Function("activations", "geglu", f"{_LM}.gemma4_text.geglu", activations.geglu),
    Function("activations", "swiglu", f"{_LM}.activations.swiglu", activations.swiglu),
    Function("activations", "swiglu", f"{_VLM}.activations.swiglu", activations.swiglu),
    _gated_delta(f"{_LM}.gated_delta.gated_delta_ops", recurrent.gated_delta_ops),
    _gated_delta(f"{_LM}.gated_delta.gated_delta_kernel", recurrent.gated_delta_kernel),
    Function(
        "recurrent",
        "Mamba-2 scan",
        f"{_LM}.ssm.ssm_attn",
        recurrent.ssm_attn,
        "x A_log B C D dt dt_bias state time_step_limit mask lengths step",
        mixers.Mixer,
    ),
    Function(
        "recurrent",
        NORMS,
        f"{_LM}.gated_delta.normalize_qk",
        norms.normalize_qk,
        "q k inv_scale eps",
    ),
    Function(
        "recurrent",
        _UNREPORTED,
        f"{_LM}.base.create_ssm_mask",
        mixers.create_ssm_mask,
        "h cache",
        masks.MakesMasks,
    ),
)

_adapter = partial(Layer, "adapters", supports=adapters.supports, limits=adapters.LIMITS)
_experts = partial(
    Layer,
    "experts",
    EXPERTS,
    mixin=experts.Experts,
    supports=experts.supports,
    limits=experts.LIMITS,
)

# A module's mixins come in this order.
LAYERS = (
    Layer("adapters", _UNREPORTED, None, adapters.SharesInput, adapters.has_siblings),
    Layer("attention", ATTENTION, masks.GEMMA_2, attention.Gemma2Attention),
    *(
        Layer("attention", "latent attention", f"{_LM}.{name}", latent.LatentAttention)
        for name in latent.CLASSES
    ),
    Layer("activations", "geglu", f"{_LM}.gemma2.MLP", activations.GemmaMLP),
    Layer("activations", "geglu", f"{_LM}.gemma3_text.MLP", activations.GemmaMLP),
    Layer("activations", "geglu", f"{_LM}.gemma3n.MLP", activations.GemmaMLP, activations.is_dense),
    Layer("activations", "final softcap", f"{_LM}.gemma2.Model", activations.Gemma2Model),
    Layer(
        "activations",
        NORMS,
        "mlx.nn.RMSNorm",
        norms.FrozenNorm,
        norms.spans_one_head,
        norms.IN_ATTENTION,
    ),
    Layer("activations", TOKEN_NORMS, "mlx.nn.RMSNorm", norms.FrozenNorm, norms.spans_a_token),
    _adapter(LORA, f"{_TUNER}.lora.LoRALinear", adapters.LoRALinear),
    _adapter(DORA, f"{_TUNER}.dora.DoRALinear", adapters.DoRALinear),
    Layer("quantized", QUANTIZED, "mlx.nn.QuantizedLinear", quantized.QuantizedLinear),
    Layer("quantized", QUANTIZED, "mlx.nn.QuantizedEmbedding", quantized.QuantizedEmbedding),
    _experts(f"{_LM}.switch_layers.SwitchGLU"),
    _experts(f"{_LM}.switch_layers.SwitchMLP"),
    Layer("recurrent", NORMS, f"{_LM}.qwen3_next.Qwen3NextRMSNormGated", norms.GatedNorm),
    Layer("recurrent", NORMS, f"{_LM}.olmo_hybrid.RMSNormGated", norms.GatedNorm),
    Layer(
        "recurrent",
        "convolution",
        "mlx.nn.Conv1d",
        mixers.ShortConvolution,
        mixers.is_short_convolution,
    ),
    Layer("recurrent", _UNREPORTED, None, mixers.HoldsConvolution, mixers.holds_a_convolution),
)


def _for_verification(module: nn.Module) -> nn.Module:
    adapters.show_adapter(module)
    return quantized.without_mlxs_product(module)


TABLE = Table(
    name="mlx_ops.lm",
    parts=PARTS,
    functions=FUNCTIONS,
    layers=LAYERS,
    example=examples.two_tokens,
    runs=(examples.as_in_training, examples.as_in_generation),
    prepare=_for_verification,
    required={"attention": masks.CACHES},
    verified_with={"adapters": ("activations",)},
    one_type=("quantized", "experts", "recurrent"),
    # All mixtures of experts share one activation, as a default argument.
    shared=(f"{_LM}.switch_layers.SwiGLU", f"{_VLM}.switch_layers.SwiGLU"),
)
