"""patch and unpatch, on tiny models."""

import copy
import pickle
import re
from functools import partial

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import cache, gemma2, llama
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_ops
from mlx_ops import lm
from mlx_ops.lm.layers import adapters, latent
from mlx_ops.measure.timing import peak_bytes
from mlx_ops.ops.attention import attention
from mlx_ops.ops.linear_losses import launch_configs as tiles
from mlx_ops.runtime.internals.transforms import without_compile
from tests.helpers import assert_sums_close, normal
from tests.lm.architectures import WINDOW, tiny, tokens
from tests.lm.survey import assert_same_step, in_pieces, training_step

FAMILIES = ["llama", "qwen2", "gemma2", "gemma3", "gpt_oss", "deepseek_v3", "cohere"]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr("mlx_ops.patching.forward.MIN_ELEMENTS", 1)
    monkeypatch.setattr("mlx_ops.runtime.pacing.MIN_PACED_ELEMENTS", 1)
    monkeypatch.setattr("mlx_ops.lm.layers.adapters.MIN_ROWS", 8)
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 24 * 64)


def greedy(model):
    caches, latest, found = cache.make_prompt_cache(model), tokens(1, 19), []
    model(latest[:, :9], cache=caches)
    latest = latest[:, 9:]
    for _ in range(4):
        latest = mx.argmax(model(latest, cache=caches)[:, -1:], -1)
        found.append(latest.item())
    return found


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of our two attention ops."""
    seen = []

    def recording(op, *arrays, **options):
        seen.append(options)
        return op(*arrays, **options)

    for module, name in ((attention, "in_a_model"), (mlx_ops, "quantized_attention")):
        monkeypatch.setattr(module, name, partial(recording, getattr(module, name)))
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_patched_is_as_unpatched(backend, family):
    model, batch = tiny(family), tokens(3, 21)
    kinds, names = [type(m) for m in model.modules()], list(dict(tree_flatten(model.parameters())))
    logits, cached, step = model(batch), in_pieces(model), training_step(model, default_loss)
    assert_same_step(training_step(model, lm.loss), step)

    report = str(lm.patch(model))
    assert re.fullmatch(rf"mlx_ops: patched {family}: attention \(x2\).*needs no logits", report)
    assert list(dict(tree_flatten(model.parameters()))) == names
    assert_sums_close(model(batch), logits, 1e-4)
    assert_sums_close(in_pieces(model), cached, 1e-4)
    assert_same_step(training_step(model, lm.loss), step)
    lm.unpatch(model)
    assert [type(m) for m in model.modules()] == kinds


def test_a_model_with_nothing_to_replace_is_left_as_it_is():
    report = lm.patch(tiny("rwkv7"))
    assert not report
    assert str(report) == "mlx_ops: changed nothing in rwkv7; lm.loss needs no logits"


CACHES = {
    "none": lambda model: None,
    "its own": cache.make_prompt_cache,
    "plain": lambda model: [cache.KVCache() for _ in model.layers],
    "batched": lambda model: [cache.BatchKVCache([3]) for _ in model.layers],
    "quantized": lambda model: [cache.QuantizedKVCache(32, 8) for _ in model.layers],
}


@pytest.mark.parametrize("kind", CACHES)
def test_the_window_and_the_causal_rule_are_passed_by_name(backend, calls, kind):
    def logits():
        caches = CACHES[kind](model)
        parts = [model(part, caches) for part in mx.split(tokens(1, 24), [12, 23], 1)]
        return mx.concatenate(parts, 1)[:, 3:]

    if kind == "quantized" and mlx_ops.backend() == "cuda":
        pytest.skip("mlx-lm's own path does not run on CUDA for views into a cache")
    model = tiny("gemma3_text", head_dim=32)
    want = logits()
    lm.patch(model)
    calls.clear()
    # The second layer may round a few of its keys to other codes.
    assert_sums_close(logits(), want, 1e-2 if kind == "quantized" else 1e-4)
    named = [(call["mask"], call.get("window_size", -1)) for call in calls[:4]]
    if kind == "batched" and mlx_ops.backend() == "metal":
        assert not named  # MLX keeps a batch there.
    else:  # MLX has no kernel for these heads in float32, so no layer goes straight to it.
        assert named == [("causal", WINDOW), ("causal", -1)] * 2


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("family", ["gemma3_text", "gemma2", "deepseek_v3"])
def test_gradient_checkpointing(backend, monkeypatch, calls, family, order):
    model = tiny(family)
    want, layer = training_step(model, default_loss), model.layers[0]
    monkeypatch.setattr(type(layer), "__call__", type(layer).__call__)  # to put it back afterwards
    if order == "before":
        grad_checkpoint(layer)
    lm.patch(model)
    if order == "after":
        grad_checkpoint(layer)
    calls.clear()
    assert_same_step(training_step(model, lm.loss), want)
    assert calls
    assert all(call["mask"] == "causal" for call in calls)


@pytest.mark.parametrize("name", sorted(latent.CLASSES))
def test_latent_attention_makes_no_array_of_scores(calls, name):
    """The values are compared with stock's in test_architectures.py."""
    lm.patch(model := tiny(name.split(".")[0]), verify=False)
    caches = cache.make_prompt_cache(model)
    for part in mx.split(tokens(1, 20), 2, 1):
        model(part, cache=caches)
    mx.grad(lambda _: model(tokens(2, 9)).sum())(mx.array(0.0))
    assert len(calls) >= 3
    assert all(isinstance(call["mask"], str) for call in calls)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("family", "changes"), [("gemma4_text", {"global_head_dim": 288}), ("gemma3n", {})]
)
def test_gemma_4_and_3n_train_on_our_kernels(backend, programs, family, changes):
    want = training_step(model := tiny(family, **changes), default_loss)
    lm.patch(model, verify=False)
    assert_same_step(training_step(model, lm.loss), want, 1e-3)
    names = " ".join(each.name for each in programs)
    assert "geglu" in names
    assert ("attention_sliced_scores" in names) == bool(changes)


def test_wrapped_methods_and_those_of_a_base_class_are_found(calls):
    def wrapped(function):
        return lambda *args: function(*args)

    class Wrapping(llama.Attention):
        __call__ = wrapped(llama.Attention.__call__)

    class Extending(llama.Attention):
        def __call__(self, *args):
            return 2 * super().__call__(*args)

    model = tiny("llama")
    for layer, kind in zip(model.layers, (Wrapping, Extending), strict=True):
        layer.self_attn = kind(model.args)
    want = model(tokens(1, 9))
    lm.patch(model)
    calls.clear()
    assert_sums_close(model(tokens(1, 9)), want, 1e-4)
    assert len(calls) == 2


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_too(calls, family, clone):
    model = tiny(family)
    lm.patch(model)
    calls.clear()
    assert mx.array_equal(clone(model)(tokens(1, 9)), model(tokens(1, 9)))
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("family", "bits", "changes"),
    [
        ("gemma2", 4, {"num_hidden_layers": 1}),
        (
            "gemma4_text",
            8,
            {
                "num_hidden_layers": 2,
                "num_kv_shared_layers": 1,
                "global_head_dim": 32,
                "layer_types": ["full_attention"] * 2,
            },
        ),
    ],
)
def test_a_quantized_cache_gives_what_its_dequantized_values_do(backend, family, bits, changes):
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

    # With one layer that makes keys and values, both runs quantize the very same ones.
    model = tiny(family, head_dim=32, **changes)
    want = logits([Dequantizing()])
    lm.patch(model)
    assert_sums_close(logits([cache.QuantizedKVCache(32, bits)]), want, 1e-4)


@pytest.mark.parametrize("part", ["layer", "attention"])
@pytest.mark.parametrize("family", [gemma2, llama])
def test_one_layer_can_be_unpatched(backend, family, part):
    model = tiny(family.__name__.split(".")[-1])
    logits, generated, layer = model(tokens(1, 9)), greedy(model), model.layers[0]
    lm.patch(model)
    lm.unpatch(layer if part == "layer" else layer.self_attn)
    assert [type(each.self_attn) is family.Attention for each in model.layers] == [True, False]
    assert_sums_close(model(tokens(1, 9)), logits, 1e-4)
    assert greedy(model) == generated


@pytest.mark.parametrize("family", [gemma2, llama])
def test_a_patch_touches_one_instance_once(calls, family):
    name, before = (
        family.__name__.split(".")[-1],
        (dict(vars(family)), dict(vars(family.Attention))),
    )
    model, other = tiny(name), tiny(name)
    assert "attention" in str(lm.patch(model))
    assert "already patched" in str(lm.patch(model))
    calls.clear()
    other(tokens(1, 9))
    assert not calls
    assert (vars(family), vars(family.Attention)) == before


def test_a_model_that_gives_attention_a_mask_of_integers_trains(backend):
    class Masking(llama.Attention):
        def __call__(self, x, mask=None, cache=None):
            return super().__call__(x, -9 * (1 - mx.tri(x.shape[1], dtype=mx.int32)), None)

    object.__setattr__((model := tiny("llama")).layers[0].self_attn, "__class__", Masking)
    want = training_step(model, default_loss)
    assert "attention (x2)" in lm.patch(model).changed
    assert_same_step(training_step(model, lm.loss), want, 1e-3)


def test_on_a_cpu_a_patched_step_takes_less_memory_than_stock():
    def peak(loss):
        return peak_bytes(nn.value_and_grad(model, loss), [model, tokens(1, 1025), lengths])

    with mx.stream(mx.cpu), without_compile():
        model, lengths = tiny("llama"), mx.array([[0, 1025]])
        stock = peak(default_loss)
        lm.patch(model, verify=False)
        assert peak(lm.loss) < stock


def test_a_hook_that_is_set_after_the_patch_is_called(monkeypatch):
    lm.patch(model := tiny("llama"), verify=False)
    want, stock, seen = model(tokens(1, 12)), llama.scaled_dot_product_attention, []

    def hook(*arguments, **options):
        seen.append(None)
        return stock(*arguments, **options)

    monkeypatch.setattr(llama, "scaled_dot_product_attention", hook)
    assert mx.array_equal(model(tokens(1, 12)), want)
    assert len(seen) == len(model.layers)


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
@pytest.mark.parametrize(("quantized", "dora"), [(False, False), (True, False), (False, True)])
@pytest.mark.filterwarnings("ignore:.*makes all its logits")  # as it does with DoRA on its head
def test_adapters_and_quantization(backend, family, keys, quantized, dora):
    def adapted(patched):
        model = tiny(family)
        if patched:
            lm.patch(model)
        if quantized:
            nn.quantize(model, group_size=32, bits=4)
        model.freeze()
        linear_to_lora_layers(
            model, 2, {"rank": 2, "scale": 2.0, "dropout": 0.0, "keys": keys}, dora
        )
        model.update(tree_map(lambda w: normal(w.shape, std=0.1), model.trainable_parameters()))
        return model

    want = training_step(adapted(False), default_loss)
    assert want[2]
    assert_same_step(training_step(model := adapted(True), lm.loss), want, 1e-3)
    lm.patch(model)  # This time it finds the adapters.
    assert_same_step(training_step(model, lm.loss), want, 1e-3)


@pytest.mark.parametrize(("rank", "ours"), [(8, True), (260, False)])
def test_lora_layers_with_dropout(backend, programs, rank, ours):
    def step():
        mx.random.seed(0)
        return training_step(model, default_loss)

    model = tiny("llama").freeze()
    linear_to_lora_layers(model, 2, {"rank": rank, "scale": 2, "dropout": 0.3})
    model.update(tree_map(lambda w: normal(w.shape, std=0.1), model.trainable_parameters()))
    want, kinds = step(), [type(m) for m in model.modules()]
    assert ("LoRA (x14)" in lm.patch(model).changed) == (ours and backend != "reference")
    programs.clear()
    assert_same_step(step(), want, 1e-3)
    launched = {program.name for program in programs if program.name.startswith("lora")}
    launched.discard("lora_sum_partials")
    assert len(launched) == (3 if ours and backend != "reference" else 0)
    lm.unpatch(model)
    assert [type(m) for m in model.modules()] == kinds


def test_a_patched_lora_head_needs_no_logits():
    model = tiny("llama").freeze()
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 2.0, "dropout": 0.0, "keys": ["lm_head"]})
    assert "needs no logits" in lm.patch(model)
    assert isinstance(model.lm_head, adapters.LoRALinear)
