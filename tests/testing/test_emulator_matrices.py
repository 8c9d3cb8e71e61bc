"""The emulator's simdgroup_matrix, under the tiles that MLX itself runs on Apple GPUs.

They place elements by the layout of real hardware, so a product is right only if ours is the same.
"""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_ops.measure.accuracy import exact
from mlx_ops.testing.emulator import Emulator, KernelFault
from tests.helpers import assert_close, normal

PRODUCT = """
using namespace mlx::steel;
typedef BaseMMAFrag<float, 8, 8> Frag;
const short2 at = Frag::get_coord(thread_index_in_simdgroup);
MMATile<float, 2, 3> left;
MMATile<float, 3, 1> right;
MMATile<float, 2, 1> result;
left.load<float, 1, 1>(a + at.y * 24 + at.x, 24);
right.load<float, 1, 1>(b + at.y * 8 + at.x, 8);
result.load<float, 1, 1>(c + at.y * 8 + at.x, 8);
tile_matmad(result, left, right, result);
result.store<float, 1, 1>(product + at.y * 8 + at.x, 8);
float totals[2] = {0, 0};
result.row_reduce<Add>(totals);
if (at.x == 0) sums[at.y] = totals[0], sums[at.y + 8] = totals[1];
"""
ARRAYS = [normal(shape) for shape in ((16, 24), (24, 8), (16, 8))]


@pytest.fixture(scope="module")
def run(emulator, request):
    steel = Emulator(request.config.cache.mkdir("emulator"), Path(__file__).with_name("steel.h"))

    def run(body):
        kernel = steel.metal_kernel(
            name="steel", input_names=["a", "b", "c"], output_names=["product", "sums"], source=body
        )
        outputs = {"output_shapes": [(16, 8), (16,)], "output_dtypes": [mx.float32] * 2}
        return kernel(inputs=ARRAYS, grid=(32, 1, 1), threadgroup=(32, 1, 1), **outputs)

    yield run
    steel.close()


def test_mlxs_tiles_multiply_and_reduce(run):
    a, b, c = map(exact, ARRAYS)
    product, sums = run(PRODUCT)
    assert_close(product, a @ b + c, atol=1e-4)
    assert_close(sums, (a @ b + c).sum(1), atol=1e-4)


def test_another_layout_gives_another_product(run):
    nvidia = (
        "short2{short(thread_index_in_simdgroup % 4 * 2), short(thread_index_in_simdgroup / 4)}"
    )
    body = PRODUCT.replace("Frag::get_coord(thread_index_in_simdgroup)", nvidia)
    a, b, c = map(exact, ARRAYS)
    assert not np.allclose(exact(run(body)[0]), a @ b + c, atol=1)


def test_a_product_by_only_some_lanes_is_caught(run):
    with pytest.raises(KernelFault, match="divergent branches"):
        run(PRODUCT.replace("tile_matmad", "if (at.y < 4) tile_matmad"))
