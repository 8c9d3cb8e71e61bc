"""The products in which one size is an adapter's rank.

They are bound by memory. Each makes one pass over its large array, in that array's own type, while
the small factors stay in float32.
"""

from collections.abc import Sequence

import mlx.core as mx

from mlx_ops.ops.grouped.activation import Activation
from mlx_ops.ops.grouped.product import WHOLE_SUM, Epilogue, Product
from mlx_ops.ops.grouped.terms import Factor, Term
from mlx_ops.ops.lora.launch_configs import Kind, tiling_for
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.device import gpu_cores
from mlx_ops.runtime.launch import Named, pieces

LEAST_SPAN = 256  # the fewest terms for which a partial sum is worth its memory


def narrow_product(
    context: Context,
    kind: Kind,
    terms: Sequence[Term],
    rank: int,
    offsets: mx.array | None = None,
    transpose: bool = False,
    parts: int = 1,
) -> mx.array:
    """The float32 sum of terms whose right factors are precise and `rank` wide.

    `offsets` is as in `Product`. The result has a first axis, for the `parts` into which its
    columns are cut, or for the groups if it is a sum over each one's rows.
    """
    left = terms[0][0]
    (rows, depth), dtype = left.shape, left.weight.arrays["weight"].dtype
    product = Product(context, dtype, (rows, rank), terms, offsets)
    tiling = tiling_for(context, kind, rank, dtype)
    column_tiles = pieces(rank, tiling.columns)
    tiling = tiling._replace(columns=pieces(rank, 8 * column_tiles) * 8)

    # There are seldom enough tiles to fill the GPU, so the sum is split.
    tiles = pieces(rows, tiling.rows(product.units)) * column_tiles
    splits = max(gpu_cores() * tiling.resident // tiles, 1) if offsets is None else 1
    span = max(pieces(depth, 64 * splits) * 64, LEAST_SPAN) if splits > 1 else WHOLE_SUM
    results = product.stored(f"lora_{kind}", tiling, mx.float32, transpose, span, parts)
    with mx.stream(context.stream):
        if offsets is not None and left.flipped:
            return results.squeeze(1)
        return results.squeeze(0) if len(results) == 1 else results.sum(0)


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
    term = Factor(b, flipped=True, scale=scale), Factor(a, scale=1.0)
    tiling = tiling_for(context, "project_up", len(b), weight.dtype)
    outputs = {"out": ((pieces(columns, tiling.columns), rows), mx.float32)}
    partials = Product(context, weight.dtype, (rows, columns), [term]).run(
        "lora_norms",
        tiling,
        Epilogue("SumSquares", 1, loads_early=True),
        {"addend": weight},
        outputs,
    )
    return mx.sum(partials["out"], 0, stream=context.stream)
