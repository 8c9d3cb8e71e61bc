"""The RMS norm of each head or token, with its scale and gate in the same pass."""

import mlx.core as mx

from mlx_ops.ops.elementwise import activations
from mlx_ops.ops.scores import widen
from mlx_ops.runtime import launch
from mlx_ops.runtime.autodiff import Pullback, one_by_one
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import SIMD, Arrays, Named, ceil_div, settings_of
from mlx_ops.runtime.passes import broadcast
from mlx_ops.runtime.plan import Op
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct
from mlx_ops.runtime.verification.examples import Maker
from mlx_ops.runtime.verification.kernels import Verification

_THREADS = 256
MAX_BYTES = 4 * 16 * _THREADS  # in a row, of which a thread holds up to four packs
_INPUTS = ("x", "gate", "weight", "cotangent")


def supports(context: Context, a: Named) -> bool:
    """Whether the kernel takes `x`, and any `gate` of its shape and `weight` for its last axis."""
    x = a["x"]
    if not context.has_kernels(x.dtype) or not 2 <= x.ndim <= 4 or not x.size:
        return False
    width = x.shape[-1] * x.dtype.size
    shapes = {"x": x.shape, "gate": x.shape, "weight": x.shape[-1:]}
    alike = all((each.shape, each.dtype) == (shapes[name], x.dtype) for name, each in a.items())
    return (
        alike
        and width % 16 == 0
        and width <= MAX_BYTES
        and x.size // x.shape[-1] < launch.LARGE_ARRAY
    )


def definition(a: Named, eps: float, scale: float) -> mx.array:
    x = widen(a["x"])
    y = x * (scale / mx.sqrt((x * x).mean(-1, keepdims=True) + eps)) * a.get("weight", 1)
    return (y * activations.silu(widen(a["gate"])) if "gate" in a else y).astype(a["x"].dtype)


def _kernel(
    backend: str, dtype: mx.Dtype, lanes: int, packs: int, gated: bool, backward: bool
) -> Kernel:
    constants = {"LANES": lanes, "PACKS": packs, "GATED": gated, "BACKWARD": backward}
    return Kernel(
        "head_norm" + "_backward" * backward,
        (*("elementwise/cuda_math.h",) * (backend == "cuda"), "recurrent/norm.h"),
        struct("Config", {"T": TYPE_NAMES[dtype]}, constants),
        "ops::normalize<ops::Config>(args, place, (threadgroup float*)memory);\n",
        strides=_INPUTS,
        optional=(*_INPUTS[1:], "dgate"),
        memory_words=2 * _THREADS // SIMD,
    )


def _run(context: Context, a: Named, eps: float, scale: float) -> Arrays:
    """The result or, given a `cotangent`, the gradients of `x` and any `gate`."""
    x, gated, backward = a["x"], "gate" in a, "cotangent" in a
    batch, length, heads, size = shape = (1,) * (4 - x.ndim) + x.shape
    packs = size * x.dtype.size // 16
    lanes = min(1 << (packs - 1).bit_length(), _THREADS)
    results = launch.launch(
        context,
        cached(_kernel, context.backend, x.dtype, lanes, ceil_div(packs, lanes), gated, backward),
        {name: broadcast(each, shape) for name, each in a.items()},
        dict.fromkeys(("out", "dgate")[: 1 + (gated and backward)], (x.shape, x.dtype)),
        launch.linear_grid(ceil_div(x.size // size * lanes, _THREADS), _THREADS),
        settings_of(batch=batch, length=length, heads=heads, size=size, eps=eps, scale=scale),
    )
    return [*results.values()]


def _example(arrays: Arrays, make: Maker) -> Arrays:
    return [make.normal((*make.rows(x.shape[:-1]), x.shape[-1]), x.dtype, 2.0) for x in arrays]


def _function(context: Context, names: tuple[str, ...], eps: float, scale: float) -> Op:
    def named(arrays: Arrays) -> Named:
        return dict(zip((*names, "cotangent"), arrays, strict=False))

    def reference(arrays: Arrays) -> Arrays:
        return [definition(named(arrays), eps, scale)]

    def weight_gradient(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        a = named(arrays)
        terms = cotangents[0].astype(mx.float32) * mx.fast.rms_norm(
            a["x"].astype(mx.float32), None, eps
        )
        terms = terms * activations.silu(a["gate"]) if "gate" in a else terms
        return [(terms.flatten(0, -2).sum(0) * scale).astype(a["weight"].dtype)]

    inputs = tuple(names.index(name) for name in ("x", "gate") if name in names)
    pullbacks = [Pullback(inputs, lambda a, g, _: _run(context, named(a + g), eps, scale))]
    if "weight" in names:  # It is seldom trained.
        pullbacks.append(Pullback((names.index("weight"),), weight_gradient, plain=True))
    return Op(
        context,
        lambda arrays: _run(context, named(arrays), eps, scale),
        reference,
        pullbacks,
        batching=one_by_one,
        verification=Verification(_example, exact=True),
    )


def head_norm(context: Context, a: Named, eps: float, scale: float = 1.0) -> mx.array:
    """`rms_norm(x) * scale * weight * silu(gate)`, for arrays that `supports` takes."""
    return cached(_function, context, tuple(a), float(eps), float(scale))([*a.values()])[0]
