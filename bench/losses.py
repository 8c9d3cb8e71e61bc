"""The losses, each with its backward pass."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx

import mlx_ops
from bench.case import FULL_SIZE, Case, fit, normals, room
from mlx_ops.testing import stock
from mlx_ops.testing.stock import with_backward

Function = Callable[..., Any]

_CAP = 30.0


def _cross_entropy(name: str, cap: float | None) -> Case:
    shape = fit(2048, 262144)
    return Case(
        "rows",
        name,
        shape,
        mx.bfloat16,
        lambda: [
            *normals(mx.float32, shape[:1]),
            *normals(mx.bfloat16, shape),
            mx.random.randint(0, shape[1], shape[:1]),
        ],
        mx.compile(with_backward(partial(mlx_ops.cross_entropy, softcap=cap))),
        mx.compile(with_backward(partial(stock.cross_entropy, cap=cap))),
        passes=3,
        batch=10,
    )


def of_logits(name: str, ours: Function, builtin: Function, sides: int) -> Case:
    """A loss of one array of logits or two, of which the first is differentiated."""
    shape = fit(2048, 151936)
    return Case(
        "distributions",
        name,
        shape,
        mx.bfloat16,
        lambda: normals(mx.float32, shape[:1]) + normals(mx.bfloat16, *[shape] * sides),
        mx.compile(with_backward(ours)),
        mx.compile(with_backward(builtin)),
        batch=3,
        memory=True,
    )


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
    return Case("linear", name, shape, mx.bfloat16, inputs, *sides, batch=1, memory=True)


def _linear_cross_entropy(trained: bool, training: bool) -> Case:
    options: Any = {"reduction": "mean", "softcap": _CAP, "training": training}
    head = "trained head" if trained else "frozen head"
    return linear(
        f"cross entropy, {head}" + ", recomputed" * (not training),
        lambda h, w, _, targets: mlx_ops.linear_cross_entropy(h, w, targets, **options),
        lambda h, w, _, targets: stock.cross_entropy(h @ w.T, targets, _CAP),
        trained,
    )


def loss_cases() -> Iterator[Case]:
    yield _cross_entropy("cross_entropy + backward", None)
    yield _cross_entropy("capped cross_entropy + backward", _CAP)
    yield of_logits("entropy", mlx_ops.entropy, stock.entropy, 1)
    for training in (True, False):
        yield from (_linear_cross_entropy(trained, training) for trained in (False, True))
    for name, cap in (("log-probabilities", _CAP), ("log-probabilities, no cap", None)):
        yield linear(
            name,
            lambda h, w, _, t, c=cap: mlx_ops.linear_logprobs(h, w, t, softcap=c, training=True),
            lambda h, w, _, t, c=cap: -stock.cross_entropy(h @ w.T, t, c),
        )
