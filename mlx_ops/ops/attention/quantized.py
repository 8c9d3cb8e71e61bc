"""`quantized_attention`: attention over keys and values from `mx.quantize`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.attention import arguments, attention, visibility
from mlx_ops.ops.attention.arguments import UNLIMITED, Options
from mlx_ops.ops.attention.flash import Flash, units_for
from mlx_ops.ops.attention.kernels import SCALES_AND_BIASES
from mlx_ops.ops.checks import Mask
from mlx_ops.runtime.autodiff import differentiable, one_by_one
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.internals import may_be_transformed
from mlx_ops.runtime.launch import Arrays, Function, Named

_OP = "quantized_attention"
_BITS = (2, 3, 4, 5, 6, 8)
_GROUP_SIZES = (32, 64, 128)
_MAX_STEPS = 64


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
        v: The same for values of shape `(B, KV heads, S, Dv)`.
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
    context, q = context_of(stream), check.array(_OP, "q", q)
    step = None
    if mask is None and sinks is None and q.shape[2:3] == (1,) and not may_be_transformed():
        step = _step(q, k, v, (scale, group_size, bits, window_size, softcap))
    steps: dict[Any, Callable[[Named], Arrays]] = cached(_recent_steps, context)
    if step and (attend := steps.get(step.key)):
        return attend(step.arrays)[0]

    quantization = _choice("bits", bits, _BITS), _choice("group_size", group_size, _GROUP_SIZES)
    (k_codes, *k_floats), (v_codes, *v_floats) = _triple("k", k), _triple("v", v)
    value_size = v_floats[0].shape[3] * group_size
    sizes = q.shape[-1] if q.ndim else 0, value_size
    arguments.check_shapes(
        _OP, q.shape, (*k_codes.shape[:3], sizes[0]), (*v_codes.shape[:3], sizes[1])
    )
    _check_widths(k_codes, k_floats[0], v_codes, sizes, *quantization)
    dtype = mx.result_type(q, *k_floats, *v_floats)
    with mx.stream(context.stream):
        floats = zip(SCALES_AND_BIASES, k_floats + v_floats, strict=True)
        options, arrays = arguments.checked(
            _OP,
            {"q": q.astype(dtype), "k": k_codes, "v": v_codes}
            | {name: array.astype(dtype) for name, array in floats},
            scale=scale,
            window_size=window_size,
            mask=mask,
            sinks=sinks,
            softcap=softcap,
        )
        arrays = visibility.within_window(options, arrays)
        if 0 in (q.size, k_codes.size, v_codes.size):
            return _dequantized(context, options, quantization, arrays)[0]
        dtypes, group = tuple([array.dtype for array in arrays]), q.shape[1] // k_codes.shape[1]
        run, flash = cached(_plan, context, options, dtypes, sizes, group, quantization)
        as_given = options.before == UNLIMITED and {x.dtype for x in (q, *k[1:], *v[1:])} == {dtype}
        if not (step and flash and as_given):
            return run(arrays)[0]
    if len(steps) >= _MAX_STEPS:
        steps.clear()
    attend = steps[step.key] = flash.decode_step(step.arrays)
    return attend(step.arrays)[0]


class _Step(NamedTuple):
    """A call with one query. The host's time decides its speed, and every layer makes the same."""

    key: tuple[Any, ...]
    arrays: Named


def _step(q: mx.array, k: Any, v: Any, options: tuple[Any, ...]) -> _Step | None:
    """None for arguments that the checks will refuse."""
    a = {"q": q}
    try:
        a["k"], a["k_scales"], a["k_biases"] = k
        a["v"], a["v_scales"], a["v_biases"] = v
        hash(key := (options, *[(array.shape, array.dtype) for array in a.values()]))
    except (AttributeError, TypeError, ValueError):
        return None
    return _Step(key, a)


def _recent_steps(context: Context) -> dict[Any, Callable[[Named], Arrays]]:
    """The launches of calls that have passed the checks, by their keys."""
    return {}


def _choice(name: str, value: Any, choices: tuple[int, ...]) -> int:
    if (number := check.integer(_OP, name, value)) not in choices:
        raise ValueError(f"[{_OP}] {name} must be one of {choices}, got {number}.")
    return number


def _triple(name: str, value: Any) -> Arrays:
    what = f"[{_OP}] {name} must be the codes, scales and biases from mx.quantize"
    if not isinstance(value, tuple | list) or len(value) != 3:
        raise TypeError(f"{what}, got {type(value).__name__}.")
    if value[2] is None:
        raise TypeError(f"{what} in its affine mode, got None for the biases.")
    codes, scales, biases = arrays = [check.array(_OP, name, array) for array in value]
    floats = all(mx.issubdtype(array.dtype, mx.floating) for array in (scales, biases))
    if codes.dtype != mx.uint32 or not floats:
        raise TypeError(f"{what}, got types {[array.dtype for array in arrays]}.")
    if codes.ndim != 4 or scales.shape != biases.shape or scales.shape[:-1] != codes.shape[:-1]:
        raise ValueError(f"{what}, each of four axes, got {[array.shape for array in arrays]}.")
    return arrays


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
    return attention.run(context, options._replace(names=names), [q, k, v, *more])


def _plan(
    context: Context,
    options: Options,
    dtypes: tuple[mx.Dtype, ...],
    sizes: tuple[int, int],
    group: int,
    quantization: tuple[int, int],
) -> tuple[Function, Flash | None]:
    definition = partial(_dequantized, context, options, quantization)
    if (units := units_for(context, dtypes, sizes)) is None:
        return definition, None
    flash = Flash(context, options, units, dtypes, sizes, group, quantization)
    return differentiable(context.stream, flash.output, definition, batching=one_by_one), flash
