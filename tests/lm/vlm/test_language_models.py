"""The language models of mlx-vlm."""

import importlib

import pytest

pytest.importorskip("mlx_vlm")

import mlx.core as mx
import mlx.nn as nn

from mlx_ops import lm
from mlx_ops.families import oracle
from mlx_ops.measure.accuracy import exact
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


def test_a_call_owes_nothing_to_the_positions_of_the_last():
    want = lm.logprobs(language_model("qwen2_vl"), tokens(2, 13))
    lm.patch(model := language_model("qwen2_vl"))
    model(tokens(2, 5))
    assert_close(lm.logprobs(model, tokens(2, 13)), want, 2e-4, 1e-5)
    assert packs(model)


def test_qwen3_vl_gives_the_whole_models_logprobs_or_says_what_it_lacks():
    module = importlib.import_module("mlx_vlm.models.qwen3_vl")
    mx.random.seed(0)
    text = module.TextConfig.from_dict(config("qwen3") | {"rope_scaling": MULTIMODAL_ROPE})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "patch_size": 2}
    vision = module.VisionConfig(depth=2, num_heads=2, deepstack_visual_indexes=[0], **sizes)
    ids = {"image_token_id": 90, "video_token_id": 91, "vision_start_token_id": 92}
    model = module.Model(module.ModelConfig(text, vision, "qwen3_vl", **ids))
    row = mx.array([[5, 92, 90, 90, 90, 90, 6, 7, 8]])
    image = {"pixel_values": normal((16, 24)), "image_grid_thw": mx.array([[1, 4, 4]])}
    want = -oracle.cross_entropy(exact(model(row, **image).logits[:, :-1]), exact(row[:, 1:]))[0]
    assert_close(lm.logprobs(model, row, **image), want, 2e-4, 1e-5)

    features = model.get_input_embeddings(row, **image)
    assert_close(lm.logprobs(model.language_model, row, **features.to_dict()), want, 2e-4, 1e-5)
    for more in ({}, {"image_grid_thw": image["image_grid_thw"]}):
        with pytest.raises(ValueError, match=r"needs an image's \w+ too. Pass the whole model"):
            lm.logprobs(model.language_model, row, inputs_embeds=features.inputs_embeds, **more)
