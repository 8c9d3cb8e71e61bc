"""What is tuned: first the launch configs of our kernels, then whether MLX's own are faster."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_ops
from mlx_ops.ops.attention.builtin import LEAST_PADDED_LENGTH
from mlx_ops.runtime import attention_tuning, matrix, tuned
from mlx_ops.runtime.backends import KERNEL_FLOATS
from mlx_ops.runtime.launch import Arrays
from mlx_ops.testing import attention_oracle, measure, oracle
from mlx_ops.testing.oracle import Floats, exact
from mlx_ops.testing.stock import with_backward
from mlx_ops.tuner import candidates
from mlx_ops.tuner.search import Family, Run, Trial

WIDTHS = (64, 128, 256)
_SMALL = 1 << 18
_CAP = 5.0


def large_size() -> int:
    """The elements of an array that no cache of this device holds."""
    return min(max(1 << (measure.gpu_memory() >> 9).bit_length() - 1, tuned.LARGE), 1 << 27)


def _error(got: mx.array, want: Floats, axes: tuple[int, ...]) -> float:
    """The largest error of an element, over its own size and the typical one along `axes`."""
    have, finite = exact(got), np.isfinite(want)
    if not np.array_equal(have[~finite], want[~finite], equal_nan=True):
        return math.inf
    want, have = np.where(finite, want, 0), np.where(finite, have, 0)
    size = np.abs(want) + np.sqrt(np.mean(want**2, axes, keepdims=True)) + 1e-30
    return float(np.nan_to_num(np.abs(have - want) / size, nan=math.inf, posinf=math.inf).max())


def _judge(
    true: Callable[..., Sequence[Floats]],
    sample: Callable[[mx.array], mx.array],
    inputs: Arrays,
    axes: tuple[int, ...] = (-1,),
) -> Callable[[Run], float]:
    """Compares the same part of each result with what `true` makes of that part of the inputs."""
    with np.errstate(all="ignore"):
        wanted = true(*(exact(sample(array)) for array in inputs))

    def error_of(run: Run) -> float:
        mx.eval(results := run(*inputs))
        return max(
            _error(sample(got), want, axes) for got, want in zip(results, wanted, strict=True)
        )

    return error_of


def _some_rows(x: mx.array) -> mx.array:
    return mx.concatenate([x[:3], x[-1:]])


def _normals(dtype: mx.Dtype, *shapes: tuple[int, ...], std: float = 3.0) -> Arrays:
    return [mx.random.normal(shape, dtype, scale=std) for shape in shapes]


def _hard_rows(dtype: mx.Dtype, shape: tuple[int, int]) -> Arrays:
    """Random rows, after one that is hidden but for its end, one far from 0, and one all hidden."""
    (x,) = _normals(dtype, shape)
    x[0, :-1] = -math.inf
    x[1] += 1000
    x[2] = -math.inf
    return [x]


def _row_gradient(op: str, cap: float | None) -> tuple[Run, Callable[..., list[Floats]]]:
    def true(g: Floats, x: Floats) -> list[Floats]:
        z, derivative = oracle.scores(x, softcap=cap)
        return [oracle.row_gradient(op, z, g) * derivative]

    both = with_backward(lambda x: getattr(mlx_ops, op)(x, -1, softcap=cap))
    return lambda g, x: both(g, x)[1:], true


def _row_trial(
    kind: str, dtype: mx.Dtype, shape: tuple[int, int], name: str, choices: list[Any]
) -> Trial:
    """Each kind of row op is tuned on the simplest op of that kind."""
    inputs: Callable[[], Arrays] = partial(_hard_rows, dtype, shape)
    sample, axis = _some_rows, -1
    if kind == "strided":
        inputs, sample, axis = partial(_normals, dtype, shape[::-1]), lambda x: _some_rows(x.T), 0
    if kind in ("forward", "strided", "reduce"):
        op = "logsumexp" if kind == "reduce" else "softmax"

        def function(x: mx.array) -> Arrays:
            return [getattr(mlx_ops, op)(x, axis)]

        def true(x: Floats) -> list[Floats]:
            hidden = op == "softmax" and np.isneginf(x).all(-1, keepdims=True)  # which gives NaN
            return [np.where(hidden, math.nan, getattr(oracle, op)(x))]

        return Trial(name, choices, inputs, function, partial(_judge, true, sample))
    op, cotangent = ("logsumexp", shape[:1]) if kind == "map" else ("softmax", shape)
    gradient, truth = _row_gradient(op, _CAP if kind == "masked backward" else None)
    return Trial(
        name,
        choices,
        partial(_normals, dtype, cotangent, shape),
        gradient,
        partial(_judge, truth, sample),
    )


def _row_launches(backend: str, kind: str, dtype: mx.Dtype) -> Family:
    trials = []
    for length in (n for n in tuned.LENGTHS if kind != "strided" or n <= 8192):
        tiers = [tier._asdict() for tier in candidates.row_tiers(backend, kind, dtype.size, length)]
        trials.append(_row_trial(kind, dtype, (large_size() // length, length), str(length), tiers))
    return Family(tuned.family_name(kind, dtype.size), trials)


def _map_trial(name: str, dtype: mx.Dtype, size: int, shape: str, choices: Sequence[Any]) -> Trial:
    """A map is judged on every value of a half type, or on a sweep of float32."""

    def inputs() -> Arrays:
        return [mx.random.uniform(0.1, 0.9, (size,)).astype(dtype)]

    def judge(_: Arrays) -> Callable[[Run], float]:
        sweep = oracle.float32_sweep()[::-31] if dtype == mx.float32 else oracle.every_value(dtype)

        def error_of(run: Run) -> float:
            def padded(x: mx.array) -> mx.array:
                return mx.array(run(mx.pad(x, (0, max(size - x.size, 0))))[0][: x.size])

            return float(oracle.map_errors(name, padded, sweep)[0].max()) * mx.finfo(dtype).eps

        return error_of

    return Trial(shape, choices, inputs, lambda x: [getattr(mlx_ops, name)(x)], judge)


def _attention_trial(
    width: int, dtype: mx.Dtype, backward: bool, choices: list[Any], own: bool
) -> Trial:
    """Causal sequences, of which the first is checked. With `own`, MLX's kernel is ruled out."""
    length = 2 * LEAST_PADDED_LENGTH
    batch = max(large_size() // (4 * length * width), 1)
    options: Any = {"scale": width**-0.5, "mask": "causal"}
    shapes = [(batch, heads, length, width) for heads in (2,) * backward + (2, 1, 1)]

    def attend(*qkv: mx.array) -> Any:
        op: Any = partial(mlx_ops.attention, *qkv, **options)
        return op(return_logsumexp=True)[0] if own else op()

    def true(*arrays: Floats) -> list[Floats]:
        found = attention_oracle.Attention(*arrays[-3:], **options)
        gradients = found.gradients(arrays[0]).values() if backward else ()
        return [each.value for each in (found.output, *gradients)]

    # Some rows of a gradient cancel to nothing, so the typical size is that of a whole head.
    judge = partial(_judge, true, lambda x: x[:1], axes=(-2, -1))
    function: Run = with_backward(attend, 3) if backward else lambda *qkv: [attend(*qkv)]
    return Trial(
        tuned.width_class(width, width),
        choices,
        partial(_normals, dtype, *shapes, std=1.0),
        function,
        judge,
    )


def _attention_launches(backend: str) -> Iterator[Family]:
    if (units := matrix.units_for(backend, mx.bfloat16)) is None:
        return
    for width in WIDTHS:
        kernels: list[attention_tuning.Kernel] = ["forward", "queries", "keys_and_values"]
        if 2 * width > attention_tuning.MOST_JOINT_COLUMNS:
            kernels[2:] = ["keys", "values"]
        for kernel in kernels:
            tilings = [tiling._asdict() for tiling in candidates.tilings(units, kernel, width)]
            trial = _attention_trial(width, mx.bfloat16, kernel != "forward", tilings, own=True)
            yield Family(tuned.family_name(f"attention {kernel}", 2), [trial])


def _matching(families: Iterator[Family], texts: Sequence[str]) -> list[Family]:
    return [family for family in families if any(text in family.name for text in texts)]


def _launches(backend: str) -> Iterator[Family]:
    kinds = ("forward", "backward", "masked backward", "reduce", "map", "strided")
    for kind, dtype in itertools.product(kinds, (mx.bfloat16, mx.float32)):
        yield _row_launches(backend, kind, dtype)
    for dtype in (mx.bfloat16, mx.float32):
        trial = _map_trial("silu", dtype, large_size(), "any", candidates.map_launches())
        yield Family(tuned.family_name("maps", dtype.size), [trial])
    yield from _attention_launches(backend)


def launch_families(texts: Sequence[str]) -> list[Family]:
    """Those whose names have one of `texts`."""
    return _matching(_launches(mlx_ops.backend()), texts)


def _cross_entropy_trial(dtype: mx.Dtype, shape: tuple[int, int], name: str) -> Trial:
    def inputs() -> Arrays:
        return [mx.random.randint(0, shape[1], shape[:1]), *_normals(dtype, shape)]

    def function(targets: mx.array, x: mx.array) -> Arrays:
        return with_backward(mlx_ops.cross_entropy)(mx.ones(len(x)), x, targets)

    def true(targets: Floats, x: Floats) -> Sequence[Floats]:
        return oracle.cross_entropy(x, targets)

    return Trial(name, [tuned.BUILTIN], inputs, function, partial(_judge, true, _some_rows))


def _builtins() -> Iterator[Family]:
    sizes, builtin = {"small": _SMALL, "large": large_size()}, [tuned.BUILTIN]
    shapes = {
        f"{length} {name}": (max(size // length, 4), length)
        for length in tuned.LENGTHS
        for name, size in sizes.items()
    }
    for dtype in KERNEL_FLOATS:
        for op, kind in (("softmax", "forward"), ("logsumexp", "reduce")):
            trials = [
                _row_trial(kind, dtype, shape, name, builtin) for name, shape in shapes.items()
            ]
            yield Family(tuned.family_name(op, dtype), trials)
        trials = [_cross_entropy_trial(dtype, shape, name) for name, shape in shapes.items()]
        yield Family(tuned.family_name("cross_entropy", dtype), trials)
    for dtype, backward in itertools.product(KERNEL_FLOATS[1:], (False, True)):
        for width in WIDTHS:
            trial = _attention_trial(width, dtype, backward, [tuned.KERNEL, *builtin], own=False)
            yield Family(tuned.family_name("attention" + " training" * backward, dtype), [trial])
    for name, dtype in itertools.product(oracle.MAPS, KERNEL_FLOATS):
        if hasattr(mx, name):
            trials = [
                _map_trial(name, dtype, size, shape, builtin) for shape, size in sizes.items()
            ]
            yield Family(tuned.family_name(name, dtype), trials)


def builtin_families(texts: Sequence[str]) -> list[Family]:
    """Those whose names have one of `texts`."""
    return _matching(_builtins(), texts)
