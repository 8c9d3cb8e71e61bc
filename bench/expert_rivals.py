"""A layer of experts on PyTorch's `grouped_mm`, with the gradients of its input and scores."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.rivals import seconds
from mlx_ops.families.experts.benchmarks import Setting

NAME = "grouped_mm"


def _layer(x: Any, scores: Any, indices: Any, gate_and_up: Any, down: Any) -> Any:
    """The gate and up projections are one product, as in Hugging Face's models."""
    experts, order = indices.flatten().sort()
    ends = torch.searchsorted(
        experts, torch.arange(1, len(down) + 1, device="cuda"), out_int32=True
    )
    gate, up = torch._grouped_mm(x[order // indices.shape[1]], gate_and_up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    rows = rows * scores.flatten()[order, None]
    return rows[order.argsort()].view(*indices.shape, -1).sum(1)


def prepare(setting: Setting, batch: int, rounds: int) -> Callable[[], dict[str, float]]:
    """The function that gives its time in µs and its peak in MiB, on the same routing as ours."""

    def measured() -> dict[str, float]:
        count, _, width, hidden = setting.sizes
        indices = torch.from_numpy(np.array(setting.inputs()[2], np.int64)).cuda()
        shapes = [(setting.tokens, width)] * 2 + [indices.shape]
        shapes += [(count, 2 * hidden, width), (count, width, hidden)]
        g, x, scores, *weights = (
            torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in shapes
        )
        weights = [w.mul_(w.shape[-1] ** -0.5) for w in weights]
        inputs = x.requires_grad_(), scores.requires_grad_()

        def step(_: None) -> Any:
            return torch.autograd.grad(_layer(*inputs, indices, *weights), inputs, g)

        step(None)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        time = statistics.median(seconds(step, None, batch) for _ in range(rounds))
        peak = torch.cuda.max_memory_allocated() - before
        return {f"{NAME}, µs": round(time * 1e6, 1), f"{NAME}, MiB": round(peak / 2**20, 1)}

    def released() -> dict[str, float]:
        found = measured()
        torch.cuda.empty_cache()
        return found

    return released
