"""`ssm_update`: the scan of Mamba-2."""

from typing import Any

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.recurrent.scan import scan
from mlx_ops.runtime.backends import StreamOrDevice, context_of, fused_on_gpu
from mlx_ops.runtime.launch import Named, Shape

_OP = "ssm_update"


@fused_on_gpu
def _time_steps(dt: mx.array, bias: mx.array, low: mx.array, high: mx.array) -> mx.array:
    return mx.clip(mx.logaddexp(dt.astype(mx.float32) + bias.astype(mx.float32), 0), low, high)


def _limits(value: Any) -> list[mx.array]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"[{_OP}] time_step_limit must be a pair of numbers, got {value!r}.")
    return [mx.array(check.number(_OP, "each time_step_limit", each)) for each in value]


def _check_shape(name: str, array: mx.array, what: str, shape: Shape) -> None:
    if array.shape != shape:
        raise ValueError(f"[{_OP}] {name} must have shape {what}, {shape}, got {array.shape}.")


def _checked(given: dict[str, Any]) -> Named:
    a = {name: check.real(_OP, name, x) for name, x in given.items() if x is not None}
    for name, what in (("hidden_states", "heads, size"), ("B", "groups, state size")):
        if a[name].ndim != 4:
            raise ValueError(
                f"[{_OP}] {name} must have shape (batch, T, {what}), got {a[name].shape}."
            )
    (batch, length, heads, size), (groups, states) = a["hidden_states"].shape, a["B"].shape[2:]
    if groups == 0 or heads % groups:
        raise ValueError(
            f"[{_OP}] the heads must be a multiple of the groups of B, got {heads} and {groups}."
        )
    shapes: dict[str, tuple[str, Shape]] = {
        **dict.fromkeys("BC", ("(batch, T, groups, state size)", (batch, length, groups, states))),
        **dict.fromkeys(("A_log", "D", "dt_bias"), ("(heads,)", (heads,))),
        "dt": ("(batch, T, heads)", (batch, length, heads)),
        "state": ("(batch, heads, size, state size)", (batch, heads, size, states)),
        "lengths": ("(batch,)", (batch,)),
    }
    for name in shapes.keys() & a.keys():
        _check_shape(name, a[name], *shapes[name])
    if "mask" in a:
        check.broadcasts(_OP, "mask", a["mask"].shape, "(batch, T)", (batch, length))
    return a


def _real_tokens(a: Named) -> mx.array | None:
    batch, length = a["hidden_states"].shape[:2]
    real = mx.stop_gradient(a["mask"]).astype(mx.bool_) if "mask" in a else None
    if "lengths" in a:
        inside = mx.arange(length) < mx.stop_gradient(a["lengths"])[:, None]
        real = inside if real is None else real & inside
    return None if real is None else mx.broadcast_to(real, (batch, length))


def ssm_update(
    hidden_states: mx.array,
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
    *,
    segments: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> tuple[mx.array, mx.array]:
    """The scan of Mamba-2, as mlx-lm's `ssm_update`, with no matrix of tokens by tokens.

    The time step is `t = clip(softplus(dt + dt_bias), *time_step_limit)`. For each token `x` in
    turn, each head's state `S` decays to `exp(-exp(A_log) * t) * S`, and then gains
    `t * outer(x, B)`. The output is `S @ C + D * x`.

    Args:
        hidden_states: The tokens, `(batch, T, heads, size)`.
        A_log: The logarithm of each head's rate of decay, `(heads,)`.
        B: `(batch, T, groups, state size)`. Each group serves `heads / groups` adjacent heads.
        C: Of the same shape.
        D: Each head's factor for the direct path, `(heads,)`.
        dt: `(batch, T, heads)`.
        dt_bias: `(heads,)`.
        state: `(batch, heads, size, state size)`. The default is zeros.
        time_step_limit: The lowest and the highest time step.
        mask: Bools of shape `(batch, T)`. A False token gives only `D * x`, and leaves the state.
        lengths: `(batch,)`. The tokens from this position on count as False.
        segments: The documents of each row, as in `gated_delta_update`.
        stream: The stream or device to run on.

    Returns:
        The output, with the shape and the type of `D * x`, and the final state in float32.

    Example:
        >>> x, zero = mx.ones((1, 2, 1, 1)), mx.zeros(1)
        >>> steps = {"dt": mx.zeros((1, 2, 1)), "dt_bias": zero, "time_step_limit": (1.0, 1.0)}
        >>> y, state = mlx_ops.ssm_update(x, zero, x, x, zero, **steps)
        >>> [round(each, 3) for each in y.flatten().tolist()]
        [1.0, 1.368]
    """
    required = {"hidden_states": hidden_states, "A_log": A_log, "B": B, "C": C, "D": D}
    required |= {"dt": dt, "dt_bias": dt_bias}
    arrays = {name: check.array(_OP, name, x) for name, x in required.items()}
    context = context_of(stream)
    with mx.stream(context.stream):
        a = _checked(arrays | {"state": state, "mask": mask, "lengths": lengths})
        x = a["hidden_states"].astype(check.promoted(a["hidden_states"].dtype))
        if segments is not None:
            segments = mx.stop_gradient(check.segments(_OP, segments, *x.shape[:2]))
        initial = {"initial": a["state"].astype(mx.float32)} if "state" in a else {}
        gamma, steps = _rates(a["A_log"], a["dt"], a["dt_bias"], time_step_limit)
        if x.size and a["B"].size:
            given = {"q": a["C"].astype(x.dtype), "k": a["B"].astype(x.dtype), "v": x}
            given |= {"gamma": gamma, "beta": steps} | initial
            y, final = scan(context, given, _real_tokens(a), segments, delta=False)
        else:
            zeros = mx.zeros((len(x), *x.shape[2:], a["B"].shape[3]))
            y, final = mx.zeros_like(x), initial.get("initial", zeros)
        return _with_direct_path(y, x, a["D"][:, None]), final


def _rates(A_log: mx.array, dt: mx.array, dt_bias: mx.array, limits: Any) -> tuple[mx.array, ...]:
    """The decay and the time step of each token and head, in float32."""
    steps = _time_steps(dt, dt_bias, *_limits(limits))
    return mx.exp(-mx.exp(A_log.astype(mx.float32)) * steps), steps


@fused_on_gpu
def _with_direct_path(y: mx.array, x: mx.array, factor: mx.array) -> mx.array:
    return y + x * factor
