"""All that `patch` replaces."""

import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from mlx_ops.lm import (
    _activations,
    _attention,
    _experts,
    _gemma2,
    _lora,
    _masks,
    _mixers,
    _norms,
    _quantized,
    _recurrent,
)
from mlx_ops.lm._stock import Missing, find

# What `skip` may name.
PARTS = ("attention", "activations", "adapters", "quantized", "experts", "recurrent")

ATTENTION, MASKS, LORA, DORA = "attention", "masks", "LoRA", "DoRA"
LATENT = "latent attention"
QUANTIZED, EXPERTS = "quantized layers", "experts"
GATED_DELTA, SCAN = "gated delta rule", "Mamba-2 scan"
CONVOLUTION, NORMS = "convolution", "head norms"

# These only let a module's layers work together, and so are not reported.
SCOPE, DOCUMENTS, NOTES = UNREPORTED = "scope", "documents", "notes"


class Replacement(NamedTuple):
    """One class or function, and ours.

    Attributes:
        part: The one of `PARTS` that it belongs to.
        label: What the report calls it.
        path: The dotted path of the stock one.
        ours: A subclass, or a function that takes the stock one and then its arguments.
        parameters: For a function, those that the stock one must have.
        supports: For a class, whether an instance may become one of ours.
        tried_alone: For a class, whether a trial watches its results. If not, the module around it
            is watched, and gets the very arrays that it would outside a trial.
        names: For a class, the names of which an instance must have one in its module, if any.
    """

    part: str
    label: str
    path: str
    ours: Any
    parameters: str = ""
    supports: Callable[[Any], bool] = lambda module: True
    tried_alone: bool = True
    names: tuple[str, ...] = ()

    @property
    def module(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def stock(self) -> Any:
        """The stock one, or None if no model can hold it, since its module was never imported."""
        return find(self.path) if self.module in sys.modules else None

    def function(self) -> Any:
        """Ours, with the stock one bound. Python calls a method faster than a partial."""
        return MethodType(self.ours, self.stock)


_LM, _VLM = "mlx_lm.models", "mlx_vlm.models"
_TUNER, _SWITCH = "mlx_lm.tuner", f"{_LM}.switch_layers"
_GATED, _GATED_PARAMETERS = f"{_LM}.gated_delta.gated_delta", "q k v g beta state mask"
_MASK_PARAMETERS = "h cache window_size return_array"

# Any other call of `mx.fast.scaled_dot_product_attention`, as in mlx-vlm, is replaced too.
FUNCTIONS = (
    Replacement(
        "attention",
        ATTENTION,
        f"{_LM}.base.scaled_dot_product_attention",
        _attention.for_helper,
        "queries keys values cache scale mask sinks",
    ),
    Replacement(
        "attention",
        ATTENTION,
        f"{_LM}.gear._softcap_attention",
        _attention.for_softcap,
        "queries keys values scale softcap mask",
    ),
    Replacement(
        "attention", MASKS, f"{_LM}.base.create_attention_mask", _masks.for_layers, _MASK_PARAMETERS
    ),
    Replacement(
        "attention",
        MASKS,
        f"{_VLM}.base.create_attention_mask",
        _masks.for_layers,
        _MASK_PARAMETERS,
    ),
    Replacement(
        "attention",
        DOCUMENTS,
        f"{_LM}.ministral3._get_llama_4_attn_scale",
        _masks.for_query_scales,
        "size offset beta max_position_embeddings",
    ),
    Replacement("activations", "geglu", f"{_LM}.gemma4_text.geglu", _activations.for_geglu),
    Replacement("activations", "swiglu", f"{_LM}.activations.swiglu", _activations.swiglu),
    Replacement("activations", "swiglu", f"{_VLM}.activations.swiglu", _activations.swiglu),
    Replacement("recurrent", GATED_DELTA, f"{_GATED}_ops", _recurrent.for_loop, _GATED_PARAMETERS),
    Replacement(
        "recurrent", GATED_DELTA, f"{_GATED}_kernel", _recurrent.for_kernel, _GATED_PARAMETERS
    ),
    Replacement(
        "recurrent",
        SCAN,
        f"{_LM}.ssm.ssm_attn",
        _recurrent.for_scan,
        "x A_log B C D dt dt_bias state time_step_limit mask lengths step",
    ),
    Replacement(
        "recurrent",
        NORMS,
        f"{_LM}.gated_delta.normalize_qk",
        _norms.for_queries_and_keys,
        "q k inv_scale eps",
    ),
    Replacement(
        "recurrent", DOCUMENTS, f"{_LM}.base.create_ssm_mask", _mixers.for_layers, "h cache"
    ),
)

CLASSES = (
    Replacement("attention", ATTENTION, f"{_LM}.gemma2.Attention", _gemma2.Attention),
    Replacement("attention", MASKS, f"{_LM}.gemma2.GemmaModel", _gemma2.GemmaModel),
    Replacement("activations", "geglu", f"{_LM}.gemma2.MLP", _gemma2.MLP),
    Replacement("activations", "geglu", f"{_LM}.gemma3_text.MLP", _activations.Gemma3MLP),
    Replacement(
        "activations",
        "geglu",
        f"{_LM}.gemma3n.MLP",
        _activations.Gemma3nMLP,
        "",
        _activations.is_dense,
    ),
    Replacement("activations", "final softcap", f"{_LM}.gemma2.Model", _gemma2.Model),
    Replacement(
        "activations",
        NORMS,
        "mlx.nn.RMSNorm",
        _norms.RMSNorm,
        supports=_norms.spans_one_head,
        names=_norms.IN_ATTENTION,
    ),
    Replacement(
        "adapters", LORA, f"{_TUNER}.lora.LoRALinear", _lora.LoRALinear, "", _lora.supports
    ),
    Replacement(
        "adapters", DORA, f"{_TUNER}.dora.DoRALinear", _lora.DoRALinear, "", _lora.supports
    ),
    Replacement("quantized", QUANTIZED, "mlx.nn.QuantizedLinear", _quantized.QuantizedLinear),
    Replacement("quantized", QUANTIZED, "mlx.nn.QuantizedEmbedding", _quantized.QuantizedEmbedding),
    Replacement(
        "experts", EXPERTS, f"{_SWITCH}.SwitchGLU", _experts.SwitchGLU, "", _experts.supports
    ),
    Replacement(
        "experts", EXPERTS, f"{_SWITCH}.SwitchMLP", _experts.SwitchMLP, "", _experts.supports
    ),
    Replacement("recurrent", NORMS, _norms.QWEN, _norms.QwenNorm),
    Replacement("recurrent", NORMS, _norms.OLMO, _norms.OlmoNorm),
    Replacement(
        "recurrent",
        CONVOLUTION,
        "mlx.nn.Conv1d",
        _mixers.Conv1d,
        "",
        _mixers.is_short_convolution,
        False,
    ),
)


def mismatches(modules: set[str]) -> dict[str, str]:
    """The parts that this mlx-lm does not suit, and why, for classes from these modules."""
    found = {}
    for path in _masks.CACHES:
        if find(path) is Missing:
            found["attention"] = f"{path} is missing"
    for each in (*FUNCTIONS, *CLASSES):
        if each.stock is None or (each in CLASSES and each.module not in modules):
            continue
        if each.stock is Missing:
            found[each.part] = f"{each.path} is missing"
        elif each.parameters not in ("", " ".join(inspect.signature(each.stock).parameters)):
            found[each.part] = f"{each.path} has other parameters than we know"
    return found
