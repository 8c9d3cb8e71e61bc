"""A language model that is of no library, and what `mlx_ops.lm` asks of it."""

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask
from mlx_lm.tuner.trainer import default_loss

import mlx_ops
from mlx_ops import lm
from mlx_ops.patching.patcher import parts_in
from tests.lm.architectures import VOCABULARY, tiny, tokens
from tests.lm.survey import assert_same_step, packs, training_step


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.outward, self.rope = nn.Linear(32, 96), nn.Linear(32, 32), nn.RoPE(16)

    def __call__(self, x, mask):
        q, k, v = mx.split(mx.unflatten(self.inward(x), -1, (6, 16)).swapaxes(1, 2), 3, 1)
        y = mx.fast.scaled_dot_product_attention(self.rope(q), self.rope(k), v, scale=1, mask=mask)
        return x + self.outward(y.swapaxes(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        mx.random.seed(0)
        self.fault, self.layers = fault, [Block(), Block()]
        self.embedding, self.positions = nn.Embedding(VOCABULARY, 32), nn.Embedding(64, 32)

    def __call__(self, ids):
        x = self.embedding(ids)
        if self.fault == "positions":
            x = x + self.positions(mx.arange(ids.shape[1]))
        mask = "causal" if self.fault == "mask" else create_attention_mask(x)
        for layer in self.layers:
            x = layer(x, mask)
        logits = self.embedding.as_linear(x)
        return nn.gelu(logits) if self.fault == "head" else logits


def test_it_trains_packs_and_fits():
    want = training_step(model := Model(), default_loss)
    assert "needs no logits" in lm.patch(model)
    assert lm.fit(model, 2, 13, memory="1GB").record()["layers"] == 2
    assert_same_step(training_step(model, lm.loss), want)
    assert packs(model)


@pytest.mark.parametrize("fault", ["positions", "mask"])
def test_the_error_says_what_packing_needs(fault):
    lm.patch(model := Model(fault))
    with pytest.raises(ValueError, match=r"create_attention_mask.*only relative positions"):
        lm.logprobs(model, tokens(1, 8), segments=mx.arange(8) // 4)


def test_the_warning_says_what_the_loss_needs():
    with pytest.warns(UserWarning, match=r"must come from one nn.Linear or nn.Embedding"):
        lm.logprobs(Model("head"), tokens(1, 8))


def test_each_patch_keeps_or_takes_over_the_work_of_the_other():
    mlx_ops.patch(model := tiny("qwen3_moe"), tokens(1, 8))
    assert parts_in(model) == {"attention"}
    lm.patch(model)
    kinds = [type(module) for module in model.modules()]
    assert not mlx_ops.patch(model, tokens(1, 8))
    assert [type(module) for module in model.modules()] == kinds
    assert packs(model)
