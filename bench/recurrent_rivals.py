"""The gated delta rule in Flash Linear Attention, replayed from a CUDA graph. Needs `fla-core`.

As a command, it prints its errors and ours against float64 on a long sequence.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

import mlx_ops
from bench.rivals import STREAM, replayed
from mlx_ops.families.recurrent import oracle as recurrent_oracle
from mlx_ops.families.recurrent.benchmarks import SETTINGS, Setting
from mlx_ops.families.stock import with_backward
from mlx_ops.measure.accuracy import exact
from mlx_ops.measure.tables import markdown

NAME = "FLA"


def _step(setting: Setting, arrays: list[mx.array], backward: bool) -> Callable[[], Any]:
    """It gives the output, and then any gradients. That of the decays is for their logarithms."""
    g, q, k, v, gamma, beta = (
        torch.from_numpy(np.array(x.astype(mx.float32))).cuda() for x in arrays[:6]
    )
    g, inputs = g.bfloat16(), [q.bfloat16(), k.bfloat16(), v.bfloat16(), gamma.log(), beta]
    inputs = [x.requires_grad_(backward) for x in inputs]
    options = {"cu_seqlens": torch.tensor([0, *setting.ends()]).cuda()} if setting.packed else {}

    def step() -> Any:
        output = chunk_gated_delta_rule(*inputs, scale=1.0, **options)[0]
        return [output.detach(), *(torch.autograd.grad(output, inputs, g) if backward else ())]

    return step


def prepare(
    setting: Setting, backward: bool, batch: int, rounds: int
) -> Callable[[], dict[str, float]]:
    """The function that gives its time in µs and its peak in MiB."""

    def measured() -> dict[str, float]:
        with torch.cuda.stream(STREAM):
            (step := _step(setting, setting.inputs(), backward))()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            step()
            peak = torch.cuda.max_memory_allocated() - before
        time = replayed(step, batch, rounds)
        return {f"{NAME}, µs": time, f"{NAME}, MiB": round(peak / 2**20, 1)}

    def released() -> dict[str, float]:
        found = measured()
        torch.cuda.empty_cache()
        return found

    return released


def _first_heads(x: Any) -> Any:
    """The heads that share the first key head. The loop in float64 would take too long for all."""
    return x[:, :, : x.shape[2] // 16]


def errors() -> str:
    """A table of the norm of each result's error over that of the result."""
    arrays = (setting := SETTINGS["1 x 32,768"]).inputs()
    arrays[4][..., 0] = arrays[4][..., 0] ** 1e-3  # One head forgets very slowly.
    ours = with_backward(lambda *a: mlx_ops.gated_delta_update(*a)[0], 5)(*arrays)
    ours[4] = ours[4] * arrays[4]
    ours = [*map(_first_heads, ours)]
    theirs = [_first_heads(x).double().cpu().numpy() for x in _step(setting, arrays, True)()]
    state, (g, *inputs) = np.zeros((1, 2, 128, 128)), map(exact, map(_first_heads, arrays))
    output, _, *gradients, _ = recurrent_oracle.recurrence([*inputs, state], [g, state])
    gradients[3] *= inputs[3]
    names = "output", "dq", "dk", "dv", "d log(gamma)", "dbeta"
    rows = [
        (name, *(f"{np.linalg.norm(x - want) / np.linalg.norm(want):.2e}" for x in (exact(a), b)))
        for name, want, a, b in zip(names, [output, *gradients], ours, theirs, strict=True)
    ]
    return markdown(["Result", "Ours", NAME], rows, left=1)


if __name__ == "__main__":
    mx.random.seed(0)
    print(errors())
