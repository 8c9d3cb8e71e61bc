"""Calls of the linear losses whose results are known."""

from collections.abc import Iterator

import mlx.core as mx

import mlx_ops
from mlx_ops.families import oracle, stock
from mlx_ops.families.check import Call, Check, Example, normal
from mlx_ops.families.losses.checks import OPTIONS, TARGETS
from mlx_ops.families.stock import with_backward
from mlx_ops.measure.accuracy import Floats, exact
from mlx_ops.ops.linear_losses import launch_configs


def checks(backend: str) -> Iterator[Check]:
    rows, two_tiles = 256, min(launch_configs.TILE_ELEMENTS >> 7, 70000)
    classes = 5000 if backend == "reference" else two_tiles
    targets = mx.random.randint(0, classes, (rows,))

    def true(g: Floats, hidden: Floats, head: Floats) -> list[Floats]:
        loss, derivative = oracle.cross_entropy(hidden @ head.T, exact(targets))
        return [loss, (derivative @ head) * g[:, None]]

    yield Check(
        "linear_cross_entropy",
        [normal(shape, mx.float32, 1.0) for shape in ((rows,), (rows, 8), (classes, 8))],
        with_backward(lambda h, w: mlx_ops.linear_cross_entropy(h, w, targets, training=True)),
        with_backward(lambda h, w: stock.cross_entropy(h @ w.T, targets)),
        true,
        5e-3,  # a CUDA matmul keeps 10 bits by default
    )


EXAMPLES = {
    "linear_cross_entropy": Example(
        lambda x, y: mlx_ops.linear_cross_entropy(x, y, mx.array(TARGETS), **OPTIONS),
        lambda x, y: oracle.cross_entropy(x @ y.T, TARGETS, **OPTIONS)[0],
    ),
    "linear_cross_entropy, training": Example(
        lambda x, y: mlx_ops.linear_cross_entropy(
            x, y, mx.array(TARGETS), reduction="sum", training=True, **OPTIONS
        ),
        lambda x, y: oracle.cross_entropy(x @ y.T, TARGETS, **OPTIONS)[0].sum(),
    ),
    "linear_logprobs": Example(
        lambda x, y: sum(
            mlx_ops.linear_logprobs(x, y, mx.array(TARGETS), return_entropy=True, training=True)
        ),
        lambda x, y: oracle.entropy(x @ y.T)[0] - oracle.cross_entropy(x @ y.T, TARGETS)[0],
    ),
    "linear_divergence": Example(
        lambda x, y: mlx_ops.linear_divergence(x, y, y, x, kind="js", training=True),
        lambda x, y: oracle.divergence(x @ y.T, y @ x.T, "js")[0],
    ),
}


def awkward_calls() -> Iterator[Call]:
    """There are none, since the kernels see only the fresh results of matmuls."""
    return iter(())
