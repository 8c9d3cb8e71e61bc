"""patch, unpatch and loss on tiny models."""

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import cache, gemma2
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_ops import lm
from mlx_ops.ops.losses import tiled
from tests.helpers import assert_sums_close, normal
from tests.lm.models import FAMILIES, tiny, tokens

LENGTHS = mx.array([[0, 20], [5, 13], [1, 1]])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled, "TILE_ELEMENTS", 60 * 32)


def greedy(model):
    caches, latest, found = cache.make_prompt_cache(model), tokens(1, 19), []
    model(latest[:, :9], cache=caches)
    latest = latest[:, 9:]
    for _ in range(4):
        latest = mx.argmax(model(latest, cache=caches)[:, -1:], -1)
        found.append(latest.item())
    return found


def training_step(model, loss):
    (value, count), gradients = nn.value_and_grad(model, loss)(model, tokens(3, 21), LENGTHS)
    return value, count.item(), dict(tree_flatten(gradients))


def assert_same_step(got, want, tolerance=1e-4):
    assert_sums_close(got[0], want[0], tolerance)
    assert got[1] == want[1]
    assert got[2].keys() == want[2].keys()
    for name, gradient in want[2].items():
        assert_sums_close(got[2][name], gradient, tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_patched_is_as_unpatched(backend, family):
    model, batch = tiny(family), tokens(3, 21)
    kinds, names = [type(m) for m in model.modules()], list(dict(tree_flatten(model.parameters())))
    logits, generated, step = model(batch), greedy(model), training_step(model, default_loss)
    assert_same_step(training_step(model, lm.loss), step)

    report = lm.patch(model)
    assert bool(report) == (family == "gemma2") == ("changed nothing" not in str(report))
    assert ("own logits" in str(report)) == (family == "cohere")
    assert list(dict(tree_flatten(model.parameters()))) == names
    if report:
        assert_sums_close(model(batch), logits, 1e-4)
        assert greedy(model) == generated
        assert_same_step(training_step(model, lm.loss), step)
        lm.unpatch(model)
    assert [type(m) for m in model.modules()] == kinds


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_cache_gives_what_its_dequantized_values_do(backend, bits):
    class Dequantizing:
        def __init__(self):
            self.cache, self.offset = cache.QuantizedKVCache(32, bits), 0

        def update_and_fetch(self, keys, values):
            triples = self.cache.update_and_fetch(keys, values)
            self.offset = self.cache.offset
            return [mx.dequantize(*triple, 32, bits) for triple in triples]

        def make_mask(self, *args, **options):
            return self.cache.make_mask(*args, **options)

    def logits(caches):
        prompt = tokens(1, 12)
        parts = [model(prompt[:, part], caches) for part in (slice(7), slice(7, 11), slice(11, 12))]
        return mx.concatenate(parts, 1)

    # With one layer, both runs quantize the very same keys and values.
    model = tiny("gemma2", head_dim=32, num_hidden_layers=1)
    want = logits([Dequantizing()])
    lm.patch(model)
    assert_sums_close(logits([cache.QuantizedKVCache(32, bits)]), want, 1e-4)


@pytest.mark.parametrize("part", ["layer", "attention"])
def test_one_layer_can_be_unpatched(backend, part):
    model = tiny("gemma2")
    logits, generated, layer = model(tokens(1, 9)), greedy(model), model.layers[1]
    lm.patch(model)
    lm.unpatch(layer if part == "layer" else layer.self_attn)
    assert [type(each.self_attn) is gemma2.Attention for each in model.layers] == [False, True]
    assert_sums_close(model(tokens(1, 9)), logits, 1e-4)
    assert greedy(model) == generated


def test_a_patch_touches_one_instance_once():
    model, other, stock_call = tiny("gemma2"), tiny("gemma2"), gemma2.Attention.__call__
    assert "attention" in str(lm.patch(model))
    assert "already patched" in str(lm.patch(model))
    assert type(other.layers[0].self_attn) is gemma2.Attention
    assert gemma2.Attention.__call__ is stock_call


def test_a_foreign_attention_still_gets_an_array_mask(backend):
    class Foreign(gemma2.Attention):
        pass

    model = tiny("gemma2")
    model.layers[0].self_attn = Foreign(model.args)
    logits = model(tokens(1, 9))
    lm.patch(model)
    assert_sums_close(model(tokens(1, 9)), logits, 1e-4)


def test_a_padded_batch_is_as_each_sequence_alone(backend):
    model, batch, padding = tiny("gemma2"), tokens(2, 22), [0, 7]  # as many sequences as KV heads
    alone = [model(batch[i : i + 1, pad:])[0] for i, pad in enumerate(padding)]
    lm.patch(model)
    caches = [cache.BatchKVCache(padding) for _ in model.layers]
    together = mx.concatenate([model(batch[:, :21], caches), model(batch[:, 21:], caches)], 1)
    for i, pad in enumerate(padding):
        assert_sums_close(together[i, pad:], alone[i], 1e-4)


def test_a_rotating_cache(backend):
    def run(model):
        caches = cache.make_prompt_cache(model, max_kv_size=8)
        return mx.concatenate(
            [model(part, caches) for part in mx.split(tokens(1, 24), [12, 22, 23], 1)], 1
        )

    want = run(model := tiny("gemma2"))
    lm.patch(model)
    assert_sums_close(run(model), want, 1e-4)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma2", ["self_attn.q_proj", "mlp.up_proj"]),
        ("gemma2", ["model.embed_tokens"]),
        ("llama", ["lm_head"]),
    ],
    ids=["layers", "tied head", "head"],
)
@pytest.mark.parametrize("quantized", [False, True])
def test_lora_and_quantization(backend, family, keys, quantized):
    def adapted(patched):
        model = tiny(family)
        if patched:
            lm.patch(model)
        if quantized:
            nn.quantize(model, group_size=32, bits=4)
        model.freeze()
        linear_to_lora_layers(model, 2, {"rank": 2, "scale": 2.0, "dropout": 0.0, "keys": keys})
        model.update(tree_map(lambda w: normal(w.shape, std=0.1), model.trainable_parameters()))
        return model

    want = training_step(adapted(False), default_loss)
    assert want[2]
    assert_same_step(training_step(adapted(True), lm.loss), want, 1e-3)


def test_a_batch_with_no_targets(backend):
    loss, count = lm.loss(tiny("llama"), tokens(1, 9), mx.array([[0, 0]]))
    assert (loss.item(), count.item()) == (0, 0)


@pytest.mark.parametrize("convert", [np.array, mx.array.tolist], ids=["numpy", "list"])
def test_a_batch_need_not_be_an_mlx_array(backend, convert):
    model, batch = tiny("llama"), tokens(3, 21)
    got, want = (
        lm.loss(model, convert(batch), convert(LENGTHS)),
        default_loss(model, batch, LENGTHS),
    )
    assert_sums_close(got[0], want[0], 1e-4)
    assert got[1].item() == want[1].item()


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"\[lm.loss\] the rows of batch must have one length"):
        lm.loss(tiny("llama"), [[1, 2], [3]], [[0, 2], [0, 1]])
    with pytest.raises(TypeError, match=r"\[lm.loss\] batch must hold integers"):
        lm.loss(tiny("llama"), [[1.5, 2]], [[0, 2]])
    with pytest.raises(TypeError, match=r"\[patch\] model must be an nn.Module, got tuple"):
        lm.patch((tiny("llama"), "tokenizer"))
    with pytest.raises(ValueError, match=r"\[lm.loss\] .* got \(1, 9\) and \(1,\)"):
        lm.loss(tiny("llama"), tokens(1, 9), mx.array([9]))
