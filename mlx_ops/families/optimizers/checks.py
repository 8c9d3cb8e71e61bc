"""Steps of Adam whose results are known."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.optimizers
import numpy as np

from mlx_ops.families.check import Call, Check, Example, normal, offset
from mlx_ops.measure.accuracy import Floats
from mlx_ops.ops.optimizers.adam import AdamW
from mlx_ops.runtime.launch import Arrays

RATE = 0.5


def stepped(kind: type, weight: mx.array, *gradients: mx.array, **options: Any) -> Arrays:
    """The weight after a step of a new optimizer for each gradient."""
    optimizer, parameters = kind(RATE, **options), {"weight": weight}
    for gradient in gradients:
        parameters = optimizer.apply_gradients({"weight": gradient}, parameters)
    return [parameters["weight"]]


def true(
    weight: Floats,
    *gradients: Floats,
    rate: float = RATE,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    bias_correction: bool = False,
) -> list[Floats]:
    m, v = np.zeros_like(weight), np.zeros_like(weight)
    for step, gradient in enumerate(gradients, 1):
        m = betas[0] * m + (1 - betas[0]) * gradient
        v = betas[1] * v + (1 - betas[1]) * gradient**2
        first, second = (1 - beta**step if bias_correction else 1 for beta in betas)
        weight = weight * (1 - rate * weight_decay) - rate * m / first / (np.sqrt(v / second) + eps)
    return [weight]


def checks(backend: str) -> Iterator[Check]:
    """Stochastic rounding may move a value by a whole step of its type, in each step."""
    stock = partial(stepped, mlx.optimizers.AdamW)
    for dtype, tolerance in ((mx.float32, None), (mx.bfloat16, 2**-6)):
        inputs = [normal((33, 131), dtype) for _ in range(3)]
        yield Check("AdamW", inputs, partial(stepped, AdamW), stock, true, tolerance)
    gradients = [mx.random.uniform(1, 3, (33, 131), mx.bfloat16) for _ in range(2)]
    ours = partial(stepped, AdamW, state_bits=8)
    yield Check("AdamW, 8 bits", [inputs[0], *gradients], ours, stock, true, 2**-5)


EXAMPLES = {
    "AdamW": Example(
        lambda x, y: stepped(AdamW, x, y, eps=1.0)[0], lambda x, y: true(x, y, eps=1.0)[0]
    )
}


def awkward_calls() -> Iterator[Call]:
    for bits in (None, 8):
        yield partial(stepped, AdamW, state_bits=bits), [offset((2051,), mx.bfloat16, 1)] * 3
