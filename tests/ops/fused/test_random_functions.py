"""Random functions of all that `fuse` allows."""

import random

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_ops
from tests.helpers import normal
from tests.ops.fused.oracle import assert_fuses


def _rows(name):
    return lambda x, _: getattr(mx, name)(x, -1, keepdims=True)


# Each keeps values of a moderate size, and is smooth but for ties of measure zero.
STEPS = [
    mx.add,
    mx.subtract,
    mx.logaddexp,
    lambda x, y: x * mx.tanh(y),
    lambda x, y: x / (1 + y * y),
    lambda x, y: mx.where(x > 0.1, y, mx.sin(x)),
    lambda x, y: mx.maximum(x, 0.3 * y + 0.1),
    lambda x, y: x * mx.stop_gradient(mx.cos(y)),
    lambda x, y: x + (y > 0.2).astype(x.dtype),
    lambda x, _: mx.sqrt(1 + x**2),
    lambda x, _: nn.silu(x),
    lambda x, _: nn.gelu_approx(x),
    lambda x, _: mlx_ops.softcap(x, 3.0),
    lambda x, _: mx.exp(mx.sin(x.flatten())).reshape(x.shape),
]
REDUCTIONS = [
    *map(_rows, ("mean", "var", "max", "min", "logsumexp")),
    lambda x, _: mx.sin(x.sum(-1) / x.shape[-1])[..., None],
    lambda x, _: mx.softmax(x, -1) * x.shape[-1] ** 0.5,
    lambda x, _: mlx_ops.log_softmax(x),
    lambda x, _: mx.fast.rms_norm(x, None, 0.1),
    lambda x, _: mx.fast.layer_norm(x, None, None, 0.1),
]


def random_case(seed, longest):
    rng = random.Random(seed)
    shape = rng.randint(1, 3), rng.randint(2, 9), rng.choice([5, 8, 24, 100, 256, 777, 2048, 9000])
    shape = *shape[:2], min(shape[2], longest)
    shapes = [shape] + [tuple(rng.choice([1, n]) for n in shape) for _ in range(rng.randint(1, 3))]
    choices = STEPS + REDUCTIONS * rng.randint(0, 2)
    steps = [(rng.choice(choices), rng.random(), rng.random()) for _ in range(rng.randint(3, 8))]

    def function(*arrays):
        values = [*arrays]
        for step, *places in steps:
            x, y = (values[int(place**0.5 * len(values))] for place in places)
            values.append(step(x + 0.7 * arrays[0] if step in REDUCTIONS else x, y))
        return values[-1] + arrays[0], sum(values[1:]) * mx.sigmoid(arrays[0])

    dtypes = [rng.choice([mx.float32, mx.float32, mx.bfloat16, mx.float16]) for _ in shapes]
    return function, *(
        normal(*each, 1, seed + k) for k, each in enumerate(zip(shapes, dtypes, strict=True))
    )


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n >= 10)) for n in range(120)]
)
def test_values_and_gradients(backend, seed):
    # The reference is the function itself, and on a CPU MLX's sums of long rows are inexact.
    longest = 777 if backend == "reference" else 9000
    assert_fuses(*random_case(seed, longest), tolerance=1e-4)
