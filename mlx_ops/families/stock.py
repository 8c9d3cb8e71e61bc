"""Our ops' computations in stock MLX, to compare with."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

Unary = Callable[[mx.array], mx.array]


def _round_half_away(x: mx.array) -> mx.array:
    return mx.sign(x) * mx.floor(mx.abs(x) + 0.5)


def unary(name: str) -> Unary:
    """The built-in map of this name. MLX has no `round_half_away`, so that one is composed."""
    found: Unary = (
        _round_half_away
        if name == "round_half_away"
        else getattr(mx, name, None) or getattr(nn, name)
    )
    return found


def softcap(x: mx.array, cap: float | None) -> mx.array:
    return x if cap is None else mx.tanh(x / cap) * cap


def swiglu(gate: mx.array, x: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * x


def geglu(gate: mx.array, x: mx.array) -> mx.array:
    return 0.5 * gate * (1 + mx.tanh(0.7978845608 * (gate + 0.044715 * gate * gate * gate))) * x


def scores(x: mx.array, scale: float = 1.0, cap: float | None = None, mask: Any = None) -> mx.array:
    z = softcap(x if scale == 1 else x * scale, cap)
    if isinstance(mask, str):
        queries, keys = x.shape[-2:]
        mask = mx.arange(keys - queries, keys)[:, None] >= mx.arange(keys)
    return z if mask is None else mx.where(mask, z, mx.finfo(z.dtype).min)


def softmax(
    x: mx.array, scale: float = 1.0, cap: float | None = None, mask: Any = None
) -> mx.array:
    return mx.softmax(scores(x, scale, cap, mask), -1, precise=True)


def attention(
    q: mx.array, k: mx.array, v: mx.array, scale: float, cap: float | None, mask: Any
) -> mx.array:
    grouped = mx.unflatten(q * scale, 1, (k.shape[1], -1))
    weights = softmax(grouped @ k[:, :, None].swapaxes(-1, -2), 1.0, cap, mask)
    return mx.flatten(weights @ v[:, :, None], 1, 2)


def softmax_step(x: mx.array, row_max: mx.array, total: mx.array) -> list[mx.array]:
    z = x.astype(mx.float32)
    new = mx.maximum(row_max, z.max(-1))
    p, correction = mx.exp(z - new[..., None]), mx.exp(row_max - new)
    return [p.astype(x.dtype), correction, new, total * correction + p.sum(-1)]


def cross_entropy(logits: mx.array, targets: mx.array, cap: float | None = None) -> mx.array:
    return mx.fast.cross_entropy(softcap(logits, cap), targets)


def entropy(logits: mx.array) -> mx.array:
    log_p = nn.log_softmax(logits.astype(mx.float32))
    return -mx.sum(mx.exp(log_p) * log_p, -1)


def divergence(student: mx.array, teacher: mx.array, kind: str) -> mx.array:
    s, t = (nn.log_softmax(side.astype(mx.float32)) for side in (student, teacher))
    if kind != "js":
        return nn.losses.kl_div_loss(*((s, t) if kind == "forward_kl" else (t, s)))
    mixture = mx.logaddexp(s, t) - math.log(2)
    return (nn.losses.kl_div_loss(mixture, s) + nn.losses.kl_div_loss(mixture, t)) / 2


def with_backward(
    function: Callable[..., mx.array], count: int = 1
) -> Callable[..., list[mx.array]]:
    """`(cotangent, *inputs)` to the result and the gradients of the first `count` inputs."""

    def both(cotangent: mx.array, *inputs: mx.array) -> list[mx.array]:
        results, gradients = mx.vjp(
            lambda *some: function(*some, *inputs[count:]), list(inputs[:count]), [cotangent]
        )
        return results + gradients

    return both
