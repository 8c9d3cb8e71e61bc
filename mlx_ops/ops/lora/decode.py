"""A LoRA update in one launch, for the few rows of a decode step."""

import mlx.core as mx

from mlx_ops.ops.lora import linear
from mlx_ops.ops.lora.layer import ONLY_UPDATE, Layer
from mlx_ops.runtime import launch
from mlx_ops.runtime.autodiff import one_by_one
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import SIMD, Arrays, Function, ceil_div, settings_of
from mlx_ops.runtime.plan import Op, Plan, run
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct
from mlx_ops.runtime.verification.examples import Maker
from mlx_ops.runtime.verification.kernels import Verification

_THREADS, _THREAD_COLUMNS = 256, 4
# Every threadgroup reads all of `lora_a`. Beyond this size, two tiled launches take its place.
MAX_DOWN_ELEMENTS = 1 << 18


def _kernel(down_type: mx.Dtype, rank: int) -> Kernel:
    lanes = 1 << (rank // 4 - 1).bit_length()
    constants = {"RANK": rank, "LANES": lanes, "THREADS": _THREADS, "COLUMNS": _THREAD_COLUMNS}
    return Kernel(
        "lora_decode",
        ("lora/decode.h",),
        struct("Config", {"A": TYPE_NAMES[down_type]}, constants),
        "ops::lora_decode<ops::Config>(args, place, memory);\n",
        contiguous=True,
        memory_words=_THREADS // SIMD * rank,
        threads=_THREADS,
    )


def _op(context: Context, layer: Layer) -> Op:
    def forward(arrays: Arrays) -> Arrays:
        x, addend, down, up = arrays
        (inputs, rank), outputs = down.shape, up.shape[1]
        rows = x.size // inputs
        results = launch.launch(
            context,
            _kernel(down.dtype, rank),
            {"x": x, "addend": addend, "a": down, "b": up},
            {"out": (addend.shape, addend.dtype)},
            launch.split_grid(rows, ceil_div(outputs, _THREADS * _THREAD_COLUMNS), _THREADS),
            settings_of(rows=rows, inputs=inputs, outputs=outputs, scale=layer.scale),
        )
        return [results["out"]]

    def definition(arrays: Arrays) -> Arrays:
        x, *own = arrays
        return [layer.definition(dict(zip(ONLY_UPDATE, own, strict=True)), x, x)]

    def example(arrays: Arrays, make: Maker) -> Arrays:
        x = make.normal(arrays[0].shape, arrays[0].dtype)
        return [x, *layer.example(dict(zip(ONLY_UPDATE, arrays[1:], strict=True)), make, x)]

    how = Verification(example)
    return Op(context, forward, definition, batching=one_by_one, replays=True, verification=how)


def _plan(context: Context, arrays: Arrays, scale: float) -> Function:
    (x, *own), layer = arrays, Layer(ONLY_UPDATE, float(scale))
    a = dict(zip(ONLY_UPDATE, own, strict=True))
    if linear.supports(context, {"x": x}, [(layer, a)]):
        rank = len(a["lora_b"])
        if rank % 4 == 0 and rank <= 4 * SIMD and a["lora_a"].size <= MAX_DOWN_ELEMENTS:
            return Plan(cached(_op, context, layer))
    return lambda given: linear.adapted({"x": given[0]}, [(layer, given[1:])])


def update(x: mx.array, addend: mx.array, down: mx.array, up: mx.array, scale: float) -> Arrays:
    """`addend + scale * x @ down @ up` in a list, which is empty if no kernel takes it."""
    return run(_plan, None, [x, addend, down, up], scale)
