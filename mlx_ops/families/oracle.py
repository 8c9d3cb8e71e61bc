"""The ops in NumPy float64, written without regard to the kernels, and measures of error."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlx_ops.measure.accuracy import Floats, exact

Unary = Callable[[Floats], Floats]

# Significant bits, the smallest normal number and the largest finite one.
FORMATS = {
    mx.float32: (24, 2.0**-126, float(np.finfo(np.float32).max)),
    mx.bfloat16: (8, 2.0**-126, 2.0**127 * (2 - 2.0**-7)),
    mx.float16: (11, 2.0**-14, 65504.0),
}


def numpy_options(options: dict[str, Any]) -> dict[str, Any]:
    """An op's keyword arguments, with their arrays as the oracle takes them."""
    converted: dict[str, Any] = tree_map(
        lambda v: exact(v) if isinstance(v, mx.array) else v, options
    )
    return converted


def ulps(got: mx.array, want: Floats) -> Floats:
    """Each element's error in units of the last place of its type.

    Denormal results may be flushed. A wrong NaN, infinity or sign of zero is infinitely wrong.
    """
    bits, tiny, largest = FORMATS[got.dtype]
    have = exact(got)
    with np.errstate(all="ignore"):
        unit = np.ldexp(1.0, np.frexp(np.clip(np.abs(want), tiny, largest))[1] - bits)
        beyond = largest + np.ldexp(1.0, np.frexp(largest)[1] - bits)  # what infinity stands for
        error = np.abs(np.clip(have, -beyond, beyond) - np.clip(want, -beyond, beyond)) / unit
    error = np.where((np.abs(want) <= tiny) & (have == 0), 0, error)
    wrong = (np.isinf(want) & (have != want)) | (
        (want == 0) & (np.signbit(have) != np.signbit(want))
    )
    return np.where(
        np.isnan(have) & np.isnan(want), 0, np.where(wrong | np.isnan(error), np.inf, error)
    )


def relative_error(got: mx.array, want: Floats) -> float:
    """The largest error over the largest finite magnitude; infinite if a special value is wrong."""
    have, finite = exact(got), np.isfinite(want)
    if have.shape != want.shape or not np.array_equal(have[~finite], want[~finite], equal_nan=True):
        return math.inf
    have, want = have[finite].astype(float), want[finite].astype(float)
    worst = np.abs(have - want).max(initial=0) / max(np.abs(want).max(initial=0), 1e-300)
    return math.inf if np.isnan(worst) else float(worst)


def scores(
    x: Floats, scale: float = 1.0, softcap: float | None = None, mask: Floats | str | None = None
) -> tuple[Floats, Floats]:
    """Scores after scale, cap and mask, and their derivative with respect to `x`."""
    z, derivative = x * scale, np.full(x.shape, scale)
    if softcap is not None:
        z, derivative = (
            softcap * np.tanh(z / softcap),
            derivative / np.cosh(np.clip(z / softcap, -300, 300)) ** 2,
        )
    if isinstance(mask, str):
        mask = np.tri(x.shape[-2], x.shape[-1], x.shape[-1] - x.shape[-2], dtype=bool)
    if mask is not None and mask.dtype == bool:
        return np.where(mask, z, -np.inf), np.where(mask, derivative, 0)
    return z if mask is None else z + mask, derivative


def _shifted(z: Floats, axis: Any) -> tuple[Floats, Floats]:
    row_max = np.max(z, axis, keepdims=True, initial=-np.inf)
    row_max = np.where(np.isfinite(row_max), row_max, 0)
    with np.errstate(divide="ignore"):
        return row_max, np.log(np.exp(z - row_max).sum(axis, keepdims=True))


def logsumexp(z: Floats, axis: Any = -1) -> Floats:
    row_max, log_sum = _shifted(z, axis)
    return np.squeeze(row_max + log_sum, axis)


def log_softmax(z: Floats, axis: Any = -1) -> Floats:
    """-inf throughout a row of -inf, as under a mask."""
    row_max, log_sum = _shifted(z, axis)
    return np.asarray((z - row_max) - np.where(log_sum == -np.inf, 0, log_sum))


def softmax(z: Floats, axis: Any = -1, sinks: Floats | None = None) -> Floats:
    if sinks is None:
        return np.exp(log_softmax(z, axis))
    column = np.broadcast_to(sinks, z.shape[:-1])[..., None]
    return softmax(np.concatenate([z, column], -1))[..., :-1]


def row_gradient(
    op: str, z: Floats, g: Floats, axis: Any = -1, sinks: Floats | None = None
) -> Floats:
    """The gradient with respect to `z` of one of the three, given the cotangent `g`."""
    p = softmax(z, axis, sinks)
    if op == "softmax":
        return np.asarray(p * (g - (p * g).sum(axis, keepdims=True)))
    if op == "log_softmax":
        return np.asarray(g - p * g.sum(axis, keepdims=True))
    return np.asarray(p * g.reshape(p.sum(axis, keepdims=True).shape))


def attention(
    q: Floats, k: Floats, v: Floats, sinks: Floats | None = None, **scoring: Any
) -> Floats:
    k, v = (np.repeat(a, q.shape[1] // a.shape[1], 1) for a in (k, v))
    z, _ = scores(q @ k.swapaxes(2, 3), **scoring)
    return np.asarray(softmax(z, sinks=None if sinks is None else sinks[:, None]) @ v)


def cross_entropy(
    logits: Floats,
    targets: Floats,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int | None = None,
    scale: float = 1.0,
) -> tuple[Floats, Floats]:
    """Each row's loss, and its gradient with respect to that row."""
    z, derivative = scores(logits, scale, softcap)
    classes, kept = z.shape[-1], np.full(z.shape[:-1], True)
    if targets.shape != z.shape:
        kept, targets = kept & (targets != ignore_index), targets[..., None] == np.arange(classes)
    wanted, lse = targets * (1 - label_smoothing) + label_smoothing / classes, logsumexp(z)
    loss = lse - (wanted * np.where(wanted == 0, 0, z)).sum(-1) + z_loss * lse**2
    gradient = (softmax(z) * (1 + 2 * z_loss * lse[..., None]) - wanted) * derivative
    return np.where(kept, loss, 0), np.where(kept[..., None], gradient, 0)


def _expectation(log_p: Floats, values: Floats) -> tuple[Floats, Floats]:
    """The mean of `values` under p, and its gradient for the scores of p if they stay fixed."""
    p = np.exp(log_p)
    values = np.where(p == 0, 0, values)
    mean = (p * values).sum(-1)
    return mean, p * (values - mean[..., None])


def entropy(logits: Floats, **scoring: Any) -> tuple[Floats, Floats]:
    """Each row's entropy, and its gradient with respect to that row."""
    z, derivative = scores(logits, **scoring)
    value, gradient = _expectation(log_softmax(z), -log_softmax(z))
    return value, gradient * derivative


@np.errstate(invalid="ignore")
def divergence(
    student: Floats, teacher: Floats, kind: str = "forward_kl", beta: float = 0.5, **given: Any
) -> tuple[Floats, Floats, Floats]:
    """Each row's divergence, and its gradients with respect to the two rows."""
    own = {name: value for name, value in given.items() if not name.startswith("teacher_")}
    theirs = own | {name.removeprefix("teacher_"): given[name] for name in given.keys() - own}
    (s, of_s), (t, of_t) = scores(student, **own), scores(teacher, **theirs)
    s, t = log_softmax(s), log_softmax(t)
    if kind == "forward_kl":
        (value, to_t), to_s = _expectation(t, t - s), np.exp(s) - np.exp(t)
    elif kind == "reverse_kl":
        (value, to_s), to_t = _expectation(s, s - t), np.exp(t) - np.exp(s)
    else:
        mixture = np.logaddexp(s + math.log(1 - beta), t + math.log(beta))
        a, to_s = _expectation(s, (s - mixture) * (1 - beta))
        b, to_t = _expectation(t, (t - mixture) * beta)
        value = a + b
    return value, to_s * of_s, to_t * of_t


_erf, _erfc = np.vectorize(math.erf, [float]), np.vectorize(math.erfc, [float])
_GELU = math.sqrt(8 / math.pi)


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _gated(gate: Unary, derivative: Unary) -> tuple[Unary, Unary]:
    """`x * gate(x)` and its derivative, with their limits at the infinities."""
    return (
        lambda x: np.maximum(x, -1e6) * gate(np.clip(x, -1e6, 1e6)),
        lambda x: gate(b := np.clip(x, -1e6, 1e6)) + b * derivative(b),
    )


def _cubic(x: Floats) -> Floats:
    return _GELU * (x + 0.044715 * x**3)


def _flat(x: Floats) -> Floats:
    return np.zeros_like(x)


# Each float map, and its derivative.
MAPS: dict[str, tuple[Unary, Unary]] = {
    "exp": (np.exp, np.exp),
    "expm1": (np.expm1, np.exp),
    "log": (np.log, lambda x: 1 / x),
    "log1p": (np.log1p, lambda x: 1 / (1 + x)),
    "sqrt": (np.sqrt, lambda x: 0.5 * x**-0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: -0.5 * x**-1.5),
    "square": (np.square, lambda x: 2 * x),
    "reciprocal": (np.reciprocal, lambda x: -(x**-2.0)),
    "erf": (_erf, lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "tan": (np.tan, lambda x: np.cos(x) ** -2),
    "arcsin": (np.arcsin, lambda x: (1 - x * x) ** -0.5),
    "arccos": (np.arccos, lambda x: -((1 - x * x) ** -0.5)),
    "arctan": (np.arctan, lambda x: 1 / (1 + x * x)),
    "sinh": (np.sinh, np.cosh),
    "cosh": (np.cosh, np.sinh),
    "tanh": (np.tanh, lambda x: np.cosh(x) ** -2),
    "arcsinh": (np.arcsinh, lambda x: (1 + x * x) ** -0.5),
    "arccosh": (np.arccosh, lambda x: (x * x - 1) ** -0.5),
    "arctanh": (np.arctanh, lambda x: 1 / (1 - x * x)),
    "abs": (np.abs, np.sign),
    "negative": (np.negative, lambda x: -np.ones_like(x)),
    "sign": (np.sign, _flat),
    "ceil": (np.ceil, _flat),
    "floor": (np.floor, _flat),
    "round": (np.rint, _flat),
    "round_half_away": (lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x), _flat),
    "sigmoid": (_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    "silu": _gated(_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    "hardswish": _gated(lambda x: np.clip(x + 3, 0, 6) / 6, lambda x: (np.abs(x) < 3) / 6),
    "gelu": _gated(
        lambda x: _erfc(-x / math.sqrt(2)) / 2,
        lambda x: np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "gelu_approx": _gated(
        lambda x: _sigmoid(_cubic(x)),
        lambda x: _sigmoid(_cubic(x)) * _sigmoid(-_cubic(x)) * _GELU * (1 + 3 * 0.044715 * x * x),
    ),
}
ACTIVATIONS = ("sigmoid", "silu", "hardswish", "gelu", "gelu_approx")
# Maps whose sample inputs must be drawn from inside (-1, 1), and from 1 upwards.
WITHIN_ONE = ("arcsin", "arccos", "arctanh")
ABOVE_ONE = ("log", "log1p", "sqrt", "rsqrt", "reciprocal", "arccosh")


def every_value(dtype: mx.Dtype) -> mx.array:
    """All 65,536 values of a half type."""
    return mx.arange(1 << 16).astype(mx.uint16).view(dtype)


def float32_sweep() -> mx.array:
    """A million floats: half over every exponent, half where maps bend, and special values."""
    rng = np.random.default_rng(0)
    spread = rng.integers(0, 1 << 32, 1 << 19, np.uint32).view(np.float32)
    near = [rng.uniform(-reach, reach, 1 << 17) for reach in (1, 4, 13, 105)]
    near_one = 1 + np.arange(-64, 64) * 2.0**-24
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, 2.5, 3.0, -3.0, 0.49999997, 8388607.5]
    return mx.array(np.concatenate([spread, *near, near_one, -near_one, special], dtype=np.float32))


def map_errors(name: str, op: Callable[[mx.array], mx.array], x: mx.array) -> tuple[Floats, Floats]:
    """The ULP errors of `op` as the map `name`, and the true values. Denormal inputs pass."""
    with np.errstate(all="ignore"):
        values = exact(x)
        want = MAPS[name][0](values)
        return np.where((values != 0) & (np.abs(values) < 2.0**-126), 0, ulps(op(x), want)), want
