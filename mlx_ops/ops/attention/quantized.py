"""`quantized_attention`: attention over keys and values from `mx.quantize`."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.attention import arguments, attention
from mlx_ops.ops.attention.arguments import SCALES_AND_BIASES, Options, Request
from mlx_ops.ops.attention.flash import Flash, units_for
from mlx_ops.ops.checks import Mask
from mlx_ops.runtime.autodiff import one_by_one
from mlx_ops.runtime.backends import Context, StreamOrDevice
from mlx_ops.runtime.cache import cached, plan_for
from mlx_ops.runtime.internals.transforms import may_be_transformed
from mlx_ops.runtime.launch import Arrays, Function
from mlx_ops.runtime.plan import Op, plan_of, run

_OP = "quantized_attention"
_CHOICES = (2, 3, 4, 5, 6, 8), (32, 64, 128)  # of bits, and of group sizes
_SEQUENCES = tuple, list


def quantized_attention(
    q: mx.array,
    k: Sequence[mx.array],
    v: Sequence[mx.array],
    *,
    scale: float,
    group_size: int = 64,
    bits: int = 8,
    window_size: int = -1,
    mask: Mask = None,
    sinks: mx.array | None = None,
    softcap: float | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`attention(q, dequantize(*k), dequantize(*v))`, without making those two arrays.

    Args:
        q: The queries, `(B, heads, L, D)`.
        k: The codes, scales and biases that `mx.quantize` gives for keys of shape
            `(B, KV heads, S, D)`. They may be views into a longer cache.
        v: The codes, scales and biases for values of shape `(B, KV heads, S, Dv)`.
        scale: Multiplies the scores; usually `D ** -0.5`.
        group_size: The elements that share a scale and a bias: 32, 64 or 128.
        bits: The bits of a code: 2, 3, 4, 5, 6 or 8.
        window_size: As in `attention`.
        mask: As in `attention`.
        sinks: As in `attention`.
        softcap: As in `attention`.
        stream: The stream or device to run on.

    Returns:
        An array of shape `(B, heads, L, Dv)`.

    Example:
        >>> cache = mx.quantize(mx.full((1, 1, 4, 64), 2.0))  # Its default is 4 bits.
        >>> q = mx.zeros((1, 1, 1, 64))
        >>> mlx_ops.quantized_attention(q, cache, cache, scale=0.125, bits=4)[0, 0, 0, :2]
        array([2, 2], dtype=float32)
    """
    named = {"q": q}
    for name, triple in (("k", k), ("v", v)):
        if not isinstance(triple, _SEQUENCES) or len(triple) != 3:
            raise TypeError(f"{_must_be_a_triple(name)}, got {type(triple).__name__}.")
        if triple[2] is None:
            raise TypeError(
                f"{_must_be_a_triple(name)} in its affine mode, got None for the biases."
            )
        named[name] = triple[0]
    named["k_scales"], named["k_biases"], named["v_scales"], named["v_biases"] = *k[1:], *v[1:]
    request, arrays = arguments.collected(_OP, named, scale, window_size, mask, sinks, softcap)
    quantization = check.integer(_OP, "bits", bits), check.integer(_OP, "group_size", group_size)
    return run(_plan, stream, arrays, request, quantization)[0]


def _must_be_a_triple(name: str) -> str:
    return f"[{_OP}] {name} must be the codes, scales and biases from mx.quantize"


def _check_triple(name: str, *arrays: mx.array) -> None:
    (codes, scales, biases), what = arrays, _must_be_a_triple(name)
    floats = all(mx.issubdtype(array.dtype, mx.floating) for array in (scales, biases))
    if codes.dtype != mx.uint32 or not floats:
        raise TypeError(f"{what}, got types {[array.dtype for array in arrays]}.")
    if codes.ndim != 4 or scales.shape != biases.shape or scales.shape[:-1] != codes.shape[:-1]:
        raise ValueError(f"{what}, each of four axes, got {[array.shape for array in arrays]}.")


def _check_widths(
    k_codes: mx.array,
    k_scales: mx.array,
    v_codes: mx.array,
    sizes: tuple[int, int],
    bits: int,
    group_size: int,
) -> None:
    """The queries' size tells which of `bits` and `group_size` the keys do not match."""
    words, groups, wrong = k_codes.shape[3], k_scales.shape[3], []
    if words * 32 != sizes[0] * bits:
        wrong.append(f"bits={bits}: {words} words hold the {sizes[0]} features of a key")
    if groups * group_size != sizes[0]:
        wrong.append(f"group_size={group_size}: {groups} scales serve {sizes[0]} features")
    if wrong:
        raise ValueError(f"[{_OP}] k does not match {'; nor '.join(wrong)}.")
    if v_codes.shape[3] * 32 != sizes[1] * bits:
        raise ValueError(
            f"[{_OP}] v does not match bits={bits} and group_size={group_size} together: a value "
            f"has {v_codes.shape[3]} words and {sizes[1] // group_size} scales."
        )


def _dequantize(
    codes: mx.array, scales: mx.array, biases: mx.array, bits: int, size: int
) -> mx.array:
    """`mx.dequantize`, computed in float32 and rounded once."""
    if codes.size == 0:
        return mx.zeros((*scales.shape[:3], scales.shape[3] * size), scales.dtype)
    wide = mx.result_type(scales.dtype, mx.float32)
    found = mx.dequantize(codes, scales.astype(wide), biases.astype(wide), size, bits)
    return found.astype(scales.dtype)


def _dequantized(
    context: Context, options: Options, quantization: tuple[int, int], arrays: Arrays
) -> Arrays:
    """The definition, which also gives the derivatives."""
    q, k_codes, v_codes, k_scales, k_biases, v_scales, v_biases, *more = arrays
    k = _dequantize(k_codes, k_scales, k_biases, *quantization)
    v = _dequantize(v_codes, v_scales, v_biases, *quantization)
    names = tuple(name for name in options.names if name not in SCALES_AND_BIASES)
    given, plain = [q, k, v, *more], options._replace(names=names)
    return plan_for(attention.route, context, given, plain, may_be_transformed())(given)


def _op(
    context: Context,
    options: Options,
    dtypes: tuple[mx.Dtype, ...],
    sizes: tuple[int, int],
    group: int,
    quantization: tuple[int, int],
) -> Function:
    definition = partial(_dequantized, context, options, quantization)
    if (units := units_for(context, dtypes, sizes)) is None:
        return definition
    flash = Flash(context, options, units, dtypes, sizes, group, quantization)
    replays = "mask" not in options.names
    oracle = partial(_dequantized, context.without_kernels(), options, quantization)
    how = flash.verification(definition)._replace(oracle=oracle)
    return Op(
        context, flash.output, definition, batching=one_by_one, replays=replays, verification=how
    )


def _plan(
    context: Context, arrays: Arrays, request: Request, quantization: tuple[int, int]
) -> Function:
    for name, value, choices in zip(("bits", "group_size"), quantization, _CHOICES, strict=True):
        if value not in choices:
            raise ValueError(f"[{_OP}] {name} must be one of {choices}, got {value}.")
    q, k, v, *floats = arrays[:7]
    _check_triple("k", k, *floats[:2])
    _check_triple("v", v, *floats[2:])
    sizes = q.shape[-1] if q.ndim else 0, floats[2].shape[3] * quantization[1]
    arguments.check_shapes(_OP, q.shape, (*k.shape[:3], sizes[0]), (*v.shape[:3], sizes[1]))
    _check_widths(k, floats[0], v, sizes, *quantization)
    options, group = arguments.checked(_OP, request, arrays), q.shape[1] // k.shape[1]

    def build(conformed: Arrays) -> Function:
        if 0 in (array.size for array in conformed[:3]):
            return partial(_dequantized, context, options, quantization)
        dtypes = tuple([array.dtype for array in conformed])
        return plan_of(cached(_op, context, options, dtypes, sizes, group, quantization))

    return arguments.conforming(options, mx.result_type(q, *floats), arrays, build)
