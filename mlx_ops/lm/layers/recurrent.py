"""What a patched model calls in place of the stock gated delta rule and Mamba-2 scan."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.lm.layers.groups import Groups
from mlx_ops.patching import forward
from mlx_ops.runtime.backends import verified

Pair = tuple[mx.array, mx.array]

_ssm_update = verified(mlx_ops.ssm_update)


def _stays_stock(x: mx.array) -> bool:
    """Whether this is one step of decoding, in which there is no chunk to gain from."""
    return forward.routed_size(x.shape[1]) <= 1 and forward.current().mixer_segments is None


def _wants_every_state(arrays: Any, options: Any) -> bool:
    """mlx-vlm's functions take `state_steps` after the mask, for speculative decoding."""
    return (arrays[6] if len(arrays) > 6 else options.get("state_steps")) is not None


def gated_delta_ops(stock: Callable[..., Pair], q: mx.array, *arrays: Any, **options: Any) -> Pair:
    """The stock function loops over the tokens, or over chunks of them, in Python."""
    if _stays_stock(q) or _wants_every_state(arrays, options):
        return stock(q, *arrays, **options)
    return _gated_delta(q, *arrays, **options)


def gated_delta_kernel(
    stock: Callable[..., Pair], q: mx.array, *arrays: Any, **options: Any
) -> Pair:
    """The stock function runs on Metal. It has no gradient, and knows no documents."""
    if forward.current().mixer_segments is None and not forward.is_training():
        return stock(q, *arrays, **options)
    return gated_delta_ops(stock, q, *arrays, **options)


@verified
def _gated_delta(
    q: mx.array,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any = None,
    mask: Any = None,
    state_steps: None = None,
) -> Pair:
    if isinstance(segments := forward.current().mixer_segments, Groups):
        output, state = segments.recur(mlx_ops.gated_delta_update, q, k, v, g, beta)
    else:
        output, state = mlx_ops.gated_delta_update(q, k, v, g, beta, state, mask, segments=segments)
    return output.astype(q.dtype), state


def ssm_attn(stock: Callable[..., Pair], x: mx.array, *arrays: Any, **options: Any) -> Pair:
    """The stock function makes a matrix of tokens by tokens for each head."""
    # Without kernels, the stock one is the faster at any length.
    min_tokens = forward.NEVER if mlx_ops.backend() == "reference" else 2
    gains = (
        forward.routed_size(x.shape[1]) >= min_tokens
        or forward.current().mixer_segments is not None
    )
    if not gains or not x.size:
        return stock(x, *arrays, **options)
    if isinstance(segments := forward.current().mixer_segments, Groups):
        return _with_shared_prompts(segments, x, *arrays, **options)
    options.pop("step", None)  # It is the size of the stock function's chunks.
    return _ssm_update(x, *arrays, **options, segments=segments)


def _with_shared_prompts(
    row: Groups,
    x: mx.array,
    A_log: mx.array,
    B: mx.array,
    C: mx.array,
    D: mx.array,
    dt: mx.array,
    dt_bias: mx.array,
    state: None = None,
    time_step_limit: tuple[float, float] = (0.001, 100.0),
    **_: Any,
) -> Pair:
    def run(x: mx.array, B: mx.array, C: mx.array, dt: mx.array, *state_and_mask: Any) -> Pair:
        state, mask = state_and_mask
        return _ssm_update(x, A_log, B, C, D, dt, dt_bias, state, time_step_limit, mask)

    return row.recur(run, x, B, C, dt)
