"""What a patched model calls in place of mlx-lm's gated delta rule and Mamba-2 scan."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.lm.layers.groups import Groups
from mlx_ops.ops.recurrent.scan import scan
from mlx_ops.patching import forward
from mlx_ops.patching.table import find
from mlx_ops.runtime.backends import context_of, verified

COMPUTE_DT = "mlx_lm.models.ssm.compute_dt"

Pair = tuple[mx.array, mx.array]


def _stays_stock(x: mx.array) -> bool:
    """Whether this is one step of decoding, in which there is no chunk to gain from."""
    return forward.routed_size(x.shape[1]) <= 1 and forward.current().mixer_segments is None


def gated_delta_ops(stock: Callable[..., Pair], q: mx.array, *arrays: Any, **options: Any) -> Pair:
    """mlx-lm's function of this name loops over the tokens in Python."""
    if _stays_stock(q):
        return stock(q, *arrays, **options)
    return _gated_delta(q, *arrays, **options)


def gated_delta_kernel(
    stock: Callable[..., Pair], q: mx.array, *arrays: Any, **options: Any
) -> Pair:
    """mlx-lm's function of this name runs on Metal. It has no gradient, and knows no documents."""
    if _stays_stock(q) or (forward.current().mixer_segments is None and not forward.is_training()):
        return stock(q, *arrays, **options)
    return _gated_delta(q, *arrays, **options)


@verified
def _gated_delta(
    q: mx.array, k: Any, v: Any, g: Any, beta: Any, state: Any = None, mask: Any = None
) -> Pair:
    if isinstance(segments := forward.current().mixer_segments, Groups):
        output, state = segments.recur(mlx_ops.gated_delta_update, q, k, v, g, beta)
    else:
        output, state = mlx_ops.gated_delta_update(q, k, v, g, beta, state, mask, segments=segments)
    return output.astype(q.dtype), state


def ssm_attn(stock: Callable[..., Pair], x: mx.array, *arrays: Any, **options: Any) -> Pair:
    """mlx-lm's function of this name makes a matrix of tokens by tokens for each head."""
    # Without kernels, mlx-lm's is the faster at any length.
    min_tokens = forward.NEVER if mlx_ops.backend() == "reference" else 2
    gains = (
        forward.routed_size(x.shape[1]) >= min_tokens
        or forward.current().mixer_segments is not None
    )
    return (_mamba_2 if gains and x.size else stock)(x, *arrays, **options)


@verified
def _scan(
    q: Any, k: Any, v: Any, gamma: Any, beta: Any, state: Any, mask: Any, segments: Any = None
) -> Any:
    arrays = {"q": q, "k": k, "v": v, "gamma": gamma, "beta": beta}
    arrays |= {} if state is None else {"initial": state.astype(mx.float32)}
    return scan(context_of(None), arrays, mask, segments, delta=False)


def _mamba_2(
    x: mx.array,
    A_log: mx.array,
    B: mx.array,
    C: mx.array,
    D: mx.array,
    dt: mx.array,
    dt_bias: mx.array,
    state: mx.array | None = None,
    time_step_limit: tuple[float, float] = (0.001, 100.0),
    mask: mx.array | None = None,
    lengths: mx.array | None = None,
    step: int = 0,
) -> Pair:
    """`C` and `B` are the queries and the keys, and the time step is the rate."""
    dt, tokens = find(COMPUTE_DT)(dt, dt_bias, time_step_limit), x.shape[:2]
    gamma = mx.exp(-mx.exp(A_log).astype(dt.dtype) * dt)
    arrays = C.astype(x.dtype), B.astype(x.dtype), x, gamma, dt
    if isinstance(segments := forward.current().mixer_segments, Groups):
        y, state = segments.recur(_scan, *arrays)
    else:
        if lengths is not None:
            inside = mx.arange(tokens[1]) < lengths[:, None]
            mask = inside if mask is None else mask & inside
        mask, segments = (
            None if each is None else mx.broadcast_to(each, tokens) for each in (mask, segments)
        )
        y, state = _scan(*arrays, state, mask, segments)
    return y + x * D[:, None], state
