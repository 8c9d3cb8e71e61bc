"""Checks an architecture against stock mlx-lm. As a command, it updates the docs' list."""

import textwrap
import warnings
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.trainer import default_loss

from bench.report import filled
from mlx_ops import lm
from mlx_ops.lm.losses.head import find_head
from mlx_ops.lm.packing.check import shared_row
from mlx_ops.measure.accuracy import exact
from tests.helpers import assert_close, assert_sums_close, normal
from tests.lm.architectures import CANNOT_RUN, tiny, tokens
from tests.lm.outcomes import EXPECTED, NOT_CAUSAL, NOTHING_TO_PATCH, REPEATS_PROMPTS

PAGE = Path(__file__).parents[2] / "docs/reference/architectures.md"
LENGTHS = mx.array([[0, 12], [5, 9]])

# One prompt is longer than the window, and one shorter than a convolution.
PROMPTS = [[3, 50, 7, 21, 9, 64, 2], [80]]
COMPLETIONS = [[[5, 11, 90, 4, 17, 33, 8], [], [6, 41, 13]], [[70], [12, 25, 1]]]

OUTCOMES = {
    "packs": "Loss without logits, and packing",
    "tiled": "Loss without logits",
    "logits": "Loss from the model's own logits",
    "no gradient": "Loss without logits, though mlx-lm cannot train them",
}


def training_step(model, loss, batch=None):
    batch = tokens(2, 13) if batch is None else batch
    (value, count), gradients = nn.value_and_grad(model, loss)(model, batch, LENGTHS)
    mx.eval(value, gradients)
    return value, count.item(), dict(tree_flatten(gradients))


def assert_same_step(got, want, tolerance=2e-4):
    assert_close(got[0], want[0], tolerance)
    assert got[1] == want[1]
    assert got[2].keys() == want[2].keys()
    # Some gradients are 0 but for rounding, as that of a key's bias is.
    noise = 1e-6 * max(np.abs(exact(gradient)).max() for gradient in want[2].values())
    for name, gradient in want[2].items():
        typical = np.sqrt(np.mean(exact(gradient) ** 2))
        assert_close(got[2][name], gradient, tolerance, tolerance * typical + noise)


def in_pieces(model):
    """The logits of a prompt in two parts, and then of one more token."""
    caches = make_prompt_cache(model)
    return mx.concatenate(
        [model(part, cache=caches) for part in mx.split(tokens(1, 20), [9, 19], 1)], 1
    )


def packs(model):
    """Whether it takes segments. If so, each document gets what it gets alone."""
    row, segments = tokens(1, 20), mx.array([4] * 7 + [1] * 10 + [-1] * 3)
    try:
        got = lm.logprobs(model, row, segments=segments)
    except ValueError as error:
        if "cannot take segments" not in str(error):
            raise
        return False
    first, second = (
        exact(lm.logprobs(model, row[:, part]))[0] for part in (slice(7), slice(7, 17))
    )
    assert_close(got[0], np.r_[first, 0, second, 0, 0, 0], 2e-4)
    return True


def _weighted_step(model, logprobs):
    """As `training_step`, for a sum with a weight for each token of each completion."""

    def loss():
        found = logprobs()
        return (found * normal(found.shape)).sum(), found

    (_, found), gradients = nn.value_and_grad(model, loss)()
    mx.eval(found, gradients)
    return found, 0, dict(tree_flatten(gradients))


def plain_completions(model, prompts=PROMPTS, completions=COMPLETIONS):
    """The step from all the logits of each sequence alone."""
    pairs = [(p, each) for p, group in zip(prompts, completions, strict=True) for each in group]
    longest = max(len(each) for _, each in pairs)

    def alone(prompt, completion):
        logits = model(mx.array([prompt + completion]))[0, len(prompt) - 1 : -1]
        found = -nn.losses.cross_entropy(logits, mx.array(completion))
        return mx.pad(found, (0, longest - len(completion)))

    return _weighted_step(
        model, lambda: mx.stack([alone(p, c) if c else mx.zeros(longest) for p, c in pairs])
    )


def check_completions(model, want, prompts=PROMPTS, completions=COMPLETIONS):
    """Compares `completion_logprobs` with that, and says whether it shared the prompts."""
    got = _weighted_step(model, lambda: lm.completion_logprobs(model, prompts, completions)[0])
    assert_same_step(got, want)
    return shared_row(model, [np.zeros(32, int)], [[np.zeros(0, int)]]) is not None


def outcome(name):
    """One of `OUTCOMES`. It raises if the patched model differs from the stock one."""
    model, batch = tiny(name), tokens(2, 13)
    logits, cached, value = model(batch), in_pieces(model), default_loss(model, batch, LENGTHS)[0]
    try:
        step = training_step(model, default_loss)
    except (ValueError, AttributeError):  # mlx-lm cannot train this model.
        step = None
    completed = None if step is None or name in NOT_CAUSAL else plain_completions(model)
    mx.eval(logits, cached, value)
    other = tiny(name)
    kinds = [type(module) for module in other.modules()]
    # If the patch changed nothing, the comparisons below would be of stock with itself.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*stays stock")
        report = lm.patch(model)
    assert "not verified" not in report
    assert bool(report) == ([type(module) for module in model.modules()] != kinds)
    assert ([type(module) for module in model.modules()] == kinds) == (name in NOTHING_TO_PATCH)
    assert [type(module) for module in other.modules()] == kinds
    assert_sums_close(model(batch), logits, 2e-4)
    assert_sums_close(in_pieces(model), cached, 2e-4)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*makes all its logits")
        assert_close(lm.loss(model, batch, LENGTHS)[0], value, 2e-4)
        if step is not None:
            assert_same_step(training_step(model, lm.loss), step)
        packed = packs(model)
        if completed is not None:
            assert check_completions(model, completed) == (packed and name not in REPEATS_PROMPTS)
    if find_head(model).name is None:
        return "logits"
    return "no gradient" if step is None else "packs" if packed else "tiled"


def listing(outcomes):
    groups = {title: [n for n in outcomes if outcomes[n] == key] for key, title in OUTCOMES.items()}
    groups["Not tested"] = [f"{name} ({why})" for name, why in CANNOT_RUN.items()]
    lines = (
        f"- **{title}** ({len(each)}): {', '.join(each)}." for title, each in groups.items() if each
    )
    return "\n".join(
        textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False) for line in lines
    )


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE, {"architectures": listing(EXPECTED)}), "utf-8")
