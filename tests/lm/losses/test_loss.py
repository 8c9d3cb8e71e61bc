"""lm.loss and lm.logprobs."""

import warnings

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models import llama
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_ops
from mlx_ops import lm
from mlx_ops.families import oracle
from mlx_ops.lm.packing.batches import counted_batches
from mlx_ops.measure.accuracy import exact
from tests.helpers import assert_close, assert_sums_close, normal
from tests.lm.architectures import tiny, tokens
from tests.lm.survey import assert_same_step, training_step

LENGTHS = mx.array([[0, 20], [5, 13], [1, 1]])


@pytest.fixture
def linear_calls(monkeypatch):
    """The hidden states and the options of each call of linear_cross_entropy."""
    seen, op = [], mlx_ops.linear_cross_entropy

    def recording(hidden, *args, **options):
        seen.append((hidden, options))
        return op(hidden, *args, **options)

    monkeypatch.setattr(mlx_ops, "linear_cross_entropy", recording)
    return seen


def followed_by(function):
    """A Llama whose logits go through `function(model, logits)`."""

    class Model(llama.Model):
        def __call__(self, inputs, cache=None):
            return function(self, super().__call__(inputs, cache))

    model = Model(tiny("llama").args)
    model.shift, model.gain = mx.zeros(96), mx.array(1.0)
    return model


@pytest.mark.parametrize(
    "function",
    [
        lambda model, logits: logits + model.shift,
        lambda model, logits: logits * model.gain,
        lambda model, logits: mx.clip(logits, -0.5, 0.5),
        lambda model, logits: logits[..., ::-1],
    ],
    ids=["a bias that is zero for now", "a learned scale", "a clip", "another order"],
)
def test_a_model_that_does_more_makes_its_own_logits_and_says_so_once(backend, function):
    model = followed_by(function)
    assert "takes its own logits" in str(lm.patch(model))
    with pytest.warns(UserWarning, match="more than a scale or a softcap"):
        assert_same_step(training_step(model, lm.loss), training_step(model, default_loss))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lm.loss(model, tokens(3, 21), LENGTHS)


def test_the_scale_and_the_cap_are_those_of_each_call(backend, linear_calls):
    model = followed_by(lambda model, logits: 3 * mx.tanh(logits * model.rate))
    for model.rate in (0.5, -2.0):
        assert_same_step(training_step(model, lm.loss), training_step(model, default_loss))
        assert linear_calls[-1][1]["scale"] == pytest.approx(3 * model.rate)
        assert linear_calls[-1][1]["softcap"] == pytest.approx(3)


@pytest.mark.gpu
def test_the_head_is_found_inside_a_compiled_step(backend, linear_calls):
    model = tiny("gemma2")
    step = mx.compile(
        lambda: nn.value_and_grad(model, lm.loss)(model, tokens(3, 21), LENGTHS)[0],
        model.state,
        model.state,
    )
    assert_close(step()[0], default_loss(model, tokens(3, 21), LENGTHS)[0], 1e-4)
    assert [options["training"] for _, options in linear_calls] == [True]


def test_the_search_for_the_head_spoils_no_shapeless_function(monkeypatch):
    stock = nn.gelu_approx  # A new function has no trace from an earlier test.
    monkeypatch.setattr(nn, "gelu_approx", mx.compile(lambda x: stock(x), shapeless=True))
    model = tiny("gemma2")
    nn.value_and_grad(model, lm.loss)(model, tokens(3, 21), LENGTHS)
    assert model(tokens(1, 1)).shape[1] == 1


@pytest.mark.lazy
def test_only_a_model_that_is_differentiated_makes_gradients(backend, linear_calls):
    policy, reference = tiny("llama"), tiny("llama")

    def loss():
        return sum(lm.loss(model, tokens(3, 21), LENGTHS)[0] for model in (policy, reference))

    nn.value_and_grad(policy, loss)()
    assert [options["training"] for _, options in linear_calls] == [True, False]


def test_the_head_sees_only_the_tokens_that_count(backend, linear_calls):
    data = [(row, 90) for row in tokens(2, 100).tolist()]
    ((batch, lengths, *more),) = counted_batches(data, 2, 512)
    model = tiny("llama")
    got, want = (
        nn.value_and_grad(model, loss)(model, batch, lengths, *extra)
        for loss, extra in ((lm.loss, more), (default_loss, []))
    )
    assert (linear_calls[0][0].shape, got[0][1].item()) == ((32, 32), 20)
    assert_close(got[0][0], want[0][0], 1e-4)
    assert_sums_close(*(each[1]["model"]["norm"]["weight"] for each in (got, want)), 1e-4)


@pytest.mark.filterwarnings("ignore:.*makes all its logits")
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "cohere", "talkie"])
def test_logprobs_at_a_temperature(backend, family):
    model, batch = tiny(family), tokens(2, 10)
    logits = exact(model(batch[:, :-1])) / 0.7
    want = -oracle.cross_entropy(logits, exact(batch[:, 1:]))[0]
    assert_close(lm.logprobs(model, batch, temperature=0.7), want, 1e-4, 1e-5)
    got = lm.logprobs(model, batch, temperature=0.7, return_entropy=True)
    assert_close(got[0], want, 1e-4, 1e-5)
    assert_close(got[1], oracle.entropy(logits)[0], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tokens": mx.arange(4)}, ValueError, r"shape \(B, T\)"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"segments": mx.arange(3)}, ValueError, r"segments must have shape \(1, 4\)"),
        ({"segments": mx.zeros(4)}, TypeError, "segments must hold integers"),
    ],
)
def test_bad_arguments_to_logprobs(change, error, message):
    with pytest.raises(error, match=rf"^\[lm.logprobs\] .*{message}"):
        lm.logprobs(tiny("llama"), **{"tokens": tokens(1, 4)} | change)


@pytest.mark.parametrize("shape", [(3, 1), (0, 9), (0, 0)])
def test_too_few_tokens_give_an_empty_result(shape):
    model, batch = tiny("llama"), mx.zeros(shape, mx.int32)
    found = lm.logprobs(model, batch, return_entropy=True)
    assert [each.shape for each in found] == [(shape[0], max(shape[1] - 1, 0))] * 2
    assert [each.item() for each in lm.loss(model, batch, LENGTHS[: len(batch)])] == [0, 0]


@pytest.mark.parametrize("patched", [False, True])
def test_checkpointing_repeats_the_masks_of_dropout(monkeypatch, patched):
    def step(loss):
        mx.random.seed(1)
        return training_step(model, loss), mx.random.uniform().item()

    model = tiny("llama").freeze()
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 2.0, "dropout": 0.3})
    model.update(tree_map(lambda w: normal(w.shape, std=0.1), model.trainable_parameters()))
    want = step(default_loss)
    assert not patched or lm.patch(model)
    monkeypatch.setattr(llama.TransformerBlock, "__call__", llama.TransformerBlock.__call__)
    grad_checkpoint(model.layers[0])
    got = step(lm.loss)
    assert_same_step(got[0], want[0], 1e-3)
    assert got[1] == want[1]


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
    with pytest.raises(TypeError, match=r"\[lm.logprobs\] model must be .* with its tokenizer"):
        lm.logprobs((tiny("llama"), "tokenizer"), tokens(1, 9))
    with pytest.raises(ValueError, match=r"\[lm.loss\] .* got \(1, 9\) and \(1,\)"):
        lm.loss(tiny("llama"), tokens(1, 9), mx.array([9]))
