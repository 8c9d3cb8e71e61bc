"""Updates of GRPO, DPO and distillation, against the same in stock MLX. Needs mlx-lm."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
from mlx_lm.tuner.losses import kl_div_loss

from bench.models import Function, pair
from bench.shapes import SHAPES, Shape
from mlx_ops import lm
from mlx_ops.families.benchmark import BF16, Case, length_cut

_STUDENT = SHAPES["Qwen 3 1.7B"]
_TEACHER = Shape("qwen3", 36, 2560, 9728, (32, 8, 128), 151936, (1, 4096))


def _update(model: nn.Module, loss: Function, compiled: bool) -> Function:
    """One step of Adam with a rate of 0, so that every call has the same result."""
    optimizer, gradient = optimizers.Adam(0.0), nn.value_and_grad(model, loss)
    state = [model.state, optimizer.state]

    def step(*batch: Any) -> mx.array:
        (_, result), gradients = gradient(model, *batch)
        optimizer.update(model, gradients)
        return mx.array(result)

    optimizer.init(model.trainable_parameters())
    run: Callable[..., mx.array] = mx.compile(step, state, state) if compiled else step

    def update(*batch: Any) -> mx.array:
        mx.eval(result := run(*batch), state)
        return result

    return update


def _repeated(model: nn.Module, tokens: mx.array, mask: mx.array) -> tuple[mx.array, mx.array]:
    """`completion_logprobs` from a padded batch. Only the completions' logits are normalized."""
    length = mask.shape[1]
    logits = model(tokens[:, :-1])[:, -length:].astype(mx.float32)
    return -nn.losses.cross_entropy(logits, tokens[:, -length:]) * mask, mask


def _repeated_without_logits(model: nn.Module, tokens: mx.array, mask: mx.array) -> Any:
    """The log-probabilities from `lm.logprobs`, whose head runs on the completions alone."""
    length = mask.shape[1]
    counts = np.broadcast_to(np.arange(tokens.shape[1])[::-1] < length, tokens.shape)
    return lm.logprobs(model, tokens, mask=counts)[:, -length:] * mask, mask


def _objective(kind: str, scores: Function, model: nn.Module, *batch: Any) -> Any:
    with lm.without_adapters(model):
        reference, _ = scores(model, *batch)
    logprobs, mask = scores(model, *batch)
    gap = reference - logprobs
    if kind == "DPO":
        chosen, rejected = gap.sum(1).reshape(-1, 2).T
        return -nn.log_sigmoid(0.1 * (rejected - chosen)).mean(), logprobs
    advantages = mx.sin(mx.arange(len(mask)))[:, None]
    terms = 0.02 * (mx.exp(gap) - gap - 1) - advantages * logprobs
    return ((terms * mask).sum(1) / mask.sum(1)).mean(), logprobs


def _preference_inputs(kind: str, prompts: int, lengths: list[int], form: str) -> list[Any]:
    cut, generator = length_cut(), np.random.default_rng(0)
    lengths = [length // cut for length in lengths]
    rows = generator.integers(0, _STUDENT.vocabulary // cut, (prompts, len(lengths), 1280 // cut))
    start = 1024 // cut
    rows[:, :, :start] = rows[:, :1, :start]
    groups = [
        [r[start : start + n].tolist() for r, n in zip(g, lengths, strict=True)] for g in rows
    ]
    mask = mx.arange(max(lengths)) < mx.array(lengths * prompts)[:, None]
    patched, stock = pair(_STUDENT, lora=True)
    ours = _update(patched, partial(_objective, kind, lm.completion_logprobs), form != "lists")
    model, scores = (patched, _repeated_without_logits) if form == "patch" else (stock, _repeated)
    theirs = _update(model, partial(_objective, kind, scores), compiled=True)
    tokens = mx.array(rows)
    padded = mx.where(mask.reshape(prompts, len(lengths), -1), tokens[:, :, start:], -100)
    batch = (
        (rows[:, 0, :start].tolist(), groups) if form == "lists" else (tokens[:, 0, :start], padded)
    )
    return [partial(ours, *batch), partial(theirs, tokens.flatten(0, 1), mask)]


def _distillation_inputs() -> list[Any]:
    cut, teachers = length_cut(), pair(_TEACHER, lora=False)
    tokens = mx.random.randint(0, _STUDENT.vocabulary // cut, (1, 4096 // cut + 1))

    def ours(student: nn.Module, tokens: mx.array) -> Any:
        return (found := lm.divergence(student, teachers[0], tokens)).mean(), found

    def stock(student: nn.Module, tokens: mx.array) -> Any:
        found = kl_div_loss(student(tokens[:, :-1]), teachers[1](tokens[:, :-1]))
        return found.mean(), found

    sides = zip(pair(_STUDENT, lora=True), (ours, stock), strict=True)
    return [partial(_update(model, loss, compiled=True), tokens) for model, loss in sides]


def post_training_cases() -> Iterator[Case]:
    grpo = partial(_preference_inputs, "GRPO", 2, [*range(256, 128, -16)])
    dpo = partial(_preference_inputs, "DPO", 4, [256, 256])
    for name, shape, inputs in (
        ("GRPO, 2 prompts with 8 completions", (16, 1280), partial(grpo, form="arrays")),
        ("GRPO from lists, not compiled", (16, 1280), partial(grpo, form="lists")),
        ("GRPO, against the patch alone", (16, 1280), partial(grpo, form="patch")),
        ("DPO, 4 pairs", (8, 1280), partial(dpo, form="arrays")),
        ("DPO from lists, not compiled", (8, 1280), partial(dpo, form="lists")),
        ("Distillation from a 4B teacher", (1, 4096), _distillation_inputs),
    ):
        sides = (lambda ours, _: ours()), (lambda _, stock: stock())
        options: Any = {"batch": 1, "memory": True, "exclusive": True, "tolerance": 0.25}
        yield Case("post-training", name, shape, BF16, inputs, *sides, **options)
