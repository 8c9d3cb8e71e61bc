"""The attention that a patched model would launch on a Mac."""

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import cache
from mlx_lm.tuner.trainer import default_loss

from mlx_ops import lm
from mlx_ops.ops.attention.launch_configs import ROUTES
from mlx_ops.runtime import tuned
from tests.lm.architectures import tiny, tokens
from tests.metal import FAILS, FUSED


def training(model, length=64):
    step = nn.value_and_grad(model, default_loss)
    (value, _), gradients = step(model, tokens(2, length + 1), mx.array([[0, length]] * 2))
    return [value, *dict(tree_flatten(gradients)).values()]


def after_a_prompt(caches, rows, length):
    """The second call is the one whose launches count."""

    def run(model):
        made = caches(model)
        mx.eval(model(tokens(rows, 40), cache=made), [each.state for each in made])
        return [model(tokens(rows, length), cache=made)]

    return run


def batched(*padding):
    return lambda model: [cache.BatchKVCache(list(padding)) for _ in model.layers]


CALLS = {
    "training": training,
    "prefill": lambda model: [model(tokens(1, 100), cache=cache.make_prompt_cache(model))],
    "more prefill": after_a_prompt(cache.make_prompt_cache, 1, 30),
    "decoding": after_a_prompt(cache.make_prompt_cache, 1, 1),
    "checking a draft": after_a_prompt(cache.make_prompt_cache, 1, 4),
    "serving: prefill": after_a_prompt(batched(0, 0), 2, 30),
    "serving: padded prefill": after_a_prompt(batched(0, 7), 2, 30),
    "serving: decoding": after_a_prompt(batched(0, 7), 2, 1),
}


def model_of(family):
    (model := tiny(family, head_dim=128, layer_types=None)).set_dtype(mx.bfloat16)
    return model


def attention(mac, results):
    return [name for name in mac.launches(results) if "MLX" in name or "attention" in name]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_each_call_of_stock_stays_on_the_same_kernel(mac, family, call):
    model = model_of(family)
    stock = attention(mac, CALLS[call](model))
    assert stock == [FUSED] * 2 + [f"{FUSED}, backward"] * 2 * (call == "training")
    assert "attention" in lm.patch(model, verify=False)
    assert attention(mac, CALLS[call](model)) == stock


def test_a_gradient_of_few_tokens_does_not_fail_as_in_stock(mac):
    model = model_of("llama")
    assert FAILS in mac.launches(training(model, 8))
    lm.patch(model, verify=False)
    assert not {FAILS, FUSED} & set(mac.launches(training(model, 8)))


@pytest.mark.parametrize(("kind", "caches"), [("plain", None), ("masked", batched(0))])
def test_tuning_can_give_prefill_to_our_kernels(mac, kind, caches):
    lm.patch(model := model_of("llama"), verify=False)
    with tuned.trying({ROUTES[kind].key(mx.bfloat16): {"128 128": tuned.KERNEL}}):
        logits = model(tokens(1, 1024), cache=caches and caches(model))
    assert attention(mac, [logits]) == ["attention_forward"] * 2
