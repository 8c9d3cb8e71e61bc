"""`attention`: its checks, and the choice between our kernels, MLX's and the reference."""

from functools import partial
from typing import Any, Literal, overload

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.attention import arguments, builtin, reference, visibility
from mlx_ops.ops.attention.arguments import Options
from mlx_ops.ops.attention.flash import Flash, units_for
from mlx_ops.ops.checks import Mask
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.internals import may_be_transformed
from mlx_ops.runtime.launch import Arrays

_OP = "attention"


@overload
def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    window_size: int = -1,
    mask: Mask = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    softcap: float | None = None,
    segments: mx.array | None = None,
    return_logsumexp: Literal[False] = False,
    stream: StreamOrDevice = None,
) -> mx.array: ...


@overload
def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    window_size: int = -1,
    mask: Mask = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    softcap: float | None = None,
    segments: mx.array | None = None,
    return_logsumexp: Literal[True],
    stream: StreamOrDevice = None,
) -> tuple[mx.array, mx.array]: ...


def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    window_size: int = -1,
    mask: Mask = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    softcap: float | None = None,
    segments: mx.array | None = None,
    return_logsumexp: bool = False,
    stream: StreamOrDevice = None,
) -> mx.array | tuple[mx.array, mx.array]:
    """`softmax(q @ k.T, scale, softcap, mask, sinks) @ v`, keeping no L x S array.

    Query `i` stands at position `i + S - L`. A key is visible to it if the window, the mask and
    the segments all allow that. A query that sees no key gives zeros.

    Args:
        q: The queries, `(B, heads, L, D)`.
        k: The keys, `(B, KV heads, S, D)`. Each serves `heads / KV heads` adjacent query heads.
        v: The values, `(B, KV heads, S, Dv)`.
        scale: Multiplies the scores; usually `D ** -0.5`.
        window_size: A query sees only keys less than this many positions away. -1 is no window.
        mask: `"causal"`, or a bool or float array that broadcasts to `(B, heads, L, S)`.
        sinks: One more logit for each head, `(heads,)`, in the denominator only.
        force_fused: On Metal, rules out the unfused path that MLX prefers for wide heads, which
            holds all the scores. Elsewhere a fused kernel is chosen wherever there is one.
        softcap: Bounds the scaled scores by `softcap * tanh(scores / softcap)`.
        segments: An integer id for each position, `(S,)` or `(B, S)`. A query sees only keys with
            its own id. A negative id is padding, and sees nothing.
        return_logsumexp: Also return the logsumexp of each query's scores and sink.
        stream: The stream or device to run on.

    Returns:
        An array of shape `(B, heads, L, Dv)`. With `return_logsumexp`, that and a float32 array of
        shape `(B, heads, L)`.

    Example:
        >>> q = k = mx.zeros((1, 1, 2, 8))
        >>> v = mx.array([2.0, 4.0]).reshape(1, 1, 2, 1)
        >>> mlx_ops.attention(q, k, v, scale=1.0, mask="causal").flatten()
        array([2, 3], dtype=float32)
    """
    context = context_of(stream)
    q, k, v = check.array(_OP, "q", q), check.array(_OP, "k", k), check.array(_OP, "v", v)
    arguments.check_shapes(_OP, q.shape, k.shape, v.shape)
    dtype = mx.result_type(q, k, v)
    if not mx.issubdtype(dtype, mx.floating):
        raise TypeError(f"[{_OP}] q, k and v must be floats, got {dtype}.")
    with mx.stream(context.stream):
        options, arrays = arguments.checked(
            _OP,
            {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)},
            scale=scale,
            window_size=window_size,
            mask=mask,
            sinks=sinks,
            softcap=softcap,
            segments=segments,
            logsumexp=bool(return_logsumexp),
        )
        results = run(context, options, arrays, bool(force_fused))
    return (results[0], results[1]) if return_logsumexp else results[0]


def with_shared_prompts(
    q: mx.array, k: mx.array, v: mx.array, ids: mx.array, window_size: int, **given: Any
) -> mx.array:
    """Causal attention under the ids of `shared_prompts.py`. It takes scale, sinks and softcap."""
    dtype = mx.result_type(q, k, v)
    named = {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}
    options, arrays = arguments.checked(
        _OP, named, window_size=-1, mask="causal", segments=ids, **given
    )
    lookback = window_size - 1 if window_size > 0 else arguments.UNLIMITED
    return run(context_of(None), options._replace(lookback=lookback), arrays)[0]


def run(context: Context, options: Options, arrays: Arrays, force_fused: bool = False) -> Arrays:
    """The results of a checked call, by the best means that serves it."""
    q, k, v = arrays[:3]
    if 0 in (q.size, k.size, v.size) or context.exporting:
        return reference.definition(options, arrays)
    arrays = visibility.within_window(options, arrays)
    dtypes, sizes = tuple([array.dtype for array in arrays]), (k.shape[3], v.shape[3])
    results, transformed = [], may_be_transformed()
    forward_only = transformed and builtin.expects_no_gradient(context, options, arrays)
    if context.has_kernels(q.dtype) and context.backend == "metal":
        results = builtin.on_metal(context, options, arrays, transformed, force_fused)
    elif context.has_kernels(q.dtype) and not forward_only:
        results = builtin.on_cuda(context, options, arrays, transformed)
    if results:
        return results
    if (units := units_for(context, dtypes, sizes)) is None:
        return reference.in_blocks(context, options, arrays)

    flash = cached(Flash, context, options, units, dtypes, sizes, q.shape[1] // k.shape[1])
    if forward_only:
        forward = partial(builtin.forward, "cuda", options)
        if forward(arrays):
            return flash.with_forward(forward)(arrays)
    if q.shape[2] == 1 and not options.logsumexp:
        return flash.decode(arrays)
    return flash.run(arrays)[: 1 + options.logsumexp]
