"""`attention`: its checks, and the choice between our kernels, MLX's and the reference."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, overload

import mlx.core as mx

from mlx_ops.ops.attention import arguments, builtin, reference
from mlx_ops.ops.attention.arguments import Options, Request
from mlx_ops.ops.attention.builtin import Mode
from mlx_ops.ops.attention.flash import Flash, units_for
from mlx_ops.ops.attention.variants import functions
from mlx_ops.ops.attention.variants.block_mask import BlockMask
from mlx_ops.ops.checks import Mask
from mlx_ops.runtime.backends import Context, StreamOrDevice
from mlx_ops.runtime.cache import cached, plan_for
from mlx_ops.runtime.internals.leaves import leaves_can_be_counted
from mlx_ops.runtime.internals.transforms import may_be_transformed
from mlx_ops.runtime.launch import Arrays, Function
from mlx_ops.runtime.passes import apply
from mlx_ops.runtime.plan import Plan, run

_OP = "attention"
Segments = mx.array | tuple[mx.array, mx.array] | None


@overload
def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    window_size: int = -1,
    mask: Mask | BlockMask = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    softcap: float | None = None,
    segments: Segments = None,
    score_mod: Callable[..., mx.array] | None = None,
    operands: Sequence[Any] = (),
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
    mask: Mask | BlockMask = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    softcap: float | None = None,
    segments: Segments = None,
    score_mod: Callable[..., mx.array] | None = None,
    operands: Sequence[Any] = (),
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
    mask: Mask | BlockMask = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    softcap: float | None = None,
    segments: Segments = None,
    score_mod: Callable[..., mx.array] | None = None,
    operands: Sequence[Any] = (),
    return_logsumexp: bool = False,
    stream: StreamOrDevice = None,
) -> mx.array | tuple[mx.array, mx.array]:
    """`softmax(q @ k.T, scale, softcap, mask, sinks) @ v`, keeping no L x S array.

    Query `i` stands at position `i + S - L`. A key is visible to it if the window, the mask and
    the segments all allow that. A query that sees no key gives zeros. The order is scale,
    softcap, `score_mod`, mask.

    Args:
        q: The queries, `(B, heads, L, D)`.
        k: The keys, `(B, KV heads, S, D)`. Each serves `heads / KV heads` adjacent query heads.
        v: The values, `(B, KV heads, S, Dv)`.
        scale: Multiplies the scores; usually `D ** -0.5`.
        window_size: A query sees only keys less than this many positions away. -1 is no window.
        mask: `"causal"`, a `block_mask`, or a bool or additive array that broadcasts to
            `(B, heads, L, S)`.
        sinks: One more logit for each head, `(heads,)`, in the denominator only.
        force_fused: On Metal, rules out the unfused path that MLX prefers for wide heads, which
            holds all the scores. Elsewhere a fused kernel is chosen wherever there is one.
        softcap: Bounds the scaled scores by `softcap * tanh(scores / softcap)`.
        segments: An integer id for each position, `(S,)` or `(B, S)`. A query sees only keys with
            its own id. A negative id is padding, and sees nothing. For cross-attention, a pair:
            the ids of the queries, `(L,)` or `(B, L)`, and those of the keys.
        score_mod: `score_mod(score, b, h, i, j, *operands)` gives a new score from scalars, by
            elementwise ops. The integers count batch rows, query heads, queries and keys from 0.
        operands: The arrays that `score_mod` indexes. Those of floats have gradients.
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
    named, logsumexp = {"q": q, "k": k, "v": v}, bool(return_logsumexp)
    blocks, plain = (mask, None) if isinstance(mask, BlockMask) else (None, mask)
    request, arrays = arguments.collected(
        _OP,
        named,
        scale,
        window_size,
        plain,
        sinks,
        softcap,
        segments,
        logsumexp,
        bool(force_fused),
    )
    if blocks is not None or score_mod is not None or type(operands) is not tuple or operands:
        more = functions.score_operands(_OP, score_mod, operands) | (
            blocks.arrays if blocks else {}
        )
        request = request._replace(
            names=(*request.names, *more),
            score_mod=score_mod,
            block_mask=(blocks.shape, blocks.function) if blocks else None,
        )
        arrays += more.values()
    results = run(_plan, stream, arrays, request, may_be_transformed())
    return (results[0], results[1]) if logsumexp else results[0]


def in_a_model(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    window_size: int = -1,
    mask: Mask = None,
    sinks: mx.array | None = None,
    softcap: float | None = None,
    segments: mx.array | None = None,
    force_fused: bool = False,
    shared_prompts: bool = False,
    training: bool = False,
    summaries: mx.array | None = None,
) -> mx.array:
    """`attention`, for a caller that knows more.

    With `shared_prompts`, the segments are the ids of `shared_prompts.py`. With `training` there is
    no KV cache, so the heads of a token lie side by side in memory. `summaries` are those of
    the segments, from `summaries.of_segments`, and may serve all layers.
    """
    named, flags = {"q": q, "k": k, "v": v}, (False, force_fused, shared_prompts, training)
    request, arrays = arguments.collected(
        _OP, named, scale, window_size, mask, sinks, softcap, segments, *flags
    )
    if summaries is not None and q.shape[2] == k.shape[2]:
        request = request._replace(names=(*request.names, "summaries"))
        arrays.append(summaries)
    return run(_plan, None, arrays, request, may_be_transformed())[0]


def _plan(context: Context, arrays: Arrays, request: Request, transformed: bool) -> Function:
    q, k, v = arrays[:3]
    arguments.check_shapes(_OP, q.shape, k.shape, v.shape)
    if not mx.issubdtype(dtype := mx.result_type(q, k, v), mx.floating):
        raise TypeError(f"[{_OP}] q, k and v must be floats, got {dtype}.")
    options = arguments.checked(_OP, request, arrays)
    build = partial(
        route, context, options=options, transformed=transformed, force_fused=request.force_fused
    )
    return arguments.conforming(options, dtype, arrays, build)


def route(
    context: Context, arrays: Arrays, options: Options, transformed: bool, force_fused: bool = False
) -> Function:
    """The best function for a checked call on arrays like these."""
    if 0 in (array.size for array in arrays[:3]) or context.exporting:
        return partial(reference.definition, options)
    if options.has_functions and not leaves_can_be_counted():
        return partial(reference.definition, options)
    if not transformed:
        return _route_in(context, arrays, options, Mode.INFERENCE, force_fused)
    if not builtin.may_take_without_gradient(context, options, arrays):
        return _route_in(context, arrays, options, Mode.TRAINING, force_fused)

    def by_mode(given: Arrays) -> Arrays:
        """Asking MLX whether a gradient is being taken is slow, so only these calls do."""
        mode = builtin.mode_under_a_transform(context, given)
        return plan_for(_route_in, context, given, options, mode, force_fused)(given)

    return by_mode


def _route_in(
    context: Context, arrays: Arrays, options: Options, mode: Mode, force_fused: bool
) -> Function:
    q, k, v = arrays[:3]
    dtypes, sizes = tuple([array.dtype for array in arrays]), (k.shape[3], v.shape[3])
    units, of_mlx = (
        units_for(context, dtypes, sizes),
        builtin.plan(context, options, arrays, mode, force_fused),
    )
    # On CUDA, MLX has no fused backward pass for the calls that it takes when they are only traced.
    needs_our_backward = mode is Mode.TRACING and context.backend == "cuda"
    if of_mlx is not None and not needs_our_backward:
        return of_mlx
    if units is None:
        return reference.in_blocks(context, options, arrays)
    flash = cached(Flash, context, options, units, dtypes, sizes, q.shape[1] // k.shape[1])
    if of_mlx is not None:
        op = flash.with_forward(lambda given: apply(lambda *x: of_mlx([*x]), *given))
    else:
        op = flash.decode if q.shape[2] == 1 and not options.logsumexp else flash.op
    function, count = Plan(op).function(mode is not Mode.INFERENCE), 1 + options.logsumexp
    return lambda given: function(given)[:count]
