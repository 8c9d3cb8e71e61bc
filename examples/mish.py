"""Define Mish as a kernel, test it against its reference, and train a small MLP with it."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers

import mlx_ops
from mlx_ops.testing import check_map

GATE = "tanh(log1p(exp(x)))"

mish = mlx_ops.define_map(
    "mish",
    msl=f"x * {GATE}",
    derivative=f"{GATE} + x * sigmoid(x) * (1 - {GATE} * {GATE})",
    reference=lambda x: x * mx.tanh(mx.logaddexp(x, 0)),
)


def train(steps: int) -> list[float]:
    """Learn which quadrant's sign a point has. Returns the loss at each step."""
    mx.random.seed(0)
    points = mx.random.normal((256, 2))
    labels = (points[:, 0] * points[:, 1] > 0).astype(mx.int32)
    model = nn.Sequential(nn.Linear(2, 32), mish, nn.Linear(32, 32), mish, nn.Linear(32, 2))
    optimizer = optimizers.Adam(0.01)
    step = nn.value_and_grad(
        model, lambda: mlx_ops.cross_entropy(model(points), labels, reduction="mean")
    )
    losses = []
    for _ in range(steps):
        loss, gradients = step()
        optimizer.update(model, gradients)
        mx.eval(model.parameters(), optimizer.state)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    check_map(mish)
    print(f"backend: {mlx_ops.backend()}")
    for number, loss in list(enumerate(train(201)))[::50]:
        print(f"step {number:3}: loss {loss:.4f}")
