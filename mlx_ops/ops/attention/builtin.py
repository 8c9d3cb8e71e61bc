"""When and how a call goes to MLX's own fused attention. docs/reference/routes.md has the rules."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_ops.ops.attention import visibility
from mlx_ops.ops.attention.arguments import UNLIMITED, Options
from mlx_ops.ops.attention.launch_configs import ROUTES, Kind, width_bucket
from mlx_ops.runtime import device, passes
from mlx_ops.runtime.autodiff import identity_with_vjp
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.internals.gradients import has_sibling
from mlx_ops.runtime.launch import Arrays, Function
from mlx_ops.runtime.tuned import BUILTIN, KERNEL

MIN_TUNED_LENGTH = 1024
# Up to this many queries, MLX uses a kernel for decoding. On Metal, that one has no gradient.
MAX_VECTOR_QUERIES = 8
MIN_WIDE_HEAD = 192  # From this size on, MLX often finds its unfused path the faster on Metal.
# MLX gives the backward pass to cuDNN only for lengths that are multiples of this.
CUDNN_MULTIPLE = 128
LONGEST_OWN_WINDOW = 512  # Up to this window, our kernels train faster than cuDNN.
FEW_QUERIES = 16
WIDEST_DECODED_HEAD = 128  # On wider heads, our decode step is faster than MLX's on CUDA.
# Every layer keeps its scores and probabilities. With this share of the GPU's memory for one array
# of them, 32 layers take a quarter of it.
UNFUSED_SHARE = 1 / 256

# A user may assign our op to MLX's name for it, so this is looked up once.
mlx_attention = mx.fast.scaled_dot_product_attention
_contiguous_cotangent = identity_with_vjp(lambda cotangents: [mx.contiguous(cotangents[0])])


class Mode(Enum):
    """What may happen to a call's result."""

    INFERENCE = "no transform is active"
    TRACING = "it is compiled or mapped, and a gradient is unlikely to follow"
    TRAINING = "its gradient is being taken"


def _laid_out(
    options: Options,
    array: mx.array,
    contiguous: Callable[[mx.array], mx.array] = passes.contiguous,
) -> mx.array:
    """The array in a layout that cuDNN is right on, and that is likely to need no copy."""
    if options.heads_are_adjacent and array.shape[2] > FEW_QUERIES:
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


def _mlx_has(o: Options) -> bool:
    """MLX's attention has no softcap, segments, functions or logsumexp.

    It may take the max before it scales, which is right only for a positive scale.
    """
    has_more = o.cap is not None or o.logsumexp or o.has_functions or "segments" in o.names
    return o.scale > 0 and not has_more


def _trains_on_metal(options: Options, arrays: Arrays) -> bool:
    """For any other call, MLX's backward pass on Metal would hold all the scores, or fail."""
    plain = len(arrays) == 3 and _inference_kind(options) == "plain"
    return plain and arrays[0].shape[2] > MAX_VECTOR_QUERIES


def _trains_unfused(context: Context, arrays: Arrays) -> bool:
    """Whether MLX's plain products should make a gradient on Metal that it has no kernel for.

    With neural accelerators they are estimated to take as little as a quarter of our kernels' time.
    """
    q, k, v = arrays[:3]
    tuned = ROUTES["unfused"].choices(context, q.dtype).get(width_bucket((q.shape[3], v.shape[3])))
    wanted = tuned == BUILTIN if tuned else device.has_neural_accelerators()
    if not wanted or q.shape[2] <= MAX_VECTOR_QUERIES:
        return False
    return q.nbytes // q.shape[3] * k.shape[2] <= UNFUSED_SHARE * device.gpu_memory()


def _trains_on_cuda(options: Options, arrays: Arrays) -> bool:
    aligned = all(array.shape[2] % CUDNN_MULTIPLE == 0 for array in arrays[:2])
    return aligned and len(arrays) == 3 and options.before >= LONGEST_OWN_WINDOW


def may_take_without_gradient(context: Context, options: Options, arrays: Arrays) -> bool:
    """Whether a call's route under a transform depends on whether a gradient is being taken."""
    q, _, v, *_ = arrays
    if not context.has_kernels(q.dtype) or not _mlx_has(options):
        return False
    if context.backend == "metal":
        return True
    if "mask" in options.names:
        return False
    if q.shape[2] <= FEW_QUERIES:
        return q.shape[3] <= WIDEST_DECODED_HEAD
    is_ragged = options.before == UNLIMITED and q.shape[2] % CUDNN_MULTIPLE != 0
    return is_ragged and tuned_choice(context, "plain", q, v) != KERNEL


def mode_under_a_transform(context: Context, arrays: Arrays) -> Mode:
    """MLX's attention prepares for a gradient only while one is being taken, and that shows.

    On Metal it then refuses mask arrays, and on CUDA it makes a logsumexp beside its output.
    """
    if context.is_dry:
        return Mode.TRAINING
    if context.backend == "metal":
        x = mx.zeros((1, 1, 2 * MAX_VECTOR_QUERIES, 64))
        is_training = fused("metal", x, x, x, True, scale=1.0, mask=x[..., :1]) is None
    elif arrays[0].shape[2] <= FEW_QUERIES:
        is_training = False  # Making the forward pass of so few queries again costs little.
    else:
        x = mx.zeros((1, 1, CUDNN_MULTIPLE, 64), mx.float16)
        output = fused("cuda", x, x, x, True, scale=1.0)
        is_training = output is None or has_sibling(output)
    return Mode.TRAINING if is_training else Mode.TRACING


def plan(
    context: Context, options: Options, arrays: Arrays, mode: Mode, force_fused: bool
) -> Function | None:
    """MLX's attention, if it should take calls on arrays like these.

    On Metal it takes every call that it has a fused kernel for, and on CUDA those for which cuDNN
    was measured faster on an H100. An M5 gives it short rows to train on too. Tuning overrules all.
    """
    (q, _, v, *_), backend, kind = arrays, context.backend, _inference_kind(options)
    if not context.has_kernels(q.dtype):
        return None
    must_fuse = force_fused or backend == "cuda" or mode is Mode.TRAINING
    function = partial(forward, backend, options, partial(fused, backend, force_fused=must_fuse))
    if mode is Mode.TRAINING:
        trains = (_trains_on_metal if backend == "metal" else _trains_on_cuda)(options, arrays)
        wanted = trains and (kind != "plain" or tuned_choice(context, "training", q, v) != KERNEL)
        if backend == "cuda":
            function = function if context.is_dry else partial(_with_cudnns_backward, options)
        elif not (force_fused or (trains and function(arrays))) and _trains_unfused(
            context, arrays
        ):
            wanted, function = True, partial(forward, backend, options, mlx_attention)
    else:
        default = KERNEL if (backend, kind) == ("cuda", "masked") else BUILTIN
        wanted = (tuned_choice(context, kind, q, v) or default) == BUILTIN
    return function if wanted and function(arrays) else None


def fused(
    backend: str, q: mx.array, k: mx.array, v: mx.array, force_fused: bool, **options: Any
) -> mx.array | None:
    """MLX's attention, or None if it has no fused kernel for the call."""
    try:
        output = mlx_attention(q, k, v, **options, force_fused=True)
    except ValueError:  # This is how MLX says, before any launch, that it has no kernel.
        return None
    wide = q.shape[3] >= MIN_WIDE_HEAD and q.shape[2] > MAX_VECTOR_QUERIES
    if wide and backend == "metal" and not force_fused:
        return mlx_attention(q, k, v, **options)
    return output


def forward(
    backend: str, options: Options, attend: Callable[..., mx.array | None], arrays: Arrays
) -> Arrays:
    """MLX's forward pass by `attend`, or an empty list if it has none that gives our answer."""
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
        q = _laid_out(o, q)
        k, v = (k, v) if q.shape[2] <= FEW_QUERIES else (_laid_out(o, k), _laid_out(o, v))

    # Only Metal's kernel for decoding skips hidden keys, and gives zeros if all are hidden.
    shown = None
    if "mask" in a and (backend == "cuda" or q.shape[2] > MAX_VECTOR_QUERIES):
        shown = visibility.visible_under_mask(o, a)
        k, v = (mx.where(visibility.seen_keys(shown, k.shape[1]), x, 0) for x in (k, v))
    given = {"scale": o.scale, "window_size": o.before + 1 if windowed else -1, "sinks": sinks}
    mask = "causal" if causal else a.get("mask")
    if (output := attend(q, k, v, mask=mask, **given)) is None:
        return []
    return [output if shown is None else mx.where(visibility.seeing_queries(shown), output, 0)]


def _with_cudnns_backward(options: Options, arrays: Arrays) -> Arrays:
    """cuDNN's gradients have been wrong where only the cotangent's layout differed from an earlier
    call's, so every cotangent gets the same one.
    """
    outputs = forward("cuda", options, partial(fused, "cuda", force_fused=True), arrays)
    return [_laid_out(options, each, lambda x: _contiguous_cotangent([x])[0]) for each in outputs]
