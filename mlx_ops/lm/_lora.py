"""mlx-lm's LoRA and DoRA layers: the update on our kernels, and LoRA as the head of a loss."""

from typing import Any

import mlx.core as mx

from mlx_ops.lm import _quantized, _scope
from mlx_ops.lm._attention import decoding
from mlx_ops.lm._pacing import paced
from mlx_ops.lm._probe import class_of
from mlx_ops.lm._stock import find
from mlx_ops.lm._trial import in_trial
from mlx_ops.ops.linear_losses.heads import READERS, Head, read_module
from mlx_ops.ops.lora import dora, low_rank
from mlx_ops.ops.quantized import matmul
from mlx_ops.runtime.backends import KERNEL_FLOATS, Context, context_of

# Fewer rows, as in decoding, would leave most of the GPU idle in our kernels.
MIN_ROWS = 128
LIMITS = f"our kernels take adapters of rank {low_rank.LARGEST_RANK} or less"

# Layers of one module with these names are expected to get the same input. If they do not, some
# work is wasted, but the results are the same.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)

StockLoRALinear: Any = find("mlx_lm.tuner.lora.LoRALinear")
StockDoRALinear: Any = find("mlx_lm.tuner.dora.DoRALinear")
_LoRAEmbedding: Any = find("mlx_lm.tuner.lora.LoRAEmbedding")


def supports(layer: Any) -> bool:
    """Whether the kernels take a layer's adapter."""
    a, b = layer.get("lora_a"), layer.get("lora_b")
    if not isinstance(a, mx.array) or not isinstance(b, mx.array):
        return False
    return a.dtype in KERNEL_FLOATS and len(b) <= low_rank.LARGEST_RANK


def drops(layer: Any) -> bool:
    """Whether a layer's dropout is in force."""
    return bool(layer.dropout.training and getattr(layer.dropout, "_p_1", None) != 1)


def _has_few_rows(x: mx.array) -> bool:
    return x.size < MIN_ROWS * x.shape[-1] and not in_trial.get()


def _takes(context: Context, layer: Any, x: mx.array) -> bool:
    fixed = isinstance(layer.scale, int | float)
    return fixed and low_rank.supports(context, x, layer.lora_a, layer.lora_b)


def _siblings(context: Context, scope: _scope.Scope, layer: Any, x: mx.array) -> list[mx.array]:
    """The `lora_a` of the layer, and of the others that are expected to read the same input."""
    for names in _SIBLINGS:
        layers = (scope.module[name] for name in names if name in scope.module)
        factors = [
            each.lora_a
            for each in layers
            if class_of(each) in (LoRALinear, DoRALinear)
            and not drops(each)
            and _takes(context, each, x)
        ]
        if any(a is layer.lora_a for a in factors) and low_rank.can_share(factors):
            return factors
    return [layer.lora_a]


def _project_down(context: Context, layer: Any, x: mx.array) -> tuple[mx.array, mx.array]:
    """The input for the layer's own weight, which equals `x`, and `dropout(x) @ lora_a`."""
    a, scope = layer.lora_a, _scope.current.get() or _scope.Scope(layer)
    if drops(layer):
        return x, low_rank.product(context, layer.dropout(x), a)
    if scope.activated is not None and scope.activated.hidden is x:
        hidden, low = low_rank.activate_and_project_down(context, *scope.activated[1:], a)
        return paced(hidden), low
    if scope.lows.get(id(a), [None])[0] is not x:
        factors = _siblings(context, scope, layer, x)
        same, *lows = low_rank.project_down(context, x, factors)
        scope.lows |= {id(each): (x, same, low) for each, low in zip(factors, lows, strict=True)}
    return scope.lows.pop(id(a))[1:]


class LoRALinear(StockLoRALinear):
    def __call__(self, x: mx.array) -> Any:
        if decoding.get() or _has_few_rows(x):
            return StockLoRALinear.__call__(self, x)
        if not _takes(context := context_of(None), self, x):
            update = self.dropout(x) @ self.lora_a @ self.lora_b
            return self.linear(x) + (self.scale * update).astype(x.dtype)
        x, low = _project_down(context, self, x)
        y = self.linear(x)
        if y.dtype == x.dtype and y.shape == (*x.shape[:-1], self.lora_b.shape[1]):
            return low_rank.project_up(context, y, low, self.lora_b, self.scale)
        return y + (self.scale * (low @ self.lora_b)).astype(x.dtype)


class DoRALinear(StockDoRALinear):
    def __call__(self, x: mx.array) -> Any:
        if _has_few_rows(x) or not _takes(context := context_of(None), self, x):
            return StockDoRALinear.__call__(self, x)
        weight = _quantized.weight_of(self.linear)
        if not weight.supports(x.dtype):
            return StockDoRALinear.__call__(self, x)

        x, low = _project_down(context, self, x)
        if weight.quantization is None:
            floats = weight.arrays["weight"]
            y = x @ floats.T
        else:
            floats = matmul.dequantized_for(context, weight, mx.stop_gradient(x))
            ours = _quantized.product(self.linear, x)
            y = matmul.builtin(x, weight) if ours is None else ours
        norms = dora.merged_norms(context, floats, self.lora_a, self.lora_b, self.scale)
        out = dora.project_up(context, y, low, self.lora_b, self.scale, self.m / norms)
        return out + self.linear.bias if "bias" in self.linear else out


def _as_head(layer: Any) -> Head | None:
    """The head inside a LoRA layer, plus the product of the features `low_rank` and `lora`."""
    if "embedding" in layer:  # Used as a linear layer, an embedding applies its factors in reverse.
        base, down, up, name = layer.embedding, layer.lora_b.T, layer.lora_a, "lora_a"
    else:
        base, down, up, name = layer.linear, layer.lora_a, layer.lora_b.T, "lora_b"
    if (head := read_module(base)) is None or head.trained is None or "lora" in head.arrays:
        return None
    return head._replace(
        arrays=head.arrays | {"lora": up},
        trained=head.trained | ({"lora"} if name in layer.trainable_parameters() else set()),
        features=lambda x: {"hidden": x, "low_rank": layer.scale * (layer.dropout(x) @ down)},
    )


READERS.update(dict.fromkeys((StockLoRALinear, _LoRAEmbedding, LoRALinear), _as_head))
