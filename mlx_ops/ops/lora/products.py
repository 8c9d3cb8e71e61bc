"""The products in which one size is an adapter's rank.

They are bound by memory. Each makes one pass over its large array, in that array's own type, while
the small factors stay in float32. There are three: down to the rank, back up onto an addend, and a
factor's gradient.

The narrow products are split along their sums, to fill the GPU. The kernel that reads one adds up
its few partials as it loads them, and one launch adds up those of all the factors' gradients.
"""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_ops.ops.lora.launch_configs import Kind, tiling_for
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.factors import Factor, Partials, Term
from mlx_ops.ops.matmul.product import WHOLE_SUM, Epilogue, Product
from mlx_ops.runtime import launch
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.device import gpu_cores
from mlx_ops.runtime.launch import Arrays, Named, Shape, ceil_div, settings_of
from mlx_ops.runtime.program import Kernel

_THREADS = 128
MIN_SPAN = 256  # the fewest terms for which a partial sum is worth its memory
MAX_LOADED_PARTIALS = 192  # the most floats that a kernel sums for each row of a left factor


def narrow_product(
    context: Context,
    kind: Kind,
    terms: Sequence[Term],
    rank: int,
    shape: Shape,
    offsets: mx.array | None = None,
    transpose: bool = False,
    matrices: int = 1,
) -> Partials:
    """The float32 sum of terms whose right factors are precise and `rank` wide.

    Its columns are cut into so many `matrices` of this shape. `offsets` is as in `Product`, and
    with it the result is already summed.
    """
    left, depth = terms[0][0], max(term[0].shape[1] for term in terms)
    rows, dtype = left.shape[0], left.weight.arrays["weight"].dtype
    product = Product(context, dtype, (rows, rank), terms, offsets)
    tiling = tiling_for(context, kind, rank, dtype)
    column_tiles = ceil_div(rank, tiling.columns)
    tiling = tiling._replace(columns=ceil_div(rank, 8 * column_tiles) * 8)

    # There are seldom enough tiles to fill the GPU, so the sum is split.
    tiles = ceil_div(rows, tiling.rows(product.units)) * column_tiles
    wanted = max(gpu_cores() * tiling.resident // tiles, 1) if offsets is None else 1
    span = max(ceil_div(depth, 64 * wanted) * 64, MIN_SPAN) if wanted > 1 else WHOLE_SUM
    splits = ceil_div(depth, span)
    out = shape if splits == matrices == 1 else (splits, matrices, math.prod(shape)), mx.float32
    array = product.stored(f"lora_{kind}", tiling, out, transpose, span, matrices)
    return Partials(array, shape, splits, matrices)


def each_matrix(partials: Partials) -> list[Partials]:
    return [partials._replace(matrix=k) for k in range(partials.matrices)]


def summed(context: Context, sums: Sequence[Partials]) -> Arrays:
    """The sums of any number of partials, from at most one launch."""
    jobs = {f"sum{k}": each for k, each in enumerate(sums) if not each.is_summed}
    if not jobs:
        return [each.array for each in sums]
    sizes = {name: math.prod(each.shape) for name, each in jobs.items()}
    is_wide = all(size % 4 == 0 for size in sizes.values())
    body = f"ops::sum_partials<{int(is_wide)}>(place, {', '.join(f'args.{n}' for n in jobs)});\n"
    settings = {name: each.settings() | {"size": sizes[name]} for name, each in jobs.items()}
    results = launch.launch(
        context,
        Kernel("lora_sum_partials", ("lora/sums.h",), "", body, structs=tuple(jobs)),
        {f"{name}_partials": each.array for name, each in jobs.items()},
        {f"{name}_out": (each.shape, mx.float32) for name, each in jobs.items()},
        launch.split_grid(
            len(jobs), ceil_div(max(sizes.values()), _THREADS * 4**is_wide), _THREADS
        ),
        settings_of(**{f"{n}_{key}": x for n in jobs for key, x in settings[n].items()}),
    )
    return [results.get(f"sum{k}_out", each.array) for k, each in enumerate(sums)]


def as_left_factors(context: Context, partials: Partials) -> list[Partials]:
    """Each matrix of a narrow product, for the kernels that take it back up to a layer's width.

    Those kernels sum a few partials as they load them. But every column tile does that again, so
    many partials get a launch of their own.
    """
    matrices = each_matrix(partials)
    if partials.splits * partials.shape[-1] <= MAX_LOADED_PARTIALS:
        return matrices
    return [Partials(array, partials.shape) for array in summed(context, matrices)]


def project_up(context: Context, term: Term, like: mx.array, **inputs: mx.array) -> Named:
    """`Product.plus` for two precise factors or none, with the shape and type of `like`."""
    size = like.size // like.shape[-1], like.shape[-1]
    product = Product(context, like.dtype, size, [term] if term else [])
    tiling = tiling_for(context, "project_up", term[0].shape[1] if term else 0, like.dtype)
    return product.plus("lora_project_up", tiling, inputs, like.shape)


def activation_gradients(
    context: Context, term: Term, activation: Activation, inputs: Named
) -> Named:
    """As `Activation.gradients`, where the gradient of `hidden` is what `project_up` would give."""
    (rows, rank), gate = term[0].shape, inputs["gate"]
    product = Product(context, gate.dtype, (rows, gate.shape[-1]), [term])
    tiling = tiling_for(context, "activation_gradient", rank, gate.dtype)
    return activation.gradients(product, "lora_activation_gradient", tiling, inputs, keeps=True)


def squared_norms(
    context: Context, weight: mx.array, a: mx.array, b: mx.array, scale: float
) -> mx.array:
    """The sum of squares in each row of `weight + scale * (a @ b).T`, which is never stored."""
    rows, columns = weight.shape
    term = Factor(b, transposed=True, scale=scale), Factor(a, scale=1.0)
    tiling = tiling_for(context, "project_up", len(b), weight.dtype)
    outputs = {"out": ((ceil_div(columns, tiling.columns), rows), mx.float32)}
    partials = Product(context, weight.dtype, (rows, columns), [term]).run(
        "lora_norms",
        tiling,
        Epilogue("SumSquares", 1, loads_early=True),
        {"addend": weight},
        outputs,
    )
    return summed(context, [Partials(partials["out"], (rows,), len(partials["out"]))])[0].reshape(
        rows
    )
