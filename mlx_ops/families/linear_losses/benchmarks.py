"""The benchmark cases of the linear losses, each with its backward pass."""

import math
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.families import stock
from mlx_ops.families.benchmark import BF16, FULL_SIZE, Case, Function, normals, room
from mlx_ops.families.losses.benchmarks import CAP


def linear(name: str, ours: Function, builtin: Function, trained: bool = False) -> Case:
    """The mean of a loss of hidden states, a head, a teacher's hidden states and targets."""
    cut = math.isqrt(FULL_SIZE // room())
    rows, features, classes = shape = 8192 // cut, 2304 // cut, 256000 // cut

    def inputs() -> list[mx.array]:
        hidden, teacher = normals(mx.bfloat16, *[(rows, features)] * 2)
        (head,) = normals(mx.bfloat16, (classes, features), std=features**-0.5)
        return [hidden, head, teacher, mx.random.randint(0, classes, (rows,))]

    def step(loss: Function) -> Function:
        def mean(hidden: mx.array, head: mx.array, *rest: mx.array) -> mx.array:
            return mx.mean(loss(hidden, head if trained else mx.stop_gradient(head), *rest))

        return mx.compile(mx.value_and_grad(mean, (0, 1) if trained else 0))

    sides = step(ours), step(builtin)
    return Case("linear", name, shape, BF16, inputs, *sides, batch=1, memory=True, exclusive=True)


def _linear_cross_entropy(trained: bool, training: bool, cap: float | None = CAP) -> Case:
    options: Any = {"reduction": "mean", "softcap": cap, "training": training}
    head = "trained head" if trained else "frozen head"
    return linear(
        f"cross entropy, {head}" + ", recomputed" * (not training) + ", no cap" * (cap is None),
        lambda h, w, _, targets: mlx_ops.linear_cross_entropy(h, w, targets, **options),
        lambda h, w, _, targets: stock.cross_entropy(h @ w.T, targets, cap),
        trained,
    )


def cases() -> Iterator[Case]:
    for training in (True, False):
        yield from (_linear_cross_entropy(trained, training) for trained in (False, True))
    yield from (_linear_cross_entropy(trained, True, None) for trained in (False, True))
    for name, cap in (("log-probabilities", CAP), ("log-probabilities, no cap", None)):
        yield linear(
            name,
            lambda h, w, _, t, c=cap: mlx_ops.linear_logprobs(h, w, t, softcap=c, training=True),
            lambda h, w, _, t, c=cap: -stock.cross_entropy(h @ w.T, t, c),
        )
