"""Models with recurrent layers, patched against stock. ../test_architectures.py has all of them."""

import functools
import io
import pickle

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import cache, gated_delta, ssm
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint

import mlx_ops
from mlx_ops import lm
from mlx_ops.families.recurrent.layers import Sizes
from mlx_ops.lm.layers import recurrent
from mlx_ops.measure.accuracy import exact
from mlx_ops.patching.subclasses import replacements_in
from mlx_ops.runtime.internals.transforms import without_compile
from tests.helpers import assert_sums_close
from tests.lm.architectures import tiny, tokens
from tests.lm.survey import assert_same_step, in_pieces, packs, training_step

# Small heads keep the emulator quick.
SMALL = {
    "qwen3_5": {"linear_num_key_heads": 1, "full_attention_interval": 2},
    "kimi_linear": {},
    "olmo_hybrid": {"linear_num_key_heads": 1},
    "mamba2": {"num_heads": 2, "head_dim": 32, "num_hidden_layers": 1},
    "lfm2": {},
}


@pytest.fixture(autouse=True)
def small_calls_are_ours(monkeypatch):
    monkeypatch.setattr("mlx_ops.lm.layers.masks.MAX_DECODED_TOKENS", 1)
    monkeypatch.setattr("mlx_ops.patching.forward.MIN_ELEMENTS", 1)


def names(programs):
    return {each.name for each in programs}


@pytest.mark.kernels
@pytest.mark.parametrize("family", SMALL)
def test_they_train_prefill_and_pack_on_the_kernels(backend, programs, family):
    model = tiny(family, **SMALL[family])
    with mx.stream(mx.cpu):
        mx.eval(cached := in_pieces(model))
        want = training_step(model, default_loss)
    report = lm.patch(model, skip=["experts"], verify=False)
    assert any(each.startswith("convolution") for each in report.changed)
    assert_same_step(training_step(model, lm.loss), want, 1e-3)
    assert {"convolution_input_gradient", "convolution_weight_gradient"} <= names(programs)
    assert ("recurrent_walk_backward" in names(programs)) == (family != "lfm2")
    assert ("head_norm_backward" in names(programs)) == (family not in ("lfm2", "mamba2"))
    assert_sums_close(in_pieces(model), cached, 2e-4)
    assert packs(model)


@pytest.mark.parametrize("family", ["qwen3_5", "mamba2"])
def test_the_convolution_takes_its_input_unjoined_and_applies_silu(mac, monkeypatch, family):
    lm.patch(model := tiny(family, **SMALL[family]), verify=False)
    calls, convolve = [], mlx_ops.causal_conv1d

    def noting(x, *arrays, activation=None, **options):
        mx.export_to_dot(graph := io.StringIO(), x)
        calls.append((activation, {"Concatenate", "Pad"} & set(graph.getvalue().split('"'))))
        return convolve(x, *arrays, activation=activation, **options)

    monkeypatch.setattr("mlx_ops.lm.layers.mixers._causal_conv1d", noting)
    model(tokens(1, 20))
    assert calls == [(None, set()), ("silu", set())]


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear", "falcon_h1", "lfm2"])
def test_packed_gradients_with_checkpointing_are_those_of_the_documents_alone(monkeypatch, family):
    model, row = tiny(family), tokens(1, 19)
    segments = mx.array([0] * 5 + [1] * 14)

    def alone(model):
        return sum(
            default_loss(model, x, mx.array([[0, x.size]]))[0] * (x.size - 1)
            for x in mx.split(row, [5], 1)
        )

    def step(loss):
        value, gradients = nn.value_and_grad(model, loss)(model)
        return value, 0, dict(tree_flatten(gradients))

    with mx.stream(mx.cpu), without_compile():
        want = step(alone)
        lm.patch(model)
        kind = type(model.layers[0])
        monkeypatch.setattr(kind, "__call__", kind.__call__)  # to put it back afterwards
        grad_checkpoint(model.layers[0])
        assert_same_step(step(lambda m: -lm.logprobs(m, row, segments=segments).sum()), want)
        assert_sums_close(
            lm.logprobs(model, row[:, :9], segments=segments[:9])[:, 5:],
            lm.logprobs(model, row[:, 5:9]),
            1e-4,
        )
    clone = pickle.loads(pickle.dumps(model))
    assert [replacements_in(type(m)) for m in clone.modules()] == [
        replacements_in(type(m)) for m in model.modules()
    ]


@pytest.mark.parametrize("family", ["qwen3_5", "mamba2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_fills_the_caches_as_its_rows_alone_do(family, side):
    model, rows = tiny(family), tokens(2, 13)
    kept = slice(4, 12) if side == "left" else slice(0, 8)
    with mx.stream(mx.cpu), without_compile():
        want = exact(model(mx.concatenate([rows[1:, kept], rows[1:, 12:]], 1))[0, -1])
        lm.patch(model, verify=False)
        caches = [type(each).merge([each] * 2) for each in cache.make_prompt_cache(model)]
        for each in caches:
            if side == "right":
                each.prepare(lengths=[12, 8], right_padding=[0, 4])
            else:
                each.left_padding = mx.array([0, 4])
        model(rows[:, :12], cache=caches)
        for each in caches:
            each.finalize()
        assert_sums_close(model(rows[:, 12:], cache=caches)[1, 0], want, 2e-4)


def test_on_a_mac_inference_keeps_mlx_lms_kernel(mac):
    calls, loop = [], gated_delta.gated_delta_ops

    def kernel(q, k, v, g, beta, state, mask):
        calls.append(q.shape[1])
        return loop(q, k, v, g, beta, state, mask)

    ours = functools.partial(recurrent.gated_delta_kernel, kernel)
    inputs = Sizes(1, 20, (1, 1), (32, 32)).inputs(mx.float32)
    for _ in range(2):  # A thread's first call counts as one under a transform.
        calls.clear()
        ours(*inputs, None)
    mx.grad(lambda q: ours(q, *inputs[1:], None)[0].sum())(inputs[0])
    assert calls == [20]


def test_a_scan_whose_formula_has_changed_stays_stock(monkeypatch):
    stock = ssm.ssm_attn

    @functools.wraps(stock)
    def doubled(x, *args, **options):
        y, state = stock(x, *args, **options)
        return y + x, state

    monkeypatch.setattr(ssm, "ssm_attn", doubled)
    with pytest.warns(UserWarning, match="recurrent stays stock, as it changes"):
        lm.patch(tiny("mamba2"))
