"""`gated_delta_update`: the recurrence of Qwen 3.5, Kimi Linear and their kin."""

from typing import Any, cast

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.recurrent import launch_configs as configs
from mlx_ops.ops.recurrent import scan
from mlx_ops.runtime import device
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.internals.transforms import may_be_transformed
from mlx_ops.runtime.launch import Arrays, Named, Shape
from mlx_ops.runtime.tuned import BUILTIN, KERNEL

_OP = "gated_delta_update"


def _heads(q: Any, k: Any, v: Any) -> Named:
    a = {name: check.real(_OP, name, x) for name, x in zip("qkv", (q, k, v), strict=True)}
    for name, x in a.items():
        if x.ndim != 4:
            raise ValueError(f"[{_OP}] {name} must have shape (B, T, heads, size), got {x.shape}.")
    keys, values = a["k"].shape, a["v"].shape
    if a["q"].shape != keys:
        raise ValueError(f"[{_OP}] q and k must have one shape, got {a['q'].shape} and {keys}.")
    if values[:2] != keys[:2]:
        raise ValueError(f"[{_OP}] v must have the B and T of k, {keys[:2]}, got {values[:2]}.")
    if keys[2] == 0 or values[2] % keys[2]:
        raise ValueError(
            f"[{_OP}] the heads of v must be a multiple of those of k, "
            f"got {values[2]} and {keys[2]}."
        )
    dtype = check.promoted(mx.result_type(a["q"], a["k"]))
    return {name: x.astype(dtype) for name, x in a.items()}


def _floats(name: str, value: Any, shapes: dict[str, Shape]) -> mx.array:
    """An array of the rank of one of these shapes, broadcast to that."""
    x = check.real(_OP, name, value)
    for what, shape in shapes.items():
        if x.ndim == len(shape):
            check.broadcasts(_OP, name, x.shape, what, shape)
            return mx.broadcast_to(x if x.dtype == mx.float64 else x.astype(mx.float32), shape)
    raise ValueError(f"[{_OP}] {name} must have shape {' or '.join(shapes)}, got {x.shape}.")


def _mask(value: Any, shape: Shape) -> mx.array:
    mask = check.real(_OP, "mask", value)
    if mask.ndim != 2:
        raise ValueError(f"[{_OP}] mask must have shape (B, T), {shape}, got {mask.shape}.")
    check.broadcasts(_OP, "mask", mask.shape, "(B, T)", shape)
    return mx.broadcast_to(mx.stop_gradient(mask).astype(mx.bool_), shape)


def goes_to_mlx(context: Context, a: Named) -> bool:
    """Whether MLX's fused kernel takes a call that has no mask and no documents."""
    (*_, key_heads, key_size), (*_, heads, value_size) = a["k"].shape, a["v"].shape
    if not context.has_kernels(a["q"].dtype) or a["gamma"].ndim == 4:
        return False
    if (
        not key_size == value_size == configs.FUSED_SIZE
        or (key_heads, heads) not in configs.FUSED_HEADS
    ):
        return False
    trains, on_metal = may_be_transformed(), context.backend == "metal"
    if trains and not on_metal:
        return False  # There, MLX's gradient is a loop over the tokens.
    if a["q"].shape[1] <= configs.FEW_TOKENS:
        return True
    # Before the M5, MLX's gradient makes billions of atomic additions, which Metal only emulates.
    default = BUILTIN if on_metal and (not trains or device.has_neural_accelerators()) else KERNEL
    return (
        configs.ROUTE.choices(context, a["q"].dtype).get(configs.KINDS[trains], default) == BUILTIN
    )


def gated_delta_update(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    gamma: mx.array,
    beta: mx.array,
    initial_state: mx.array | None = None,
    mask: mx.array | None = None,
    stream: StreamOrDevice = None,
    *,
    segments: mx.array | None = None,
) -> Arrays:
    """The gated delta rule, as `mx.fast.gated_delta_update`, with documents and a fast gradient.

    For each token in turn, each head's state `S` decays to `gamma * S`, and then gains
    `beta * outer(v - S @ k, k)`. The output is `S @ q`.

    Args:
        q: Queries of shape `(B, T, Hk, Dk)`.
        k: Keys of the same shape.
        v: Values of shape `(B, T, Hv, Dv)`, where `Hv` is a multiple of `Hk`.
        gamma: Decays, not their logarithms, of shape `(B, T, Hv)` or `(B, T, Hv, Dk)`.
        beta: Rates of shape `(B, T, Hv)`.
        initial_state: Of shape `(B, Hv, Dv, Dk)`. The default is zeros.
        mask: Bools of shape `(B, T)`. A False token gives zeros, and leaves the state as it is.
        stream: The stream or device to run on.
        segments: Integers of shape `(T,)` or `(B, T)`. Each run of one id is a document. A row's
            first starts from `initial_state`, and each later one from zeros. A negative id is
            padding, which gives zeros and has no effect.

    Returns:
        The output, with the shape of `v` and the type of `q` and `k`, and the float32 state after
        each row's last document.

    Example:
        >>> x, rate = mx.ones((1, 3, 1, 1)), mx.full((1, 3, 1), 0.5)
        >>> ids = mx.array([0, 0, 1])
        >>> out, state = mlx_ops.gated_delta_update(x, x, x, rate, rate, segments=ids)
        >>> out.flatten().tolist()
        [0.5, 0.625, 0.5]
    """
    context = context_of(stream)
    with mx.stream(context.stream):
        a = _heads(q, k, v)
        (*tokens, value_size), key_size = a["v"].shape, a["k"].shape[3]
        each_head = {"(B, T, Hv)": tuple(tokens)}
        a["gamma"] = _floats("gamma", gamma, each_head | {"(B, T, Hv, Dk)": (*tokens, key_size)})
        a["beta"] = _floats("beta", beta, each_head)
        state_shape = tokens[0], tokens[2], value_size, key_size
        if initial_state is not None:
            if (state := check.real(_OP, "initial_state", initial_state)).shape != state_shape:
                raise ValueError(
                    f"[{_OP}] initial_state must have shape (B, Hv, Dv, Dk), {state_shape}, "
                    f"got {state.shape}."
                )
            a["initial"] = state.astype(mx.float32)
        if mask is not None:
            mask = _mask(mask, tuple(tokens[:2]))
        if segments is not None:
            segments = mx.stop_gradient(check.segments(_OP, segments, *tokens[:2]))

        if a["v"].size == 0 or key_size == 0:
            return [mx.zeros_like(a["v"]), a.get("initial", mx.zeros(state_shape))]
        if a["q"].dtype != mx.float64:
            a |= {name: a[name].astype(mx.float32) for name in ("gamma", "beta")}
        if mask is None and segments is None and goes_to_mlx(context, a):
            return list(cast(Any, mx.fast).gated_delta_update(*a.values()))
        return scan.scan(context, a, mask, segments)
