"""When and how a call goes to MLX's own fused attention. docs/ops.md has the rules as tables.

The functions that take a call give its results, or an empty list if our kernels should run it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

from mlx_ops.ops.attention import visibility
from mlx_ops.ops.attention.arguments import UNLIMITED, Options
from mlx_ops.ops.attention.launch_configs import ROUTES, Kind, width_bucket
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.internals import outputs_of_op, with_contiguous_cotangent
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.tuned import BUILTIN, KERNEL

MIN_TUNED_LENGTH = 1024

# Up to this many queries, MLX uses a kernel for decoding. On Metal, that one has no gradient.
MAX_VECTOR_QUERIES = 8
MIN_WIDE_HEAD = 192  # From this size on, MLX often finds its unfused path the faster on Metal.

# MLX gives the backward pass to cuDNN only for lengths that are multiples of this.
CUDNN_MULTIPLE = 128
MIN_PADDED_LENGTH = 1024  # On shorter calls, padding wastes more than cuDNN gains.
LONGEST_OWN_WINDOW = 512  # Up to this window, our kernels train faster than cuDNN.
FEW_QUERIES = 16
WIDEST_DECODED_HEAD = 128  # On wider heads, our decode step is faster than MLX's on CUDA.

# Set for a model's arrays, which are mostly views of `(B, length, heads, features)`.
heads_are_adjacent = ContextVar("heads_are_adjacent", default=False)


def _laid_out(
    array: mx.array, contiguous: Callable[[mx.array], mx.array] = mx.contiguous
) -> mx.array:
    """The array in a layout that cuDNN is right on, and that is likely to need no copy."""
    if heads_are_adjacent.get() and array.shape[2] > FEW_QUERIES:
        return contiguous(array.swapaxes(1, 2)).swapaxes(1, 2)
    return contiguous(array)


def tuned_choice(context: Context, kind: Kind, q: mx.array, v: mx.array) -> str | None:
    """Whose kernels tuning has found faster, if the call has many queries."""
    if q.shape[2] < MIN_TUNED_LENGTH:
        return None
    return ROUTES[kind].choices(context, q.dtype).get(width_bucket((q.shape[3], v.shape[3])))


def _inference_kind(options: Options) -> Kind:
    if "mask" in options.names:
        return "masked"
    return "windowed" if options.before < UNLIMITED else "plain"


def _is_differentiating() -> bool:
    """Whether MLX's attention on Metal now prepares for a gradient. It then refuses mask arrays."""
    x = mx.zeros((1, 1, 2 * MAX_VECTOR_QUERIES, 64))
    return fused("metal", x, x, x, True, scale=1.0, mask=x[..., :1]) is None


def _is_differentiating_on_cuda() -> bool:
    """The same on CUDA, where it then makes a logsumexp beside the output."""
    x = mx.zeros((1, 1, CUDNN_MULTIPLE, 64), mx.float16)
    output = fused("cuda", x, x, x, True, scale=1.0)
    return output is None or outputs_of_op(output, "ScaledDotProductAttention") != 1


def _mlx_has(o: Options) -> bool:
    """MLX's attention has no softcap, segments or logsumexp.

    It may take the max before it scales, which is right only for a positive scale.
    """
    return o.cap is None and o.scale > 0 and not o.logsumexp and "segments" not in o.names


def expects_no_gradient(context: Context, options: Options, arrays: Arrays) -> bool:
    """Whether to take cuDNN's forward pass inside a transform, though it has no backward pass.

    A call that is only compiled seldom gets a gradient. If it does, our kernels run both passes.
    """
    q, _, v, *_ = arrays
    if context.backend != "cuda" or "mask" in options.names:
        return False
    if q.shape[2] <= FEW_QUERIES:
        return q.shape[3] <= WIDEST_DECODED_HEAD
    if options.before < UNLIMITED or q.shape[2] % CUDNN_MULTIPLE == 0 or not _mlx_has(options):
        return False
    return tuned_choice(context, "plain", q, v) != KERNEL and not _is_differentiating_on_cuda()


def on_metal(
    context: Context, options: Options, arrays: Arrays, transformed: bool, force_fused: bool
) -> Arrays:
    """MLX takes every call that it has a fused kernel for, unless tuning says otherwise."""
    q, _, v, *more = arrays
    kind = _inference_kind(options)
    if transformed and _is_differentiating():
        if more or kind != "plain" or q.shape[2] <= MAX_VECTOR_QUERIES:
            return []  # MLX's backward pass would hold all the scores, or fail.
        kind, force_fused = "training", True
    if tuned_choice(context, kind, q, v) == KERNEL:
        return []
    return forward("metal", options, arrays, force_fused)


def on_cuda(context: Context, options: Options, arrays: Arrays, transformed: bool) -> Arrays:
    """MLX takes the calls for which cuDNN was measured faster on an H100, or by tuning."""
    q, _, v, *_ = arrays
    kind = _inference_kind(options)
    if transformed:
        tuned = kind == "plain" and tuned_choice(context, "training", q, v)
        return [] if tuned == KERNEL else _with_backward(options, arrays)
    choice = tuned_choice(context, kind, q, v) or (KERNEL if kind == "masked" else BUILTIN)
    return forward("cuda", options, arrays) if choice == BUILTIN else []


def fused(
    backend: str, q: mx.array, k: mx.array, v: mx.array, force_fused: bool, **options: Any
) -> mx.array | None:
    """MLX's attention, or None if it has no fused kernel for the call."""
    attention = mx.fast.scaled_dot_product_attention
    try:
        output = attention(q, k, v, **options, force_fused=True)
    except ValueError:  # This is how MLX says, before any launch, that it has no kernel.
        return None
    wide = q.shape[3] >= MIN_WIDE_HEAD and q.shape[2] > MAX_VECTOR_QUERIES
    if wide and backend == "metal" and not force_fused:
        return attention(q, k, v, **options)
    return output


def forward(backend: str, options: Options, arrays: Arrays, force_fused: bool = True) -> Arrays:
    """MLX's forward pass, if it has one that gives our answer."""
    o, a = options, options.named(arrays)
    q, k, v, sinks = a["q"], a["k"], a["v"], a.get("sinks")
    windowed, causal = o.before < UNLIMITED, o.after == 0 and q.shape[2] > 1
    if not _mlx_has(o):
        return []
    if (windowed or causal) and (q.shape[2] > k.shape[2] or "mask" in a):
        return []
    # This is the only kind of window for which cuDNN has been measured.
    if windowed and backend == "cuda" and not (causal and q.shape[2] == k.shape[2]):
        return []
    if sinks is not None and sinks.dtype != q.dtype:  # MLX would round the sinks.
        return []
    if backend == "cuda":
        # cuDNN refuses some views and is wrong on others. But decoding must read a cache in place.
        q = _laid_out(q)
        k, v = (k, v) if q.shape[2] <= FEW_QUERIES else (_laid_out(k), _laid_out(v))

    # Only Metal's kernel for decoding skips hidden keys, and gives zeros if all are hidden.
    shown = None
    if "mask" in a and (backend == "cuda" or q.shape[2] > MAX_VECTOR_QUERIES):
        shown = visibility.visible_under_mask(o, a)
        k, v = (mx.where(visibility.seen_keys(shown, k.shape[1]), x, 0) for x in (k, v))
    given = {"scale": o.scale, "window_size": o.before + 1 if windowed else -1, "sinks": sinks}
    mask = "causal" if causal else a.get("mask")
    if (output := fused(backend, q, k, v, force_fused, mask=mask, **given)) is None:
        return []
    return [output if shown is None else mx.where(visibility.seeing_queries(shown), output, 0)]


def _with_backward(options: Options, arrays: Arrays) -> Arrays:
    """cuDNN's forward pass, if it has the backward pass too.

    Under a causal mask no query sees what is added after the last key, so lengths can be padded.
    Its gradients have been wrong where only the cotangent's layout differed from an earlier call's,
    so every array gets the same one.
    """
    queries, keys = arrays[0].shape[2], arrays[1].shape[2]
    if len(arrays) > 3 or (keys - queries) % CUDNN_MULTIPLE or options.before < LONGEST_OWN_WINDOW:
        return []
    if (padding := -queries % CUDNN_MULTIPLE) == 0:
        outputs = forward("cuda", options, arrays)
        return [_laid_out(output, with_contiguous_cotangent) for output in outputs]
    if options.after != 0 or queries < MIN_PADDED_LENGTH:
        return []
    widths = [(0, 0), (0, 0), (0, padding), (0, 0)]
    padded = [mx.pad(array, widths) for array in arrays]
    return [output[:, :, :queries] for output in forward("cuda", options, padded)]
