"""`y + scale * x @ a @ b` for a small rank. Its kernels are in `kernels/lora/low_rank.h`.

LoRA's weights are float32. So MLX's matmuls need float32 copies of `x`, of the update and of both
gradients, where these kernels read and write the model's own type.
"""

import mlx.core as mx

from mlx_ops.ops.lora import launch_configs as configs
from mlx_ops.ops.lora.launch_configs import Product
from mlx_ops.runtime import launch
from mlx_ops.runtime.autodiff import Pullback, differentiable, one_by_one
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import SIMD, Arrays, Function, Grid, Named, Outputs, Settings, pieces
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct

LARGEST_RANK = 16


def suits(context: Context, y: mx.array, x: mx.array, a: mx.array, b: mx.array) -> bool:
    """Whether the kernels take these arguments of `add_low_rank`."""
    return (
        context.has_kernels(x.dtype)
        and configs.units_for(context.backend) is not None
        and (y.dtype, a.dtype, b.dtype) == (x.dtype, mx.float32, mx.float32)
        and a.ndim == 2
        and 0 < a.shape[1] <= LARGEST_RANK
        and 1 < x.ndim <= launch.MAX_RANK
        and (x.shape[-1], b.shape) == (a.shape[0], (a.shape[1], y.shape[-1]))
        and x.shape[:-1] == y.shape[:-1]
        and all(0 < n < launch.LARGE_ARRAY for n in (x.shape[-1], y.shape[-1]))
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

    Here both weights have the shape (rank, columns), so that their rows suit wide loads.
    """
    scaled, plain = (Products(context, dtype, rank, factor) for factor in (scale, 1.0))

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


class Products:
    """Launches the three kernels, which multiply their products by `scale`."""

    def __init__(self, context: Context, dtype: mx.Dtype, rank: int, scale: float) -> None:
        self._context, self._dtype, self._rank = context, dtype, rank
        self._settings = Settings(scale=scale)
        self._kernels: dict[Product, Kernel] = {}
        self._tilings: dict[Product, configs.Tiling] = {}
        units, padded = configs.units_for(context.backend), configs.padded_rank(rank)
        assert units is not None
        self._simdgroup_rows = units.rows
        for product in configs.TUNABLES:
            tiling = self._tilings[product] = configs.tiling_for(
                context, units, product, padded, dtype
            )
            words = configs.memory_words(units, product, tiling, padded, dtype.size)
            choices = {name.upper(): value for name, value in tiling._asdict().items()}
            choices |= {"RANK": rank, "PADDED_RANK": padded, "MEMORY_WORDS": words}
            self._kernels[product] = Kernel(
                f"lora_{product}",
                (units.header, configs.FILE),
                struct("Config", {"T": TYPE_NAMES[dtype]}, choices),
                f"ops::{product}<ops::Config>(args, place, memory);\n",
                shapes=("low", "weight") if product == "project_up" else ("x",),
                optional=("x",),
                contiguous=True,
                memory_words=words,
                threads=tiling.simdgroups * SIMD,
                resident_groups=1,
            )

    def project_down(self, x: mx.array, weight: mx.array) -> mx.array:
        groups = pieces(x.size // x.shape[-1], self._simdgroup_rows)
        grid = launch.linear_grid(groups, self._kernels["project_down"].threads)
        outputs = {"low": ((*x.shape[:-1], self._rank), mx.float32)}
        return self._launch("project_down", {"x": x, "weight": weight}, outputs, grid)["low"]

    def project_up(self, x: mx.array | None, low: mx.array, weight: mx.array) -> mx.array:
        tiling, columns = self._tilings["project_up"], weight.shape[1]
        tiles = pieces(low.size // self._rank, tiling.simdgroups * self._simdgroup_rows)
        grid = launch.split_grid(tiles, pieces(columns, tiling.block), tiling.simdgroups * SIMD)
        inputs = {"low": low, "weight": weight} | ({} if x is None else {"x": x})
        outputs = {"out": ((*low.shape[:-1], columns), self._dtype)}
        return self._launch("project_up", inputs, outputs, grid)["out"]

    def weight_gradient(self, low: mx.array, x: mx.array) -> mx.array:
        tiling, columns = self._tilings["weight_gradient"], x.shape[-1]
        splits = pieces(low.size // self._rank, tiling.block * tiling.split_blocks)
        tiles = pieces(columns, tiling.simdgroups * self._simdgroup_rows)
        grid = launch.split_grid(splits, tiles, tiling.simdgroups * SIMD)
        outputs = {"partials": ((splits, self._rank, columns), mx.float32)}
        results = self._launch("weight_gradient", {"low": low, "x": x}, outputs, grid)
        return mx.sum(results["partials"], 0, stream=self._context.stream)

    def _launch(self, product: Product, inputs: Named, outputs: Outputs, grid: Grid) -> Named:
        kernel = self._kernels[product]
        return launch.launch(self._context, kernel, inputs, outputs, grid, self._settings)
