"""Products with a quantized weight whose results are known."""

from collections.abc import Iterator
from functools import cache, partial

import mlx.core as mx

from mlx_ops.families.check import Call, Check, Example, normal, offset
from mlx_ops.families.experts.oracle import floats_of
from mlx_ops.families.lora.checks import has_kernels
from mlx_ops.families.stock import with_backward
from mlx_ops.measure.accuracy import Floats
from mlx_ops.ops.matmul.weight import Quantization, Weight
from mlx_ops.ops.quantized import matmul
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import Shape

FORMATS = {
    **{f"{bits} bits": Quantization(64, bits, "affine") for bits in (2, 3, 4, 5, 6, 8)},
    "mxfp4": Quantization(32, 4, "mxfp4"),
    "nvfp4": Quantization(16, 4, "nvfp4"),
    "mxfp8": Quantization(32, 8, "mxfp8"),
}


def as_weight(floats: mx.array, quantization: Quantization | None) -> Weight:
    if quantization is None:
        return Weight({"weight": floats})
    parts = zip(("weight", "scales", "biases"), mx.quantize(floats, *quantization), strict=False)
    return Weight(dict(parts), quantization)


def random_weight(shape: Shape, dtype: mx.Dtype, quantization: Quantization | None) -> Weight:
    """A weight whose product with an input has about the size of that input."""
    return as_weight(mx.random.normal(shape, dtype, scale=shape[-1] ** -0.5), quantization)


def ours(weight: Weight, x: mx.array) -> mx.array:
    """The product by dequantizing first, with our kernel wherever there is one."""
    if matmul.can_dequantize(context := context_of(None), weight, x.dtype):
        return matmul.matmul(context, x, weight)
    return dequantizing(weight, x)


def dequantizing(weight: Weight, x: mx.array) -> mx.array:
    """The product in stock MLX. On CUDA, its own for quantized weights takes minutes to compile."""
    return x @ weight.dequantized().T


def builtin(weight: Weight, x: mx.array) -> mx.array:
    return matmul.builtin(x, weight)


def true(weight: Weight, g: Floats, x: Floats) -> list[Floats]:
    floats = floats_of(weight)
    return [x @ floats.T, g @ floats]


def checks(backend: str) -> Iterator[Check]:
    if has_kernels(backend):
        weight = random_weight((200, 320), mx.bfloat16, FORMATS["4 bits"])
        inputs = [normal((70, size), mx.bfloat16) for size in weight.shape]
        one, other = (with_backward(partial(side, weight)) for side in (ours, dequantizing))
        # As in stock, the dequantized weight is rounded too.
        yield Check("quantized matmul", inputs, one, other, partial(true, weight), tolerance=2**-7)


@cache
def _example_weight() -> Weight:
    with mx.stream(mx.cpu):
        weight = as_weight(
            mx.sin(mx.arange(128.0)).reshape(4, 32) / 4, Quantization(32, 4, "affine")
        )
        mx.eval(weight.arrays)
    return weight


EXAMPLES = {
    "quantized matmul": Example(
        lambda x, y: ours(_example_weight(), mx.tile(x * y, (1, 8))),
        lambda x, y: (x * y) @ floats_of(_example_weight()).reshape(4, 8, 4).sum(1).T,
    )
}


def awkward_calls() -> Iterator[Call]:
    """Weights that start at an odd row, and fill no tile."""
    for name in ("3 bits", "nvfp4", "mxfp8"):
        whole = random_weight((22, 320), mx.bfloat16, FORMATS[name])
        weight = whole._replace(arrays={part: array[1:] for part, array in whole.arrays.items()})
        yield partial(ours, weight), (offset((5, 320), mx.bfloat16, 1),)
