"""Products with a quantized weight that is dequantized first."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_ops.families.experts.oracle import floats_of
from mlx_ops.families.quantized.checks import FORMATS, as_weight
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.matmul.weight import Quantization
from mlx_ops.ops.quantized import launch_configs, matmul
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.tuned import KERNEL, trying
from tests.helpers import assert_close, assert_sums_close, normal, pull

pytestmark = pytest.mark.kernels

CASES = [(each, mx.bfloat16) for each in FORMATS.values()]
CASES += [(Quantization(32, 1, "affine"), mx.float16), (Quantization(128, 4, "affine"), mx.float32)]
CASES += [(FORMATS["nvfp4"], mx.float32)]


def weight_of(quantization, dtype, shape=(37, 384)):
    """Its rows differ in size, so that the scales cover much of their range."""
    sizes = mx.array(np.geomspace(1e-2, 30, shape[0]), mx.float32)[:, None]
    with mx.stream(mx.cpu):
        return as_weight((normal(shape) * sizes).astype(dtype), quantization)


@pytest.mark.parametrize(("quantization", "dtype"), CASES, ids=str)
def test_each_element_is_rounded_once(backend, quantization, dtype):
    want = floats_of(weight := weight_of(quantization, dtype))
    got = matmul.dequantize(context_of(None), weight, dtype)
    assert got.dtype == dtype
    assert_close(got, want, atol=1e-6 * np.abs(want).max(1, keepdims=True))


@pytest.mark.parametrize("transpose", [True, False])
def test_the_product_and_its_gradient(backend, transpose):
    floats = floats_of(weight := weight_of(FORMATS["4 bits"], mx.float32))
    floats = floats.T if transpose else floats
    x, g = (normal((2, 5, size)) for size in floats.shape)
    y, dx = pull(lambda x: matmul.matmul(context_of(None), x, weight, transpose), [x], g)
    assert_sums_close(y, exact(x) @ floats)
    assert_sums_close(dx, exact(g) @ floats.T)


def test_scales_and_biases_have_gradients(backend):
    weight = weight_of(FORMATS["4 bits"], mx.float32)
    x, g = normal((5, 384)), normal((5, 37))

    def with_parts(scales, biases):
        return weight._replace(arrays=weight.arrays | {"scales": scales, "biases": biases})

    scales, biases = weight.arrays["scales"], weight.arrays["biases"]
    _, *got = pull(
        lambda *a: matmul.matmul(context_of(None), x, with_parts(*a)), [scales, biases], g
    )
    codes = floats_of(with_parts(mx.ones_like(scales), mx.zeros_like(biases)))
    for gradient, factor in zip(got, (codes, 1), strict=True):
        assert_sums_close(gradient, (exact(g).T @ exact(x) * factor).reshape(37, 6, 64).sum(-1))


def test_a_mac_keeps_the_product_until_tuning_says_otherwise(backend):
    context, weight = context_of(None), weight_of(FORMATS["4 bits"], mx.bfloat16)

    def ours():
        return [matmul.dequantizes_first(context, weight, mx.bfloat16, n) for n in (1, 300, 3000)]

    assert ours() == [False, *[context.backend == "cuda"] * 2]
    with trying({launch_configs.ROUTE.key(mx.bfloat16): {"from 2048 rows": KERNEL}}):
        assert ours() == [False, context.backend == "cuda", True]
    assert not matmul.dequantizes_first(context, weight, mx.float16, 3000)
