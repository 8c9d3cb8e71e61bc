"""Launches the kernel of `causal_conv1d`, which is in `kernels/recurrent/convolution.h`."""

import mlx.core as mx

from mlx_ops.runtime import launch
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import SIMD, Named, Outputs, ceil_div, settings_of
from mlx_ops.runtime.passes import apply, contiguous
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct

THREAD_CHANNELS = 4
_THREADS = 128

# The modes in the kernel's order, and the positions that a thread computes in each. The weights'
# gradients have the longest runs, since each run stores partial sums.
STEPS = {"output": 32, "input_gradient": 48, "weight_gradient": 64}


def _kernel(backend: str, mode: str, dtype: mx.Dtype, taps: int, silu: bool) -> Kernel:
    cotangent = "x" if mode == "output" else "cotangent"
    constants = {"MODE": list(STEPS).index(mode), "TAPS": taps, "SILU": silu}
    return Kernel(
        f"convolution_{mode}",
        (
            "matrix/metal.h" if backend == "metal" else "matrix/cuda/fragments.h",
            "recurrent/convolution.h",
        ),
        struct("Config", {"T": TYPE_NAMES[dtype]}, constants),
        f"ops::convolve<ops::Config>(args, args.{cotangent}, args.{cotangent}_strides, place);\n",
        strides=tuple(dict.fromkeys(("x", cotangent))),
        optional=("bias", "state", "order", "depth", "dstate"),
    )


def _run_length(mode: str, a: Named) -> int:
    return STEPS[mode] - (mode == "input_gradient") * (a["weight"].shape[1] - 1)


def _run(context: Context, mode: str, a: Named, silu: bool, outputs: Outputs) -> Named:
    (batch, length, channels), run = a["x"].shape, _run_length(mode, a)
    threads = min(ceil_div(channels, THREAD_CHANNELS * SIMD) * SIMD, _THREADS)
    groups = batch * ceil_div(length, run) * ceil_div(channels, THREAD_CHANNELS * threads)
    return launch.launch(
        context,
        cached(_kernel, context.backend, mode, a["x"].dtype, a["weight"].shape[1], silu),
        {name: x if name in ("x", "cotangent") else contiguous(x) for name, x in a.items()},
        outputs,
        launch.linear_grid(groups, threads),
        settings_of(
            batch=batch, length=length, channels=channels, run=run, runs=ceil_div(length, run)
        ),
    )


def output(context: Context, a: Named, silu: bool) -> mx.array:
    """`a` has `x` and `weight`, and any of `bias`, `state`, and `order` with `depth`."""
    return _run(context, "output", a, silu, {"out": (a["x"].shape, a["x"].dtype)})["out"]


def input_gradients(context: Context, a: Named, silu: bool, cotangent: mx.array) -> Named:
    """The gradients of `x` and any `state`."""
    names = {"x": "out"} | ({"state": "dstate"} if "state" in a else {})
    outputs = {name: (a[of].shape, a[of].dtype) for of, name in names.items()}
    found = _run(context, "input_gradient", a | {"cotangent": cotangent}, silu, outputs)
    return {of: found[name] for of, name in names.items()}


def weight_gradients(context: Context, a: Named, silu: bool, cotangent: mx.array) -> Named:
    """The gradients of `weight` and `bias`."""
    (batch, length, channels), taps, mode = a["x"].shape, a["weight"].shape[1], "weight_gradient"
    shape = batch * ceil_div(length, _run_length(mode, a)), taps + 1, channels
    partials = _run(context, mode, a | {"cotangent": cotangent}, silu, {"out": (shape, mx.float32)})
    sums = apply(lambda x: x.sum(0), partials["out"]).astype(a["x"].dtype)
    return {"weight": sums[:taps].swapaxes(0, 1)[..., None], "bias": sums[taps]}
