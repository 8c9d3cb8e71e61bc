"""`causal_conv1d`: the short depthwise convolution before a recurrent layer."""

from typing import Any, Literal

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.elementwise import activations
from mlx_ops.ops.recurrent import convolution_kernel, documents
from mlx_ops.ops.scores import widen
from mlx_ops.runtime.autodiff import Pullback, one_by_one
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, Named
from mlx_ops.runtime.plan import Op
from mlx_ops.runtime.verification.examples import Maker
from mlx_ops.runtime.verification.kernels import Verification

_OP = "causal_conv1d"

MAX_TAPS = 8  # A wider convolution would not fit the kernel's registers.


def _definition(a: Named, silu: bool) -> mx.array:
    """`a` has `x` and `weight`, and any of `bias`, `state`, and `order` with `depth`."""
    x, weight, (batch, length, channels) = a["x"], widen(a["weight"]), a["x"].shape
    kept = weight.shape[1] - 1
    if "order" in a:
        x = mx.take_along_axis(x, mx.stop_gradient(a["order"])[..., None], 1)
    state = a.get("state", mx.zeros((batch, kept, channels), x.dtype))
    joined, total = widen(mx.concatenate([state, x], 1)), widen(a.get("bias", mx.array(0.0)))
    for tap in range(kept + 1):
        seen = joined[:, tap : tap + length]
        if "depth" in a:
            seen = mx.where(a["depth"][..., None] >= kept - tap, seen, 0)
        total = total + seen * weight[:, tap, 0]
    y = (activations.silu(total) if silu else total).astype(x.dtype)
    if "order" not in a:
        return y
    back = mx.stop_gradient(mx.argsort(a["order"], 1))
    return mx.take_along_axis(mx.where(a["depth"][..., None] < 0, 0, y), back[..., None], 1)


def _example(a: Named, make: Maker) -> Arrays:
    (batch, length, channels), taps = a["x"].shape, a["weight"].shape[1]
    batch, length, channels = make.batch(batch), make.length(length), make.width(channels)
    shapes = {
        "x": (batch, length, channels),
        "weight": (channels, taps, 1),
        "bias": (channels,),
        "state": (batch, taps - 1, channels),
    }
    found = {name: make.normal(shapes[name], a[name].dtype) for name in a if name in shapes}
    found["order"], found["depth"] = documents.in_order(make.segments(batch, length), taps)
    return [found[name] for name in a]


def _function(context: Context, names: tuple[str, ...], silu: bool) -> Op:
    def named(arrays: Arrays) -> Named:
        return dict(zip(names, arrays, strict=True))

    def pullback(gradients: Any, *wanted: str) -> Pullback:
        def run(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
            found = gradients(context, named(arrays), silu, cotangents[0])
            return [found[name] for name in wanted if name in names]

        return Pullback(tuple(names.index(name) for name in wanted if name in names), run)

    return Op(
        context,
        lambda arrays: [convolution_kernel.output(context, named(arrays), silu)],
        lambda arrays: [_definition(named(arrays), silu)],
        [
            pullback(convolution_kernel.input_gradients, "x", "state"),
            pullback(convolution_kernel.weight_gradients, "weight", "bias"),
        ],
        batching=one_by_one,
        verification=Verification(lambda arrays, make: _example(named(arrays), make)),
    )


def _output(context: Context, a: Named, silu: bool) -> mx.array:
    channels, taps, _ = a["weight"].shape
    if not context.has_kernels(a["x"].dtype) or taps > MAX_TAPS or a["x"].size == 0:
        return _definition(a, silu)
    if extra := -channels % convolution_kernel.THREAD_CHANNELS:
        axes = {"x": 2, "state": 2, "weight": 0, "bias": 0}
        padded = {
            name: mx.pad(x, [(0, extra * (k == axes.get(name))) for k in range(x.ndim)])
            for name, x in a.items()
        }
        return _output(context, padded, silu)[..., :channels]
    return cached(_function, context, tuple(a), silu)([*a.values()])[0]


def _next_state(a: Named) -> mx.array:
    """The last inputs of each row's last document. It is a copy, so that `x` can be freed."""
    x, (batch, length, channels), kept = a["x"], a["x"].shape, a["weight"].shape[1] - 1
    state = a.get("state", mx.zeros((batch, kept, channels), x.dtype))
    if "order" not in a or kept == 0:
        return mx.concatenate([state[:, length:], x[:, max(length - kept, 0) :]], 1)
    count = (a["depth"] >= 0).sum(1, keepdims=True)
    positions = mx.stop_gradient(count - kept + mx.arange(kept))
    tokens = mx.stop_gradient(mx.take_along_axis(a["order"], mx.maximum(positions, 0), 1))
    old = mx.take_along_axis(state, mx.minimum(positions + kept, kept - 1)[..., None], 1)
    inputs = mx.where(positions[..., None] < 0, old, mx.take_along_axis(x, tokens[..., None], 1))
    depth = mx.take_along_axis(a["depth"], mx.maximum(positions[:, -1:], 0), 1)
    return mx.where(((count == 0) | (positions >= count - 1 - depth))[..., None], inputs, 0)


def _checked(x: Any, weight: Any, bias: Any, state: Any) -> Named:
    given = {"x": x, "weight": weight, "bias": bias, "state": state}
    a = {
        n: check.real(_OP, n, v) for n, v in given.items() if v is not None or n in ("x", "weight")
    }
    if a["x"].ndim != 3:
        raise ValueError(f"[{_OP}] x must have shape (B, T, C), got {a['x'].shape}.")
    (batch, _, channels), shape = a["x"].shape, a["weight"].shape
    if len(shape) != 3 or shape[::2] != (channels, 1) or shape[1] == 0:
        raise ValueError(f"[{_OP}] weight must have shape ({channels}, K, 1), got {shape}.")
    for name, wanted in (("bias", (channels,)), ("state", (batch, shape[1] - 1, channels))):
        if name in a and a[name].shape != wanted:
            raise ValueError(f"[{_OP}] {name} must have shape {wanted}, got {a[name].shape}.")
    dtype = check.promoted(mx.result_type(*a.values()))
    return {name: v.astype(dtype) for name, v in a.items() if name != "state" or shape[1] > 1}


def causal_conv1d(
    x: mx.array,
    weight: mx.array,
    bias: mx.array | None = None,
    *,
    activation: Literal["silu"] | None = None,
    state: mx.array | None = None,
    segments: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> tuple[mx.array, mx.array]:
    """A depthwise convolution over each token and the `K - 1` before it, with its activation.

    `out[t] = activation(bias + sum(weight[:, j, 0] * x[t - K + 1 + j] for j in range(K)))`

    Args:
        x: Of shape `(B, T, C)`.
        weight: Of shape `(C, K, 1)`, as `nn.Conv1d` holds it.
        bias: Of shape `(C,)`.
        activation: None or `"silu"`.
        state: The `K - 1` inputs before `x`, of shape `(B, K - 1, C)`. The default is zeros.
        segments: Integers of shape `(T,)` or `(B, T)`. Each run of one id is a document. A row's
            first follows `state`, and each later one follows zeros. A negative id is padding,
            which gives zeros and has no effect.
        stream: The stream or device to run on.

    Returns:
        The output, and the `state` for a call that continues each row's last document.

    Example:
        >>> x, weight = mx.array([[[1.0], [2.0], [3.0]]]), mx.ones((1, 2, 1))
        >>> out, state = mlx_ops.causal_conv1d(x, weight, segments=mx.array([0, 0, 1]))
        >>> out.flatten().tolist(), state.flatten().tolist()
        ([1.0, 3.0, 3.0], [3.0])
    """
    if activation is not None and not (isinstance(activation, str) and activation == "silu"):
        raise ValueError(f'[{_OP}] activation must be None or "silu", got {activation!r}.')
    context = context_of(stream)
    with mx.stream(context.stream):
        a = _checked(x, weight, bias, state)
        if segments is not None:
            segments = mx.stop_gradient(check.segments(_OP, segments, *a["x"].shape[:2]))
        if segments is not None and segments.size:
            a["order"], a["depth"] = documents.in_order(segments, a["weight"].shape[1])
        return _output(context, a, activation is not None), _next_state(a)
