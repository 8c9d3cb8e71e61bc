"""Layers of experts whose results are known."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_ops.families.check import Call, Check, Example, normal, offset
from mlx_ops.families.experts import layers, oracle
from mlx_ops.families.experts.layers import SWIGLU, Sizes
from mlx_ops.families.lora.checks import has_kernels
from mlx_ops.measure.accuracy import Floats
from mlx_ops.ops.experts.layer import Layer, Projection
from mlx_ops.ops.matmul.weight import Quantization
from mlx_ops.runtime.backends import backend as backend_in_force

ADAPTERS = ("lora_a", "lora_b")
_KEYS = ("out", "x", "scores", *((n, part) for n in range(3) for part in ADAPTERS))


def _listed(
    layer: Callable[..., mx.array], indices: mx.array, projections: list[Projection]
) -> Callable[..., list[mx.array]]:
    run = layers.with_gradients(layer, projections, ADAPTERS)
    arrays = [each.arrays for each in projections]
    return lambda scores, g, x: list(run(g, x, indices, scores, arrays).values())


def _check(name: str, quantization: Quantization | None) -> Check:
    sizes = Sizes(5, 2, 192, 128)
    indices = layers.random_choices(150, sizes, skew=1.0)
    projections = layers.random_projections(sizes, mx.bfloat16, quantization, rank=8)
    inputs = [normal(shape, mx.bfloat16, 1.0) for shape in ((150, 2), (150, 192), (150, 192))]

    def true(scores: Floats, g: Floats, x: Floats) -> list[Floats]:
        found = oracle.experts(g, x, np.array(indices), scores, projections, SWIGLU)
        return [found[key] for key in _KEYS]

    # On CUDA, MLX's own product for quantized experts takes minutes to compile.
    floats = [
        Projection(
            {part: p.arrays[part] for part in ADAPTERS} | {"weight": p.weight.dequantized()},
            scale=p.scale,
        )
        for p in projections
    ]
    ours, stock = (
        _listed(layers.ours, indices, projections),
        _listed(layers.builtin, indices, floats),
    )
    # As in stock, the results between the products are rounded too.
    return Check(name, inputs, ours, stock, true, tolerance=2**-6)


def checks(backend: str) -> Iterator[Check]:
    if has_kernels(backend):
        if mx.default_device().type == mx.gpu:  # The emulator's CPU has no product for these.
            yield _check("experts", None)
        yield _check("experts, 4 bits", Quantization(64, 4, "affine"))


_CHOICES = np.array([[0, 1], [1, 1], [1, 0], [0, 0]] * 2)


def _example(x: mx.array, y: mx.array) -> mx.array:
    a = {"x": x, "indices": mx.array(_CHOICES, mx.int32), "scores": y[:, :2]}
    weights = [w.reshape(2, 4, 4) / 2 for w in (y, y[::-1], x)]
    if has_kernels(backend_in_force()):
        return layers.ours(
            x, a["indices"], a["scores"], [Projection({"weight": w}) for w in weights]
        )
    a |= dict(zip(("gate_weight", "up_weight", "down_weight"), weights, strict=True))
    return Layer(SWIGLU, (None,) * 3, (1.0,) * 3).definition(a)


def _true_example(x: Floats, y: Floats) -> Any:
    gate, up, down = (w.reshape(2, 4, 4)[_CHOICES] / 2 for w in (y, y[::-1], x))
    halves = (np.einsum("tchd,td->tch", w, x) for w in (gate, up))
    return np.einsum("tcdh,tch,tc->td", down, oracle.activate(SWIGLU, *halves), y[:, :2])


EXAMPLES = {"experts": Example(_example, _true_example)}


def awkward_calls() -> Iterator[Call]:
    """Odd sizes and offsets, with experts that get no token."""
    for sizes, quantization, rank in (
        (Sizes(40, 3, 37, 75), None, 3),
        (Sizes(3, 2, 96, 160), Quantization(32, 3, "affine"), 24),
    ):
        projections = layers.random_projections(sizes, mx.bfloat16, quantization, rank)
        x = offset((67, sizes.width), mx.bfloat16, 1)
        call = _listed(layers.ours, layers.random_choices(67, sizes, skew=3.0), projections)
        yield call, (offset((67, sizes.choices), mx.bfloat16, 1), x, x)
