"""The kernels that a Mac would launch for attention. As a command, it updates the docs."""

from pathlib import Path

import mlx.core as mx
import pytest

import mlx_ops
from bench.report import filled
from mlx_ops.measure.tables import markdown
from tests.helpers import pull
from tests.metal import Mac

PAGE = Path(__file__).parents[3] / "docs/reference/routes.md"
LENGTH = 1024

# The queries, the head size and the options of each kind of call.
CALLS = {
    "Causal, or no mask": (LENGTH, 128, {"mask": "causal"}),
    "8 queries or fewer": (8, 128, {"mask": "causal"}),
    "A window": (LENGTH, 128, {"mask": "causal", "window_size": 128}),
    "A mask array": (LENGTH, 128, {"mask": mx.tri(LENGTH, LENGTH, 0, mx.bool_)}),
    "Sinks": (LENGTH, 128, {"sinks": mx.zeros(4, mx.bfloat16)}),
    "Head size 192 or 256": (LENGTH, 256, {"mask": "causal"}),
    "The same with `force_fused`": (LENGTH, 256, {"mask": "causal", "force_fused": True}),
    "A head size that MLX lacks, such as 32": (LENGTH, 32, {"mask": "causal"}),
    "A softcap": (LENGTH, 128, {"softcap": 30.0}),
    "Segments": (LENGTH, 128, {"segments": mx.arange(LENGTH) // 100}),
}


def launches(mac, call, gradient):
    """The launches that multiply tiles, forward and backward."""
    queries, size, options = CALLS[call]
    arrays = [mx.zeros((1, h, n, size), mx.bfloat16) for h, n in [(4, queries), *[(2, LENGTH)] * 2]]

    def attend(*qkv):
        return mlx_ops.attention(*qkv, scale=0.1, **options)

    results = pull(attend, arrays, arrays[0]) if gradient else [attend(*arrays)]
    helpers = ("summarize_segments", "summarize_mask", "merge_splits", "attention_statistics")
    return [name for name in mac.launches(results) if name not in helpers]


def _cell(names):
    if all(name.startswith("attention_") for name in names):
        return "Ours"
    return " and ".join(dict.fromkeys(name.removesuffix(", backward") for name in names))


def page(mac):
    rows = [[call, *(_cell(launches(mac, call, g)) for g in (False, True))] for call in CALLS]
    table = markdown(["Call", "Without a gradient", "Both passes, with a gradient"], rows, left=3)
    return filled(PAGE, {"metal routes": table})


if __name__ == "__main__":
    (stand_in := Mac(pytest.MonkeyPatch())).without_running_kernels()
    PAGE.write_text(page(stand_in), "utf-8")
