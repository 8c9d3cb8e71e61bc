"""The products in which one size is an adapter's rank.

They are bound by memory. Each makes one pass over its large array, in that array's own type, while
the small factors stay in float32.
"""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_ops.ops.lora.launch_configs import Kind, tiling_for
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.product import WHOLE_SUM, Epilogue, Product
from mlx_ops.ops.matmul.terms import Factor, Term
from mlx_ops.runtime import launch
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.device import gpu_cores
from mlx_ops.runtime.launch import Arrays, Named, Shape, ceil_div, settings_of
from mlx_ops.runtime.program import Kernel

_THREADS = 128
MIN_SPAN = 256  # the fewest terms for which a partial sum is worth its memory


def narrow_product(
    context: Context,
    kind: Kind,
    terms: Sequence[Term],
    rank: int,
    shape: Shape,
    offsets: mx.array | None = None,
    transpose: bool = False,
) -> Arrays:
    """The float32 sum of terms whose right factors are precise and `rank` wide.

    There is a result of this shape for each of the arrays side by side in a right factor. `offsets`
    is as in `Product`.
    """
    left, parts = terms[0][0], 1 + len(terms[0][1].beside)
    (rows, depth), dtype = left.shape, left.weight.arrays["weight"].dtype
    product = Product(context, dtype, (rows, rank), terms, offsets)
    tiling = tiling_for(context, kind, rank, dtype)
    column_tiles = ceil_div(rank, tiling.columns)
    tiling = tiling._replace(columns=ceil_div(rank, 8 * column_tiles) * 8)

    # There are seldom enough tiles to fill the GPU, so the sum is split.
    tiles = ceil_div(rows, tiling.rows(product.units)) * column_tiles
    splits = max(gpu_cores() * tiling.resident // tiles, 1) if offsets is None else 1
    span = max(ceil_div(depth, 64 * splits) * 64, MIN_SPAN) if splits > 1 else WHOLE_SUM
    is_whole = depth <= span and parts == 1
    out = shape if is_whole else (ceil_div(depth, span), parts, math.prod(shape)), mx.float32
    results = product.stored(f"lora_{kind}", tiling, out, transpose, span, parts)
    return [results] if is_whole else sum_partials(context, results, shape)


def sum_partials(context: Context, partials: mx.array, shape: Shape) -> Arrays:
    """The sum over the first axis, cut into arrays of this shape.

    MLX's sum and the views after it would take the host several times as long.
    """
    size = math.prod(shape)
    width = 4 if size % 4 == 0 else 1
    names = [f"out{k}" for k in range(partials.size // len(partials) // size)]
    body = (
        f"const decltype(args.out0) outputs[] = {{{', '.join(f'args.{n}' for n in names)}}};\n"
        f"ops::sum_partials<{int(width > 1)}>(args, place, outputs);\n"
    )
    results = launch.launch(
        context,
        Kernel("lora_sum_partials", ("lora/sums.h",), "", body),
        {"partials": partials},
        dict.fromkeys(names, (shape, mx.float32)),
        launch.linear_grid(ceil_div(size, width * _THREADS), _THREADS),
        settings_of(size=size, splits=len(partials)),
    )
    return list(results.values())


def project_up(context: Context, term: Term, like: mx.array, **inputs: mx.array) -> mx.array:
    """`Product.plus` for two precise factors or none, with the shape and type of `like`."""
    size = like.size // like.shape[-1], like.shape[-1]
    product = Product(context, like.dtype, size, [term] if term else [])
    tiling = tiling_for(context, "project_up", term[0].shape[1] if term else 0, like.dtype)
    return product.plus("lora_project_up", tiling, inputs, like.shape)


def activation_gradients(
    context: Context,
    term: Term,
    activation: Activation,
    addend: mx.array,
    gate: mx.array,
    up: mx.array,
) -> Named:
    """As `Activation.gradients`, where that of `hidden` is what `project_up` would give."""
    rows, rank = term[0].shape
    product = Product(context, gate.dtype, (rows, gate.shape[-1]), [term])
    tiling = tiling_for(context, "activation_gradient", rank, gate.dtype)
    inputs = {"addend": addend, "gate": gate, "up": up}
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
    return sum_partials(context, partials["out"], (rows,))[0]
