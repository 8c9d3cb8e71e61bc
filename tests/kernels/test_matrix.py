"""The GEMM library of `kernels/matrix/`, through a matmul that uses each part of it."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.measure.accuracy import exact
from mlx_ops.runtime import matrix
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import launch, linear_grid
from mlx_ops.runtime.program import TYPE_NAMES, Kernel
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.kernels

# One threadgroup makes all of the product. No size fills its tiles, and the sum takes three blocks.
N, BLOCK, DEPTH, COLUMNS = 80, 32, 88, 72

BODY = """
using namespace ops;
enum {{ THREADS = 256, M = 64 * LANE_ROWS, N = {N}, K = {BLOCK} }};
const StagedTiles<SharedTile<{A}, {a_shape}, THREADS>, {stages}> a_tiles = {{memory}};
const StagedTiles<SharedTile<{B}, {b_shape}, THREADS>, {stages}> b_tiles = {{a_tiles.end()}};
const auto left = row_major(args.a, args.a_shape.sizes[0], args.a_shape.sizes[1]);
const auto right = row_major(args.b, args.b_shape.sizes[0], args.b_shape.sizes[1]);
auto pipeline = make_pipeline<{stages}>(
    both(copy_loader(a_tiles, {a_matrix}, {a_walk}(K)),
         {b_loader}(b_tiles, {b_matrix}, {b_walk}(K))),
    EveryBlock{{{{0, ceil_div({depth}, K)}}}}, place);
Accumulator<N> total;
total.clear();
for (pipeline.begin(); pipeline.wait(); pipeline.advance()) {{
  multiply_add(total, {a_view}(a_tiles.at(pipeline.stage)),
               {b_view}(b_tiles.at(pipeline.stage)), place);
  pipeline.prefetch();
  finish_products(total);
}}
store_fragments(total, row_major(args.c, {rows}, {columns}), 0, place);
"""
QUANTIZED = """quantized<{bits}, 32>(right, row_major(args.scales, right.rows, {groups}),
                                     row_major(args.biases, right.rows, {groups}), 32 * {groups})"""


@pytest.fixture(params=["float32", "half", "mixed", "half, on other NVIDIA GPUs"])
def types(request, backend):
    """The matrix units, and the types of the two operands."""
    if "NVIDIA" in request.param:
        if mlx_ops.backend() != "cuda":
            pytest.skip("needs an NVIDIA GPU")
        return matrix.MMA, mx.float16, mx.float16
    a, b = {"float32": [mx.float32] * 2, "half": [mx.bfloat16] * 2}.get(
        request.param, [mx.float16, mx.float32]
    )
    return matrix.units_for(mlx_ops.backend(), b), a, b


def check_matmul(types, flip_a=False, flip_b=False, stages=2, gather=False, bits=0):
    """An operand that is transposed is stored transposed."""
    units, a_type, b_type = types
    rows, depth, columns = (8 * units.rows - 3, *((96, 64) if bits else (DEPTH, COLUMNS)))
    width = 96 if bits else N
    if units == matrix.SIMDGROUP_MATRIX and b_type == mx.float32:
        stages = 1  # Two would not fit in 32 KB.
    a = normal((depth, rows) if flip_a else (rows, depth), a_type)
    b = normal((columns, depth) if flip_b else (depth, columns), b_type, seed=1)
    inputs, a_matrix, b_matrix = {"a": a, "b": b}, "left", "right"
    if gather:
        inputs["indices"] = mx.array(np.random.default_rng(0).integers(0, len(a), len(a)))
        a, a_matrix = a[inputs["indices"]], "gathered(left, args.indices, left.rows)"
    if bits:
        b_matrix = QUANTIZED.format(bits=bits, groups=b.shape[1] // 32)
        codes, scales, biases = mx.quantize(b, 32, bits)
        inputs |= {"b": codes, "scales": scales, "biases": biases}
        b = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), 32, bits)
    tiles = [(8 * units.rows, BLOCK), (BLOCK, width)]
    tiles = [
        tile[::-1] if flip else tile for tile, flip in zip(tiles, (flip_a, flip_b), strict=True)
    ]
    body = BODY.format(
        N=width,
        BLOCK=BLOCK,
        A=TYPE_NAMES[a_type],
        B=TYPE_NAMES[b_type],
        a_shape="K, M" if flip_a else "M, K",
        b_shape="N, K" if flip_b else "K, N",
        a_walk="down_the_rows" if flip_a else "along_the_columns",
        b_walk="along_the_columns" if flip_b else "down_the_rows",
        a_view="transposed" * flip_a,
        b_view="transposed" * flip_b,
        a_matrix=a_matrix,
        b_matrix=b_matrix,
        b_loader="dequantizing_loader" if bits else "copy_loader",
        stages=stages,
        rows=rows,
        depth=depth,
        columns=columns,
    )
    words = sum(units.shared_words(*t, d.size) for t, d in zip(tiles, types[1:], strict=True))
    files = (units.header, "matrix/dequantize.h", "matrix/pipeline.h", "matrix/store.h")
    kernel = Kernel("matmul", files, "", body, shapes=("a", "b"), memory_words=stages * words)
    outputs = {"c": ((rows, columns), mx.float32)}
    got = launch(context_of(None), kernel, inputs, outputs, linear_grid(1, 256))["c"]
    left, right = exact(a.T if flip_a else a), exact(b.T if flip_b else b)
    # A dequantized element is rounded to its tile's type.
    error = mx.finfo(b_type).eps if bits else 0
    size = np.abs(left) @ np.abs(right)
    assert_close(got, left @ right, atol=1e-6 * size + 2 * error * np.sqrt(left**2 @ right**2))


@pytest.mark.parametrize("flip_a", [False, True], ids=["a", "a.T"])
@pytest.mark.parametrize("flip_b", [False, True], ids=["b", "b.T"])
def test_either_operand_may_be_transposed(types, flip_a, flip_b):
    check_matmul(types, flip_a, flip_b, stages=1 + flip_b)


@pytest.mark.parametrize(("flip", "bits"), [(False, 3), (True, 4)], ids=["a x b", "a.T x b.T"])
def test_gathered_rows_times_a_quantized_matrix(types, flip, bits):
    check_matmul(types, flip, flip, gather=True, bits=bits)
