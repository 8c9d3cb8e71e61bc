"""One step of Adam on one array, in plain MLX.

Moments of 8 bits come in groups of 32 elements. A group's scales are its largest `abs(m)` and its
largest `sqrt(v)`, and a code is the square root of an element's share of its scale. That gives
small elements finer steps.
"""

import math
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.optimizers.rounding import random_bits, rounded
from mlx_ops.runtime.dtypes import HALVES
from mlx_ops.runtime.launch import Named, ceil_div

GROUP = 32
_M_LEVELS, _V_LEVELS = 127, 255


class Constants(NamedTuple):
    """What stays the same from step to step."""

    beta1: float
    beta2: float
    eps: float


def new_state(weight: mx.array, bits: int | None) -> Named:
    """Moments of zeros. For float16 weights they are bfloat16, which has the range for `v`."""
    if bits == 8:
        codes = {"m": mx.zeros(weight.shape, mx.int8), "v": mx.zeros(weight.shape, mx.uint8)}
        return codes | {"scales": mx.zeros((ceil_div(weight.size, GROUP), 2))}
    dtype = mx.bfloat16 if bits is None and weight.dtype in HALVES else mx.float32
    return {name: mx.zeros(weight.shape, dtype) for name in "mv"}


def _grouped(x: mx.array) -> mx.array:
    return mx.pad(x.flatten(), (0, -x.size % GROUP)).reshape(-1, GROUP)


def _ungrouped(x: mx.array, like: mx.array) -> mx.array:
    return x.flatten()[: like.size].reshape(like.shape)


def moments(state: Named) -> tuple[mx.array, mx.array]:
    """`m` and `v` in float32."""
    m, v = (state[name].astype(mx.float32) for name in "mv")
    if "scales" not in state:
        return m, v
    of_m, of_root = state["scales"][:, :1] / _M_LEVELS**2, state["scales"][:, 1:] / _V_LEVELS**2
    root = _ungrouped(_grouped(v * v) * of_root, v)
    return _ungrouped(_grouped(m * mx.abs(m)) * of_m, m), root * root


def _codes(sizes: mx.array, levels: int, random: mx.array) -> tuple[mx.array, mx.array]:
    """The codes of values that are not negative, and the scales of their groups."""
    scales = (groups := _grouped(sizes)).max(1, keepdims=True)
    shares = _ungrouped(groups * mx.where(scales > 1e-37, 1 / scales, 0), sizes)
    return mx.minimum(
        mx.floor(levels * mx.sqrt(shares) + (random & 0xFFFF) / 65536), levels
    ), scales


def in_8_bits(m: mx.array, v: mx.array, random: mx.array) -> Named:
    """A moment that is not finite counts as 0, and so leaves its group's scales alone."""
    is_finite = v < math.inf
    m, root = mx.where(is_finite, m, 0), mx.where(is_finite, mx.sqrt(v), 0)
    m_codes, of_m = _codes(mx.abs(m), _M_LEVELS, random >> 8)
    v_codes, of_root = _codes(root, _V_LEVELS, random >> 16)
    return {
        "m": (m_codes * mx.sign(m)).astype(mx.int8),
        "v": mx.maximum(v_codes, root > 0).astype(mx.uint8),  # A 0 would make the update huge.
        "scales": mx.concatenate([of_m, of_root], 1),
    }


def updated(a: Named, rates: mx.array, step: mx.array, number: int, c: Constants) -> Named:
    """The new `weight` and state, from the old ones and the `gradient`.

    `rates` has the step size, the correction of `sqrt(v)`, and the weights' decay factor.
    """
    (m, v), weight, gradient = moments(a), a["weight"], a["gradient"].astype(mx.float32)
    m = c.beta1 * m + (1 - c.beta1) * gradient
    v = c.beta2 * v + (1 - c.beta2) * mx.square(gradient)
    new = weight.astype(mx.float32) * rates[2] - rates[0] * m / (mx.sqrt(v) * rates[1] + c.eps)
    random = random_bits(weight, step, number)
    found = {"weight": rounded(new, weight.dtype, random)}
    if "scales" in a:
        return found | in_8_bits(m, v, random)
    dtype = a["m"].dtype
    return found | {"m": rounded(m, dtype, random >> 8), "v": rounded(v, dtype, random >> 16)}
