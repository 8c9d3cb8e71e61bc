"""Calls of the LoRA update whose results are known."""

from collections.abc import Iterator

import mlx.core as mx

from mlx_ops.families.check import Call, Check, Example, listed, normal, offset
from mlx_ops.families.stock import with_backward
from mlx_ops.measure.accuracy import Floats
from mlx_ops.ops.lora import decode, linear
from mlx_ops.ops.lora.layer import ONLY_UPDATE, Layer
from mlx_ops.ops.matmul.product import units_for

SCALE = 2.0


def ours(y: mx.array, a: mx.array, b: mx.array, x: mx.array) -> mx.array:
    """The update as a patched layer makes it: by the kernels, wherever there are any."""
    found = linear.adapted({"x": x}, [(Layer(ONLY_UPDATE, SCALE), [y, a, b])])
    return found[0] if found else builtin(y, a, b, x)


def decoded(y: mx.array, a: mx.array, b: mx.array, x: mx.array) -> mx.array:
    """The update as a patched layer makes it in a decode step."""
    return (decode.update(x, y, a, b, SCALE) or [builtin(y, a, b, x)])[0]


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
    few = [inputs[1][:3], *inputs[2:4], inputs[4][:3]]
    yield Check(
        "LoRA in decoding", few, listed(decoded), listed(builtin), lambda *a: true(a[0], *a)[:1]
    )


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
        yield decoded, (y[:3], *weights, x[:3])
