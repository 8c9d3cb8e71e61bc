"""The linear losses never hold all the logits, under any transform."""

from functools import partial

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.measure.timing import peak_bytes
from mlx_ops.ops.linear_losses import launch_configs as tiles
from tests.helpers import normal
from tests.ops.linear_losses.linear import TRAINING
from tests.ops.losses.test_cross_entropy import labels

pytestmark = pytest.mark.lazy


def sized(backend, batch=1):
    """Hidden states, heads and targets, and the bytes of all their logits."""
    rows, classes = (8192 // batch, 1 << 18) if backend == "gpu" else (2048 // batch, 1 << 11)
    arrays = normal((rows, 8)), normal((batch, classes, 8)), labels((rows,), classes)
    return *arrays, batch * rows * classes * 4


@TRAINING
@pytest.mark.parametrize("head", ["frozen", "trained"])
@pytest.mark.parametrize("transform", ["plain", "compile", "checkpoint"])
def test_cross_entropy(backend, training, head, transform):
    if (backend, transform) == ("reference", "compile") and (training, head) != (True, "trained"):
        pytest.skip("on the CPU each fused chain costs a run of the C++ compiler")
    hidden, (weight,), targets, logits = sized(backend)

    def loss(hidden, weight=weight):
        for _ in range(40):  # a model in between, so that the two gradients are wanted far apart
            hidden = hidden @ mx.eye(8)
        return mlx_ops.linear_cross_entropy(
            hidden, weight, targets, reduction="sum", training=training
        )

    inputs = [hidden, weight][: 1 + (head == "trained")]
    step = mx.value_and_grad(
        mx.checkpoint(loss) if transform == "checkpoint" else loss, list(range(len(inputs)))
    )
    assert peak_bytes(mx.compile(step) if transform == "compile" else step, inputs) < logits / 2


@TRAINING
@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_a_vmap_over_heads(backend, training, order):
    hidden, weights, targets, logits = sized(backend, 4)
    op = partial(mlx_ops.linear_cross_entropy, reduction="sum", training=training)

    def loss(weight):
        return op(hidden, weight, targets)

    step = (
        mx.vmap(mx.grad(loss))
        if order == "vmap of grad"
        else mx.grad(lambda w: mx.vmap(loss)(w).sum())
    )
    assert peak_bytes(step, [weights]) < logits / 3


@TRAINING
def test_a_divergence(backend, training):
    hidden, (weight,), _, logits = sized(backend)
    op = partial(mlx_ops.linear_divergence, kind="js", training=training)
    assert (
        peak_bytes(mx.grad(lambda h: op(h, weight, -hidden, weight).sum()), [hidden])
        < logits  # half of those of the two sides
    )


@TRAINING
def test_a_mac_must_finish_each_tile_before_it_starts_many_more(mac, training):
    """It keeps 11 command buffers in flight. One ends when its arrays have over 50 Mi elements."""
    hidden, weight = mx.zeros((8192, 64), mx.bfloat16), mx.zeros((1 << 18, 64), mx.bfloat16)
    loss = partial(mlx_ops.linear_cross_entropy, reduction="sum", training=training)
    targets = mx.zeros(8192, mx.int32)
    results = mx.value_and_grad(lambda h: loss(h, mx.stop_gradient(weight), targets))(hidden)
    alive, buffers = [], [0]
    for name, sizes in mac.launches_and_sizes(results):
        if name != "end_buffer":
            buffers[-1] += sizes.get("x", 0)
        elif sizes["in0"] >> 20 > 50:
            buffers.append(0)
        alive.append(sum(buffers[-12:]))
    assert sum(buffers) >= 8192 << 18
    assert max(alive) <= 6 * tiles.TILE_ELEMENTS
