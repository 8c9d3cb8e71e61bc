"""Adds up the partials of the gradients of broadcast inputs, all in one launch."""

import math
from collections.abc import Sequence
from functools import cache, partial

import mlx.core as mx

from mlx_ops.ops.fused.launch_configs import FILES
from mlx_ops.runtime import launch
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import Arrays, Settings, Shape, ceil_div
from mlx_ops.runtime.passes import apply
from mlx_ops.runtime.program import Kernel
from mlx_ops.tracing.graph import Spec
from mlx_ops.tracing.layout import Domain

_THREADS = 256


@cache
def _kernel(count: int) -> Kernel:
    call = (
        "if (place.y == {0}) ops::sum_partials(args.partials{0}, args.sum{0}, args.size{0}, "
        "args.count{0}, args.inner{0}, int(args.lines{0}), place, (threadgroup float*)memory);\n"
    )
    body = "".join(map(call.format, range(count)))
    return Kernel("sum_gradients", FILES, "", body, contiguous=True, memory_words=_THREADS)


def _lines(size: int, count: int) -> int:
    """The threads that share each of `size` sums. Those beside them read adjacent partials."""
    width = min(1 << (size - 1).bit_length(), 32 if size >= 4096 else 8)
    return min(1 << (count - 1).bit_length(), _THREADS // width)


def _along_columns(domain: Domain, shape: Shape, spec: Spec, x: mx.array) -> mx.array:
    """Finishes the gradient of an input that varies along only some axes of a row."""
    x = x.reshape(shape[: len(domain.rows)] + domain.columns)
    summed = [axis for axis, size in enumerate(shape) if size < x.shape[axis]]
    return x.sum(summed).reshape(spec.shape).astype(spec.dtype)


def finished(
    context: Context, domain: Domain, gradients: Sequence[tuple[mx.array, Shape, Spec]]
) -> Arrays:
    """Each gradient, from its partials, its shape in the domain, and its own shape and type."""
    inputs, outputs, settings, groups = {}, {}, dict[str, float](), 1
    for k, (partials, shape, spec) in enumerate(gradients):
        rank = len(domain.rows)
        is_kept = [size > 1 for size in (*shape[:rank], math.prod(shape[rank:]))]
        summed = [
            axis for axis, size in enumerate(partials.shape) if size > 1 and not is_kept[axis]
        ]
        outer = [*range(min(summed, default=0))]
        inner = [axis for axis in range(len(outer), rank + 1) if axis not in summed]
        count, inner_size = (
            math.prod(partials.shape[axis] for axis in each) for each in (summed, inner)
        )
        size, order = partials.size // count, outer + summed + inner
        inputs[f"partials{k}"] = apply(partial(mx.transpose, axes=order), partials)
        outputs[f"sum{k}"] = spec if size == math.prod(spec.shape) else Spec((size,), mx.float32)
        settings |= {f"size{k}": size, f"count{k}": count, f"inner{k}": inner_size}
        settings[f"lines{k}"] = lines = _lines(size, count)
        groups = max(groups, ceil_div(size * lines, _THREADS))
    grid = (groups * _THREADS, len(gradients), 1), (_THREADS, 1, 1)
    sums = launch.launch(
        context, _kernel(len(gradients)), inputs, outputs, grid, Settings(**settings)
    )
    return [
        x
        if x.shape == spec.shape and x.dtype == spec.dtype
        else apply(partial(_along_columns, domain, shape, spec), x)
        for x, (_, shape, spec) in zip(sums.values(), gradients, strict=True)
    ]
