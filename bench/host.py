"""Python's time for one call with its backward pass: `python -m bench.host`. Needs mlx-lm.

Nothing is evaluated. MLX's kernels are stubs that cost almost nothing, so this runs on any machine,
and takes Metal's routes.
"""

import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner.lora import LoRALinear

import mlx_ops
from mlx_ops import lm
from mlx_ops.runtime import backends
from mlx_ops.runtime.verification import record

CALLS, ROUNDS = 50, 41
_zeros = cache(mx.zeros)


def _stub(**_: Any) -> Callable[..., list[mx.array]]:
    return lambda output_shapes, output_dtypes, **_: [*map(_zeros, output_shapes, output_dtypes)]


def _microseconds(function: Callable[..., mx.array], x: mx.array, *weights: mx.array) -> float:
    """The calls form a chain under one gradient, as a model's layers do."""

    def chain(x: mx.array, *weights: mx.array) -> mx.array:
        for _ in range(CALLS):
            x = function(x, *weights)
        return x

    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        gradients = mx.vjp(chain, [x, *weights], [x])
        times.append(time.perf_counter() - start)
        del gradients
    return statistics.median(times) / CALLS * 1e6


def main() -> None:
    heads, rows = mx.zeros((1, 16, 2048, 128), mx.bfloat16), mx.zeros((1, 2048, 2048), mx.bfloat16)
    base = nn.Linear(2048, 2048, bias=False)
    base.set_dtype(mx.bfloat16)
    lm.patch(layer := LoRALinear.from_base(base.freeze()), verify=False)
    ids = mx.arange(2048)[None] // 256

    def adapted(x: mx.array, a: mx.array, b: mx.array) -> Any:
        dict.update(layer, lora_a=a, lora_b=b)
        return layer(x)

    def attend(**options: Any) -> Callable[..., mx.array]:
        return lambda q, k, v: mlx_ops.attention(q, k, v, scale=0.1, mask="causal", **options)

    cases = {
        "Softmax": (lambda x: mlx_ops.softmax(x, -1), rows),
        "A fused softmax": (mlx_ops.fuse(lambda x: mx.softmax(x, -1)), rows),
        "Attention with a softcap": (attend(softcap=50.0), heads, heads, heads),
        "Packed attention": (attend(segments=ids), heads, heads, heads),
        "A LoRA layer": (adapted, rows, layer.lora_a, layer.lora_b),
    }
    for name, (function, *arrays) in cases.items():
        print(f"{name}: {_microseconds(function, *arrays):.0f} us")  # type: ignore[arg-type]


if __name__ == "__main__":
    with (
        patch.object(mx.fast, "metal_kernel", _stub),
        patch.object(backends, "_device_backend", lambda device: "metal"),
        patch.object(record, "has_passed", lambda context, key: True),  # No stub would pass.
        mx.stream(mx.cpu),
    ):
        main()
