"""`y + scale * x @ a @ b` for a small rank. Its kernels are in `kernels/lora/low_rank.h`.

LoRA's weights are float32. So MLX's matmuls need float32 copies of `x`, of the update and of both
gradients, where these kernels read and write the model's own type.
"""

import mlx.core as mx

from mlx_ops.runtime import launch
from mlx_ops.runtime.autodiff import Pullback, differentiable, one_by_one
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import SIMD, TYPE_NAMES, Arrays, Function, Program, Settings, Shape

LARGEST_RANK = 16  # A thread holds rank x _WIDTH weights or sums in registers.
_WIDTH = 4
_THREADS = 128
_TILE_ROWS = 4
_BLOCK_ROWS = 64
_MOST_COLUMNS = launch.LARGE_ARRAY // _BLOCK_ROWS  # Offsets within a block are 32-bit.


def suits(context: Context, y: mx.array, x: mx.array, a: mx.array, b: mx.array) -> bool:
    """Whether the kernels take these arguments of `add_low_rank`."""
    return (
        context.has_kernels(x.dtype)
        and (y.dtype, a.dtype, b.dtype) == (x.dtype, mx.float32, mx.float32)
        and a.ndim == 2
        and 0 < a.shape[1] <= LARGEST_RANK
        and 1 < x.ndim <= launch.MAX_RANK
        and (x.shape[-1], b.shape) == (a.shape[0], (a.shape[1], y.shape[-1]))
        and x.shape[:-1] == y.shape[:-1]
        and all(0 < n <= _MOST_COLUMNS and n % _WIDTH == 0 for n in (x.shape[-1], y.shape[-1]))
        and 0 < x.size // x.shape[-1] < launch.LARGE_ARRAY
    )


def add_low_rank(
    context: Context, y: mx.array, x: mx.array, a: mx.array, b: mx.array, scale: float
) -> mx.array:
    """`y + scale * x @ a @ b`, computed in float32 and rounded once. `suits` must hold."""
    down, up = cached(_with_rules, context, x.dtype, a.shape[1], float(scale))
    (low,) = down([x, mx.contiguous(a.T)])
    result: mx.array = up([y, low, b])[0]
    return result


def _with_rules(
    context: Context, dtype: mx.Dtype, rank: int, scale: float
) -> tuple[Function, Function]:
    """The two halves of the update: `low = scale * x @ a.T`, and `y + low @ b`.

    Here both weights have the shape (rank, columns), so that neighbouring threads read neighbours.
    """
    scaled, plain = (_Products(context, dtype, rank, factor) for factor in (scale, 1.0))

    def down_reference(arrays: Arrays) -> Arrays:
        x, a = arrays
        return [scale * (x @ a.T)]

    def down_backward(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        (x, a), (g,) = arrays, cotangents
        return [scaled.project_up(None, g, a), scaled.weight_gradient(g, x)]

    def up_reference(arrays: Arrays) -> Arrays:
        y, low, b = arrays
        return [(y + low @ b).astype(dtype)]

    def up_backward(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        (low, b), (g,) = arrays[1:], cotangents
        return [g, plain.project_down(g, b), plain.weight_gradient(low, g)]

    down = differentiable(
        context.stream,
        lambda arrays: [scaled.project_down(*arrays)],
        down_reference,
        [Pullback((0, 1), down_backward)],
        batching=one_by_one,
    )
    up = differentiable(
        context.stream,
        lambda arrays: [plain.project_up(*arrays)],
        up_reference,
        [Pullback((0, 1, 2), up_backward)],
        batching=one_by_one,
    )
    return down, up


def _program(
    entry: str, inputs: tuple[str, ...], output: str, dtype: mx.Dtype, rank: int
) -> Program:
    absent = () if "x" in inputs else ("x",)
    config = launch.struct(
        "Config",
        {"Stored": "Absent" if absent else TYPE_NAMES[dtype]},
        {"RANK": rank, "WIDTH": _WIDTH, "ROWS": _TILE_ROWS, "BLOCK_ROWS": _BLOCK_ROWS},
    )
    return Program(
        f"lora_{entry}_{TYPE_NAMES[dtype]}",
        ("lora/low_rank.h",),
        config,
        f"ops::{entry}<ops::Config>(args, place, memory);\n",
        inputs,
        (output,),
        shapes=inputs,
        absent=absent,
        settings=(("scale", True),),
        contiguous=True,
        memory_words=_THREADS // SIMD * _TILE_ROWS * rank,
    )


class _Products:
    """Launches the three kernels, which multiply their products by `scale`."""

    def __init__(self, context: Context, dtype: mx.Dtype, rank: int, scale: float) -> None:
        self._context, self._dtype, self._rank = context, dtype, rank
        self._settings = Settings(scale=scale).array

    def project_down(self, x: mx.array, weight: mx.array) -> mx.array:
        groups = -(-(x.size // x.shape[-1]) // _TILE_ROWS)
        shape, grid = (*x.shape[:-1], self._rank), launch.linear_grid(groups, _THREADS)
        return self._launch("project_down", {"x": x, "weight": weight}, "low", shape, grid)

    def project_up(self, x: mx.array | None, low: mx.array, weight: mx.array) -> mx.array:
        inputs = {"low": low, "weight": weight} | ({} if x is None else {"x": x})
        shape = (*low.shape[:-1], weight.shape[1])
        return self._launch("project_up", inputs, "out", shape, self._grid(low, shape[-1]))

    def weight_gradient(self, low: mx.array, x: mx.array) -> mx.array:
        shape, grid = (self._blocks(low), self._rank, x.shape[-1]), self._grid(low, x.shape[-1])
        partials = self._launch("weight_gradient", {"low": low, "x": x}, "partials", shape, grid)
        return mx.sum(partials, 0, stream=self._context.stream)

    def _blocks(self, low: mx.array) -> int:
        return -(-low.size // (self._rank * _BLOCK_ROWS))

    def _grid(self, low: mx.array, columns: int) -> launch.Grid:
        return launch.split_grid(self._blocks(low), -(-columns // (_THREADS * _WIDTH)), _THREADS)

    def _launch(
        self, entry: str, inputs: dict[str, mx.array], output: str, shape: Shape, grid: launch.Grid
    ) -> mx.array:
        key = entry, tuple(inputs), output, self._dtype, self._rank
        return launch.kernel(self._context.backend, _program, *key)(
            inputs=[*inputs.values(), self._settings],
            output_shapes=[shape],
            output_dtypes=[self._dtype if output == "out" else mx.float32],
            grid=grid,
            threadgroup=(_THREADS, 1, 1),
            stream=self._context.stream,
        )[0]
