"""`attention`: its checks, and the choice between our kernels, MLX's and the reference."""

from functools import partial
from typing import Any, Literal, overload

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.attention import builtin, reference
from mlx_ops.ops.attention.call import UNLIMITED, Options
from mlx_ops.ops.attention.flash import Flash
from mlx_ops.ops.checks import Mask
from mlx_ops.runtime import matrix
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
        force_fused: Accepted as in MLX. It changes nothing, since a fused kernel is always chosen
            where there is one.
        softcap: Bounds the scaled scores by `softcap * tanh(scores / softcap)`.
        segments: An integer id for each position, `(S,)` or `(B, S)`. A query sees only keys with
            its own id. A negative id is padding, and sees nothing.
        return_logsumexp: Also return the logsumexp of each query's scores and sink.
        stream: The stream or device to run on.

    Returns:
        An array of shape `(B, heads, L, Dv)`. With `return_logsumexp`, that and a float32 array of
        shape `(B, heads, L)`.
    """
    context = context_of(stream)
    q, k, v = check.array(_OP, "q", q), check.array(_OP, "k", k), check.array(_OP, "v", v)
    _check_shapes(q, k, v)
    dtype = mx.result_type(q, k, v)
    if not mx.issubdtype(dtype, mx.floating):
        raise TypeError(f"[{_OP}] q, k and v must be floats, got {dtype}.")
    scale, cap = check.scale(_OP, scale), check.softcap(_OP, softcap)
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    reach = _reach(window_size, max(queries, keys))

    with mx.stream(context.stream):
        named = {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}
        if sinks is not None:
            named["sinks"] = _sinks(sinks, heads)
        if segments is not None:
            named["segments"] = _segments(segments, batch, queries, keys)
        mask, causal = check.mask(_OP, mask, (batch, heads, queries, keys), None)
        if mask is not None:
            named["mask"] = mask
        after = 0 if causal else reach
        options = Options(scale, cap, reach, after, bool(return_logsumexp), tuple(named))
        results = _run(context, options, list(named.values()))
    return (results[0], results[1]) if return_logsumexp else results[0]


def _check_shapes(q: mx.array, k: mx.array, v: mx.array) -> None:
    problem = None
    if not q.ndim == k.ndim == v.ndim == 4:
        problem = "q, k and v must have shape (batch, heads, length, features)"
    elif k.shape[:3] != v.shape[:3]:
        problem = "k and v must have the same batch, heads and length"
    elif (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        problem = "q and k must have the same batch and features"
    elif k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        problem = "the heads of q must be a multiple of those of k"
    if problem:
        raise ValueError(f"[{_OP}] {problem}, got q {q.shape}, k {k.shape} and v {v.shape}.")


def _reach(window_size: Any, length: int) -> int:
    """How many positions to either side the window shows."""
    size = check.integer(_OP, "window_size", window_size)
    if size == 0 or size < -1:
        raise ValueError(f"[{_OP}] window_size must be positive, or -1 for none, got {size}.")
    return size - 1 if 0 < size < length else UNLIMITED


def _sinks(value: Any, heads: int) -> mx.array:
    sinks = check.real(_OP, "sinks", value)
    if sinks.shape != (heads,):
        raise ValueError(f"[{_OP}] sinks must have shape {(heads,)}, got {sinks.shape}.")
    return sinks.astype(check.promoted(sinks.dtype))


def _segments(value: Any, batch: int, queries: int, keys: int) -> mx.array:
    """The ids as `(B, S)`, in a type of at least 32 bits that holds them all."""
    ids = check.array(_OP, "segments", value)
    if not mx.issubdtype(ids.dtype, mx.integer):
        raise TypeError(f"[{_OP}] segments must be integers, got {ids.dtype}.")
    if ids.shape not in ((keys,), (1, keys), (batch, keys)):
        raise ValueError(
            f"[{_OP}] segments must have shape {(keys,)} or {(batch, keys)}, got {ids.shape}."
        )
    if queries > keys:
        raise ValueError(
            f"[{_OP}] segments need a position for each query, got {queries} queries "
            f"and {keys} keys."
        )
    return mx.broadcast_to(ids.astype(mx.int32) if ids.itemsize < 4 else ids, (batch, keys))


def _run(context: Context, options: Options, arrays: Arrays) -> Arrays:
    q, k, v = arrays[:3]
    if 0 in (q.size, k.size, v.size) or context.exporting:
        return reference.definition(options, arrays)
    dtypes, sizes = tuple([array.dtype for array in arrays]), (k.shape[3], v.shape[3])
    has_kernels = context.has_kernels() and mx.float64 not in dtypes
    units = matrix.units_for(context.backend, q.dtype) if has_kernels else None
    if units is None or max(sizes) > matrix.WIDTHS[-1]:
        return reference.in_blocks(context, options, arrays)

    flash = cached(Flash, context, options, units, dtypes, sizes, q.shape[1] // k.shape[1])
    transformed = may_be_transformed()
    if transformed and (fused := builtin.with_backward(context.backend, options, arrays)):
        return fused
    # Behind MLX's forward pass, our backward pass must first run ours. That is worth it where
    # MLX's is much the faster, as on some Macs, and where a gradient is unlikely.
    if not transformed or context.backend == "metal" or q.shape[2] <= builtin.FEW_QUERIES:
        fused = builtin.forward(context.backend, options, arrays)
        if fused and transformed:
            return flash.with_forward(partial(builtin.forward, context.backend, options))(arrays)
        if fused:
            return fused
    return flash.run(arrays)
