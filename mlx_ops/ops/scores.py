"""The steps that all row ops share, in plain MLX: scale, cap, mask, and the shifted sum."""

import math
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.runtime.passes import apply
from mlx_ops.tracing.graph import is_tracing

Axes = tuple[int, ...]


class Scoring(NamedTuple):
    """The first step of every row op: scale, cap, mask."""

    scale: float = 1.0
    cap: float | None = None
    causal: bool = False

    def settings(self) -> dict[str, float]:
        """What `kernels/common/scores.h` reads at run time."""
        cap = self.cap or 1.0
        return {"scale": self.scale, "cap": cap, "inverse_cap": 1 / cap}


def widen(x: mx.array) -> mx.array:
    """`x` in the type that the reference computes in.

    On a GPU, and in a fused function, that is float32. MLX's CPU sums and transcendentals fall well
    short of float32 accuracy in float32, so there it is float64.
    """
    if x.dtype == mx.complex64:
        return x
    on_cpu = mx.default_device().type == mx.cpu and not is_tracing()
    return x.astype(mx.float64 if on_cpu else mx.float32)


def visible(x: mx.array, mask: mx.array | None, scoring: Scoring) -> mx.array | None:
    """Which scores a bool or causal mask keeps, or None without one."""
    if scoring.causal:
        queries, keys = x.shape[-2:]
        return mx.arange(keys) <= mx.arange(keys - queries, keys)[:, None]
    return mask if mask is not None and mask.dtype == mx.bool_ else None


def scores(x: mx.array, mask: mx.array | None, scoring: Scoring) -> mx.array:
    """`x` widened, scaled, capped and masked.

    A score is a float32 on every backend, so it overflows and absorbs as a kernel's does.
    """

    def rounded(z: mx.array) -> mx.array:
        return z if x.dtype in (mx.float64, mx.complex64) else widen(z.astype(mx.float32))

    keep, z = visible(x, mask, scoring), widen(x)
    if keep is not None:
        z = mx.where(keep, z, 0)  # Otherwise a hidden NaN would reach the gradient.
    if scoring.scale != 1:
        z = z * scoring.scale
    if scoring.cap is not None:
        z = mx.tanh(z / scoring.cap) * scoring.cap
    if scoring.scale != 1 or scoring.cap is not None:
        z = rounded(z)
    if keep is not None:
        return mx.where(keep, z, -math.inf)
    return z if mask is None else rounded(z + widen(mask))


def largest(z: mx.array, axes: Axes) -> mx.array:
    """The maximum over `axes`, which are kept. -inf if they are empty."""
    if z.size == 0:
        return mx.sum(z, axes, keepdims=True) - math.inf
    return mx.max(mx.real(z), axes, keepdims=True)


def finite(values: mx.array) -> mx.array:
    """`values` with infinities clamped, so that subtracting them never gives inf - inf."""
    limit = mx.array(mx.finfo(values.dtype).max, values.dtype)
    return mx.where(mx.isinf(values), mx.where(values > 0, limit, -limit), values)


def max_and_sum(z: mx.array, axes: Axes) -> tuple[mx.array, mx.array]:
    """`(max, sum(exp(z - max)))` over `axes`, which are kept. The max carries no gradient."""
    row_max = mx.stop_gradient(finite(largest(z, axes)))
    return row_max, mx.sum(mx.exp(z - row_max), axes, keepdims=True)


def weights_and_logsumexp(z: mx.array, axis: int) -> tuple[mx.array, mx.array]:
    """The softmax over `axis`, and its logsumexp. A row of only -inf gives zeros and -inf."""
    row_max, total = max_and_sum(z, (axis,))
    empty = total == 0
    total = mx.where(empty, 1, total)
    logsumexp = mx.where(empty, -math.inf, row_max + mx.log(total))
    return mx.exp(z - row_max) / total, logsumexp.squeeze(axis)


def sum_to(gradient: mx.array, like: mx.array) -> mx.array:
    """Reduce the gradient of a broadcast array to that array's own shape and type."""
    sizes = zip(like.shape, gradient.shape, strict=True)
    spread = [axis for axis, (own, full) in enumerate(sizes) if own != full]
    return apply(lambda x: mx.sum(x, spread, keepdims=True), gradient).astype(like.dtype)
