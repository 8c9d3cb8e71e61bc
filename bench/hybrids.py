"""A hybrid model beside its floor, and Mamba-2's scan beside mlx-lm's. Needs mlx-lm."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.ssm import ssm_attn

from bench.models import Function, model_case, pair, prefill
from bench.shapes import QWEN_HYBRID, Shape, build
from mlx_ops import lm
from mlx_ops.families.benchmark import BF16, Case, length_cut, normals, trained
from mlx_ops.lm.cli.phases import decode, lora_step, train
from mlx_ops.lm.layers import recurrent

_NAME = "Qwen 3.5 4B"


class _Projections(nn.Module):
    """What is left of a recurrent layer without its convolution, recurrence, norms and gate."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        dict.update(self, {name: each for name, each in layer.items() if "proj" in name})

    def __call__(self, x: mx.array, *_: Any, **__: Any) -> Any:
        qkv, z = self.in_proj_qkv(x), self.in_proj_z(x)
        gates = self.in_proj_a(x) + self.in_proj_b(x)
        return self.out_proj(qkv[..., : z.shape[-1]] * z * gates[..., :1])


def _step(shape: Shape, floor: bool = False) -> list[Function | None]:
    model = build(shape, lora=True)
    for layer in model.layers:
        if floor and "linear_attn" in layer:
            layer.linear_attn = _Projections(layer.linear_attn)
    lm.patch(model, verify=False)
    return [lora_step(model, lm.loss), None]


def _mamba_inputs(length: int, groups: int) -> list[mx.array]:
    """A cotangent, then `x`, `B`, `C` and `dt`, then `A_log`, `D` and `dt_bias`."""
    values, keys = (1, length, 64, 64), (1, length, groups, 128)
    arrays = normals(BF16, values, values, keys, keys, values[:3], std=1.0)
    return [*arrays, mx.log(mx.arange(1.0, 65)), mx.ones(64, BF16), mx.full(64, -4.0)]


def _scan(function: Function, x: Any, b: Any, c: Any, dt: Any, *weights: Any) -> Any:
    return function(x, weights[0], b, c, weights[1], dt, weights[2])[0]


def hybrid_cases() -> Iterator[Case]:
    cut = length_cut()
    length, models = QWEN_HYBRID.batch[1] // cut, partial(pair, lora=False)
    short = QWEN_HYBRID._replace(layers=4)
    for name, shape, tokens, sides in (
        ("LoRA step", QWEN_HYBRID, length, _step),
        ("floor of that step", QWEN_HYBRID, length, partial(_step, floor=True)),
        ("4 layers, LoRA step", short, length, _step),
        ("4 layers, LoRA step", short, 10 * length, _step),
    ):
        case = model_case(f"{_NAME}, {name}", shape, (1, tokens + 1), train, sides)
        yield case._replace(group="hybrid", stock=None)
    # On CUDA, stock's prefill is a loop over the tokens, and so must be short.
    case = model_case(f"{_NAME}, prefill", QWEN_HYBRID, (1, 256), prefill, models)
    yield case._replace(group="hybrid")
    case = model_case(f"{_NAME}, decoding", QWEN_HYBRID, (1, 16), decode, models)
    yield case._replace(group="hybrid", repeats=6, memory=False)
    for groups in (1, 8):
        scans = partial(recurrent.ssm_attn, ssm_attn), ssm_attn
        ours, stock = (trained(partial(_scan, each), 4) for each in scans)
        size = (1, 8192 // cut**2)
        inputs = partial(_mamba_inputs, size[1], groups)
        name = f"{groups} group{'s' * (groups > 1)} of B and C"
        yield Case(
            "Mamba-2", name, size, BF16, inputs, ours, stock, batch=2, memory=True, exclusive=True
        )
