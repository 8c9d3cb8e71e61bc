"""When and how a call goes to MLX's own fused attention."""

import mlx.core as mx

from mlx_ops.ops.attention.arguments import UNLIMITED, Options
from mlx_ops.ops.attention.launch_configs import ROUTES, width_bucket
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import Arrays

# MLX gives the backward pass to cuDNN only for lengths that are multiples of this.
CUDNN_MULTIPLE = 128
LEAST_PADDED_LENGTH = 1024  # On shorter calls, padding wastes more than cuDNN gains.
LONGEST_OWN_WINDOW = 512  # Up to this window, our kernels train faster than cuDNN.
FEW_QUERIES = 16
WIDEST_DECODED_HEAD = 128  # On wider heads, our decode step is faster than MLX's on CUDA.


def tuned_choice(context: Context, options: Options, arrays: Arrays, training: bool) -> str | None:
    """Whose kernels tuning has found faster, if the call is a plain one with many queries."""
    q, _, v, *more = arrays
    if more or options.before < UNLIMITED or q.shape[2] < LEAST_PADDED_LENGTH:
        return None
    return ROUTES[training].choices(context, q.dtype).get(width_bucket((q.shape[3], v.shape[3])))


def forward(backend: str, options: Options, arrays: Arrays) -> Arrays:
    """The output of MLX's fused forward pass, or nothing if it has none that gives our answer.

    It has no softcap, segments or logsumexp, and does not give zeros for a query that sees nothing.
    It may take the max before it scales, which is right only for a positive scale.
    """
    o, (q, k, v, *more) = options, arrays
    windowed, causal = o.before < UNLIMITED, o.after == 0 and q.shape[2] > 1
    if o.cap is not None or o.scale <= 0 or o.logsumexp or o.names[3:] not in ((), ("sinks",)):
        return []
    if (windowed or causal) and q.shape[2] > k.shape[2]:
        return []
    # This is the only kind of window for which cuDNN has been measured.
    if windowed and backend == "cuda" and not (causal and q.shape[2] == k.shape[2]):
        return []
    if more and more[0].dtype != q.dtype:  # MLX would round the sinks.
        return []
    try:
        output = mx.fast.scaled_dot_product_attention(
            q,
            k,
            v,
            scale=o.scale,
            window_size=o.before + 1 if windowed else -1,
            mask="causal" if causal else None,
            sinks=more[0] if more else None,
            force_fused=True,
        )
    except ValueError:  # This is how MLX says, before any launch, that it has no kernel.
        return []
    return [output]


def with_backward(backend: str, options: Options, arrays: Arrays) -> Arrays:
    """The output of MLX's fused forward pass, or nothing unless its backward pass is fused too.

    Under a causal mask no query sees what is added after the last key, so lengths can be padded.
    """
    queries, keys = arrays[0].shape[2], arrays[1].shape[2]
    if backend != "cuda" or len(arrays) > 3 or (keys - queries) % CUDNN_MULTIPLE:
        return []
    if options.before < LONGEST_OWN_WINDOW:
        return []
    if (padding := -queries % CUDNN_MULTIPLE) == 0:
        return forward(backend, options, arrays)
    if options.after != 0 or queries < LEAST_PADDED_LENGTH:
        return []
    widths = [(0, 0), (0, 0), (0, padding), (0, 0)]
    padded = [mx.pad(array, widths) for array in arrays]
    return [output[:, :, :queries] for output in forward(backend, options, padded)]
