"""`merge_attention`: joins attention over disjoint keys."""

from typing import Any

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.scores import weights_and_logsumexp, widen
from mlx_ops.runtime.backends import StreamOrDevice, context_of, fused_on_gpu

_OP = "merge_attention"

Pair = tuple[mx.array, mx.array]


@fused_on_gpu
def _mixed(a: mx.array, weight_a: mx.array, b: mx.array, weight_b: mx.array) -> mx.array:
    return (a * weight_a + b * weight_b).astype(mx.result_type(a, b))


def _pair(name: str, value: Any) -> Pair:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(
            f"[{_OP}] {name} must be a pair (output, logsumexp), got {type(value).__name__}."
        )
    output, logsumexp = (check.array(_OP, name, array) for array in value)
    if not all(mx.issubdtype(array.dtype, mx.floating) for array in (output, logsumexp)):
        raise TypeError(
            f"[{_OP}] {name} must hold floats, got {output.dtype} and {logsumexp.dtype}."
        )
    if output.ndim == 0 or logsumexp.shape != output.shape[:-1]:
        raise ValueError(
            f"[{_OP}] the logsumexp of {name} must have its output's shape less the last axis, "
            f"got {logsumexp.shape} and {output.shape}."
        )
    return output, logsumexp


def merge_attention(a: Pair, b: Pair, *, stream: StreamOrDevice = None) -> Pair:
    """Attention over all keys, from that of the same queries over two disjoint sets of them.

    The logsumexp is `logaddexp` of the two, and each output is weighted by
    `exp(its logsumexp - that)`. Give any sinks to only one of the two calls, or they are
    counted twice.

    Args:
        a: `(output, logsumexp)`, from `attention(..., return_logsumexp=True)`.
        b: That pair for the other keys.
        stream: The stream or device to run on.

    Returns:
        `(output, logsumexp)`. A query that saw nothing in either gives zeros and -inf.

    Example:
        >>> a, b = (mx.array([[2.0]]), mx.array([0.0])), (mx.array([[4.0]]), mx.array([0.0]))
        >>> mlx_ops.merge_attention(a, b)
        (array([[3]], dtype=float32), array([0.693147], dtype=float32))
    """
    context = context_of(stream)
    (output_a, logsumexp_a), (output_b, logsumexp_b) = _pair("a", a), _pair("b", b)
    if output_a.shape != output_b.shape:
        raise ValueError(
            f"[{_OP}] a and b must have one shape, got {output_a.shape} and {output_b.shape}."
        )
    dtype = mx.result_type(logsumexp_a, logsumexp_b, mx.float32)
    with mx.stream(context.stream):
        weights, logsumexp = weights_and_logsumexp(widen(mx.stack([logsumexp_a, logsumexp_b])), 0)
        weights = weights.astype(dtype)[..., None]
        return _mixed(output_a, weights[0], output_b, weights[1]), logsumexp.astype(dtype)
