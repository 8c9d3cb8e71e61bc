"""GPU kernels for MLX: softmax, maps, attention, layers and losses, and a patch for any model."""

try:
    import mlx.core as _mx  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"mlx_ops needs MLX's library ({error}). On Linux, install mlx_ops with one extra: "
        "mlx_ops[cpu], mlx_ops[cuda12] or mlx_ops[cuda13]."
    ) from error

from mlx_ops import optimizers
from mlx_ops.measure.compare import compare
from mlx_ops.ops.attention.attention import attention
from mlx_ops.ops.attention.merge import merge_attention
from mlx_ops.ops.attention.quantized import quantized_attention
from mlx_ops.ops.attention.variants.block_mask import BlockMask, block_mask
from mlx_ops.ops.elementwise.define import define_map
from mlx_ops.ops.elementwise.elementary import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctanh,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    log,
    log1p,
    reciprocal,
    rsqrt,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from mlx_ops.ops.elementwise.gated import geglu, swiglu
from mlx_ops.ops.elementwise.maps import (
    abs,
    bitwise_invert,
    ceil,
    floor,
    gelu,
    gelu_approx,
    hardswish,
    negative,
    round_half_away,
    sigmoid,
    sign,
    silu,
    softcap,
    square,
)
from mlx_ops.ops.elementwise.round import round
from mlx_ops.ops.experts.switch import switch_glu
from mlx_ops.ops.fused.fuse import fuse
from mlx_ops.ops.linear_losses.cross_entropy import linear_cross_entropy
from mlx_ops.ops.linear_losses.divergence import linear_divergence
from mlx_ops.ops.linear_losses.logprobs import linear_logprobs
from mlx_ops.ops.lora.lora_linear import lora_linear
from mlx_ops.ops.losses.cross_entropy import cross_entropy
from mlx_ops.ops.losses.divergence import divergence
from mlx_ops.ops.losses.entropy import entropy
from mlx_ops.ops.recurrent.convolution import causal_conv1d
from mlx_ops.ops.recurrent.gated_delta import gated_delta_update
from mlx_ops.ops.recurrent.ssm import ssm_update
from mlx_ops.ops.softmax.online import SoftmaxState, merge_states, softmax_step
from mlx_ops.ops.softmax.softmax import log_softmax, logsumexp, softmax
from mlx_ops.patching.model_patch import patch, unpatch
from mlx_ops.runtime.backends import backend, use_backend

__version__ = "0.2.0"

__all__ = [
    "BlockMask",
    "SoftmaxState",
    "abs",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctanh",
    "attention",
    "backend",
    "bitwise_invert",
    "block_mask",
    "causal_conv1d",
    "ceil",
    "compare",
    "cos",
    "cosh",
    "cross_entropy",
    "define_map",
    "divergence",
    "entropy",
    "erf",
    "exp",
    "expm1",
    "floor",
    "fuse",
    "gated_delta_update",
    "geglu",
    "gelu",
    "gelu_approx",
    "hardswish",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_logprobs",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "lora_linear",
    "merge_attention",
    "merge_states",
    "negative",
    "optimizers",
    "patch",
    "quantized_attention",
    "reciprocal",
    "round",
    "round_half_away",
    "rsqrt",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "softcap",
    "softmax",
    "softmax_step",
    "sqrt",
    "square",
    "ssm_update",
    "swiglu",
    "switch_glu",
    "tan",
    "tanh",
    "unpatch",
    "use_backend",
]
