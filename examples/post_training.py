"""A DPO step and a distillation step that never hold the logits, on a toy language model."""

import copy
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers

import mlx_ops

VOCABULARY = 256


class Model(nn.Module):
    """Its call gives the hidden states. The losses apply the head themselves."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layer = nn.Linear(width, width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def __call__(self, tokens: mx.array) -> mx.array:
        return mx.fast.rms_norm(self.layer(self.embedding(tokens)), None, 1e-6)


def sequence_logprobs(model: Model, tokens: mx.array, training: bool) -> mx.array:
    hidden = model(tokens[:, :-1])
    return mlx_ops.linear_logprobs(hidden, model.head, tokens[:, 1:], training=training).sum(-1)


def dpo_loss(policy: Model, reference: Model, chosen: mx.array, rejected: mx.array) -> mx.array:
    """Rewards the policy for preferring `chosen` more than the reference does."""
    beta, both = 0.1, mx.concatenate([chosen, rejected])
    gains = sequence_logprobs(policy, both, True) - sequence_logprobs(reference, both, False)
    return -nn.log_sigmoid(beta * (gains[: len(chosen)] - gains[len(chosen) :])).mean()


def distillation_loss(student: Model, teacher: Model, tokens: mx.array) -> mx.array:
    """KL(teacher || student) at a temperature of 2."""
    return mlx_ops.linear_divergence(
        student(tokens), student.head, teacher(tokens), teacher.head, scale=1 / 2, training=True
    ).mean()


def train(model: Model, loss: Callable[[], mx.array], steps: int) -> list[float]:
    """Train all but the head, as LoRA does, and return each step's loss."""
    model.head.freeze()
    optimizer, step, losses = optimizers.Adam(0.02), nn.value_and_grad(model, loss), []
    for _ in range(steps):
        value, gradients = step()
        optimizer.update(model, gradients)
        mx.eval(model.parameters(), optimizer.state, value)
        losses.append(float(value))
    return losses


def main(steps: int = 20) -> dict[str, list[float]]:
    mx.random.seed(0)
    chosen, rejected = mx.random.randint(0, VOCABULARY, (2, 4, 16))
    policy, student, teacher = Model(32), Model(32), Model(64)
    reference = copy.deepcopy(policy)
    return {
        "DPO": train(policy, lambda: dpo_loss(policy, reference, chosen, rejected), steps),
        "Distillation": train(student, lambda: distillation_loss(student, teacher, chosen), steps),
    }


if __name__ == "__main__":
    for name, losses in main().items():
        print(f"{name}: the loss went from {losses[0]:.4f} to {losses[-1]:.4f}")
