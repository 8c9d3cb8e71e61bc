"""Calls of the LoRA update whose results are known."""

from collections.abc import Iterator

import mlx.core as mx

from mlx_ops.families.check import Call, Check, Example, normal, offset
from mlx_ops.families.oracle import Floats
from mlx_ops.families.stock import with_backward
from mlx_ops.ops.lora import low_rank
from mlx_ops.ops.matmul.product import units_for
from mlx_ops.runtime.backends import context_of

SCALE = 2.0


def ours(y: mx.array, a: mx.array, b: mx.array, x: mx.array) -> mx.array:
    """The update as a patched layer makes it: by the kernels, wherever there are any."""
    if low_rank.supports(context := context_of(None), x, a, b):
        return low_rank.project_up(context, y, low_rank.product(context, x, a), b, SCALE)
    return builtin(y, a, b, x)


def builtin(y: mx.array, a: mx.array, b: mx.array, x: mx.array) -> mx.array:
    """mlx-lm's formula."""
    return y + (SCALE * (x @ a @ b)).astype(x.dtype)


def true(g: Floats, y: Floats, a: Floats, b: Floats, x: Floats) -> list[Floats]:
    """The result and its four gradients."""
    low, dlow = SCALE * x @ a, SCALE * g @ b.T
    return [y + low @ b, g, x.T @ dlow, low.T @ g, dlow @ a.T]


def has_kernels(backend: str) -> bool:
    return backend != "reference" and units_for(backend, mx.float32) is not None


def checks(backend: str) -> Iterator[Check]:
    if not has_kernels(backend):
        return
    inputs = [normal((300, 640), mx.bfloat16) for _ in "gy"]
    inputs += [normal(shape, mx.float32, 0.1) for shape in ((1028, 8), (8, 640))]
    inputs += [normal((300, 1028), mx.bfloat16)]
    yield Check("LoRA update", inputs, with_backward(ours, 4), with_backward(builtin, 4), true)


EXAMPLES = {
    "LoRA update": Example(
        lambda x, y: ours(y, y[:2].T / 4, x[:2] / 4, x),
        lambda x, y: y + SCALE * x @ y[:2].T @ x[:2] / 16,
    )
}


def awkward_calls() -> Iterator[Call]:
    """Odd offsets, with a last tile and a last block that are not full."""
    for rank, by, columns in ((3, 1, 36), (16, 1, 36), (8, 0, 72), (100, 0, 72)):
        y, x = (offset((267, n), mx.bfloat16, by) for n in (480 + columns, columns))
        weights = normal((columns, rank)), normal((rank, y.shape[1]))
        yield with_backward(ours, 4), (y, y, *weights, x)
