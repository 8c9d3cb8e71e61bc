"""Checks an architecture against stock mlx-vlm. As a command, it records what each one gets."""

import contextlib
import json
import textwrap
import warnings
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_vlm.trainer.vlm.cross_entropy.runtime import forward_vlm_logits, vlm_sft_loss

from bench.report import filled
from mlx_ops import lm
from mlx_ops.lm.losses.head import find_head
from mlx_ops.patching.patcher import parts_in
from tests.helpers import assert_close, assert_sums_close
from tests.lm.architectures import tokens
from tests.lm.survey import assert_same_step, packs
from tests.lm.vlm.architectures import names, tiny
from tests.lm.vlm.configs import NO_TEXT, NOT_BUILT
from tests.lm.vlm.images import PLACES, WITH_IMAGES, batch_for, example_of

PAGE = Path(__file__).parents[3] / "docs/reference/architectures.md"
RECORD = Path(__file__).with_name("outcomes.json")
GAINS = {
    "attention": "Attention",
    "experts": "Experts",
    "recurrent": "A recurrence or a short convolution",
    "loss": "The loss without logits",
    "packing": "Packing",
}


def training_step(model, loss, batch):
    (value, metrics), gradients = nn.value_and_grad(model, loss)(model, batch)
    mx.eval(value, gradients)
    return value, metrics["num_tokens"].item(), dict(tree_flatten(gradients))


def logits_of(model, batch):
    """The logits of the tokens that are no padding."""
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return forward_vlm_logits(model, ids, mask, batch)[:, : mask.sum().item()]


def _train_only_projections(model):
    model.freeze()
    for path, module in model.named_modules():
        if path.startswith("language_model") and path.endswith(("o_proj", "down_proj")):
            module.unfreeze()


def _stock_step(model, batch):
    """The step on all weights or, if stock has no gradient for some, on a few. It may be None."""
    for change in (lambda _: None, _train_only_projections):
        change(model)
        with contextlib.suppress(ValueError, RuntimeError, AttributeError):
            return training_step(model, vlm_sft_loss, batch)
    return None


def check_packing_with_an_image(model, batch):
    """After a text, the document with the image gets what it gets alone, or the row is refused."""
    (ids, pixels, _), inputs = example_of(model, batch)
    ids, text, inputs = ids[:, :-2], tokens(1, 7) % 50 + 1, inputs | {"pixel_values": pixels}
    want = lm.logprobs(model, ids, **inputs)
    places = {name: inputs[name] + 7 for name in PLACES if name in inputs}
    row, segments = mx.concatenate([text, ids], 1), mx.array([0] * 7 + [1] * ids.size)
    try:
        got = lm.logprobs(model, row, segments=segments, **inputs | places)
    except ValueError as error:
        if "cannot take segments" not in str(error):
            raise
        return
    assert_close(got[:, :6], lm.logprobs(model, text), 2e-4, 1e-5)
    assert_close(got[:, 7:], want, 2e-4, 1e-5)


def outcome(name):
    """The keys of `GAINS` that it gets. It raises if the patched model differs from stock."""
    model, batch = tiny(name).train(), batch_for(name)
    logits, value = logits_of(model, batch), vlm_sft_loss(model, batch)[0]
    step, model = _stock_step(model, batch), tiny(name).train()
    if step is not None and len(step[2]) < len(tree_flatten(model.trainable_parameters())):
        _train_only_projections(model)
    arguments, keywords = example_of(model, batch)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(stays stock|makes all its logits)")
        report = lm.patch(model, *arguments, **keywords) if name in WITH_IMAGES else lm.patch(model)
        assert "not verified" not in report
        assert_sums_close(logits_of(model, batch), logits, 2e-4)
        assert_close(lm.vlm_loss(model, batch)[0], value, 2e-4)
        if step is not None:
            assert_same_step(training_step(model, lm.vlm_loss, batch), step, 5e-4)
        found = parts_in(model) | {"packing"} if packs(model) else parts_in(model)
        # PaliGemma needs a mask beside an image, and segments are refused with one.
        if "packing" in found and name in WITH_IMAGES.keys() - {"paligemma"}:
            check_packing_with_an_image(model, batch)
    found |= {"loss"} if find_head(model).name else set()
    return " ".join(gain for gain in GAINS if gain in found)


def listing(outcomes):
    groups = {}
    for name, gains in sorted(outcomes.items(), key=lambda pair: (-len(pair[1].split()), pair[1])):
        title = ", ".join(GAINS[gain] for gain in gains.split()).capitalize() or "None of these"
        groups.setdefault(title, []).append(name + "†" * (name in WITH_IMAGES))
    groups["Not tested, for lack of a tiny configuration"] = sorted(NOT_BUILT)
    lines = (f"- **{title}** ({len(each)}): {', '.join(each)}." for title, each in groups.items())
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def surveyed():
    return [name for name in names() if name not in (*NOT_BUILT, *NO_TEXT)]


if __name__ == "__main__":
    mx.disable_compile()
    found = {name: outcome(name) for name in surveyed()}
    RECORD.write_text(json.dumps(found, indent=0) + "\n")
    PAGE.write_text(filled(PAGE, {"mlx-vlm": listing(found)}), "utf-8")
