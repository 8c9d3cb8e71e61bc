"""The language models of mlx-vlm."""

import importlib

import pytest

pytest.importorskip("mlx_vlm")

import mlx.core as mx
import mlx.nn as nn

from mlx_ops import lm
from mlx_ops.families import oracle
from mlx_ops.families.oracle import exact
from tests.helpers import assert_close, assert_sums_close, normal
from tests.lm.architectures import config, tokens
from tests.lm.survey import LENGTHS, assert_same_step, packs, training_step

MULTIMODAL_ROPE = {"type": "mrope", "mrope_section": [2, 1, 1]}


def language_model(family):
    module = importlib.import_module(f"mlx_vlm.models.{family}")
    mx.random.seed(0)
    if family != "qwen2_vl":
        return module.LanguageModel(module.TextConfig.from_dict(config("llama")))
    text = module.TextConfig.from_dict(config("qwen2") | {"rope_scaling": MULTIMODAL_ROPE})
    whole = module.ModelConfig(text, module.VisionConfig(), "qwen2_vl")
    return module.LanguageModel(text, whole)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_vl"])
@pytest.mark.parametrize("image", [False, True])
def test_patched_it_gives_the_loss_of_its_own_logits(family, image):
    model, batch = language_model(family), tokens(2, 13)
    inputs = {"inputs_embeds": normal((2, 13, 32), std=1.0)} if image else {}

    def logits(model):
        return model(batch, **{name: mx.array(x) for name, x in inputs.items()}).logits[:, :-1]

    def plain_loss(model, batch, lengths):
        counts = (lengths[:, :1] <= mx.arange(1, 13)) & (mx.arange(1, 13) <= lengths[:, 1:])
        losses = nn.losses.cross_entropy(logits(model), batch[:, 1:])
        return (losses * counts).sum() / counts.sum(), counts.sum()

    want, step = logits(model), training_step(model, plain_loss)
    assert "attention (x2)" in lm.patch(model).changed
    assert_sums_close(logits(model), want, 1e-4)
    assert_same_step(training_step(model, lambda *args: lm.loss(*args, **inputs)), step)
    true = -oracle.cross_entropy(exact(want), exact(batch[:, 1:]))[0]
    assert_close(lm.logprobs(model, batch, **inputs), true, 2e-4, 1e-5)
    assert lm.loss(model, batch, LENGTHS, **inputs)[1].item() == step[1]


def test_it_packs():
    lm.patch(model := language_model("idefics3"))
    assert packs(model)
