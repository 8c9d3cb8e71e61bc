"""Segments, and lm.packed_batches."""

import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint

from mlx_ops import lm
from mlx_ops.lm.losses.head import find_head
from tests.helpers import assert_close
from tests.lm.architectures import tiny, tokens
from tests.lm.survey import assert_same_step, packs


def documents(*lengths):
    """Each starts with its own number, and its prompt is its first third."""
    rows = tokens(len(lengths), max(lengths)).tolist()
    return [([i, *row[1:n]], n // 3) for i, (row, n) in enumerate(zip(rows, lengths, strict=True))]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "ministral3"])
def test_each_document_gets_what_it_gets_alone(backend, family):
    lm.patch(model := tiny(family))
    assert packs(model)


def test_an_id_that_comes_back_starts_a_new_document(backend):
    lm.patch(model := tiny("llama"))
    row = tokens(1, 15)
    got = lm.logprobs(model, row, segments=mx.array([[7] * 5 + [2] * 5 + [7] * 5]))
    assert_close(got[:, 10:], lm.logprobs(model, row[:, 10:]), 1e-4)


@pytest.mark.parametrize(
    ("family", "checkpoint"), [("gemma3_text", False), ("gemma3_text", True), ("gemma4_text", True)]
)
def test_a_packed_step_is_the_sum_of_its_documents(backend, monkeypatch, family, checkpoint):
    model, data = tiny(family), documents(9, 14, 6, 11)

    def alone(model):
        each = [default_loss(model, mx.array([t]), mx.array([[p, len(t)]])) for t, p in data]
        count = sum(n for _, n in each)
        return sum(mean * n for mean, n in each) / count, count

    def step(loss, *batch):
        (value, count), gradients = nn.value_and_grad(model, loss)(model, *batch)
        return value, count.item(), tree_map(mx.array, dict(tree_flatten(gradients)))

    want = step(alone)
    lm.patch(model)
    if checkpoint:
        kind = type(model.layers[0])
        monkeypatch.setattr(kind, "__call__", kind.__call__)  # to put it back afterwards
        grad_checkpoint(model.layers[0])
    (batch,) = lm.packed_batches(data, 3, 24)
    assert_same_step(step(lm.loss, *batch), want)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("gpt2", "absolute positions"),
        ("hunyuan", "depend on where it starts"),
        ("llama4", "a mask of its own"),
        ("jamba", "recurrent state"),
        ("bailing_moe_linear", "NaN on the check's made-up weights"),
    ],
)
def test_a_model_that_cannot_keep_documents_apart_says_why(family, reason):
    lm.patch(model := tiny(family))
    with pytest.raises(ValueError, match=rf"^\[lm.logprobs\] .* cannot take segments: .*{reason}"):
        lm.logprobs(model, tokens(1, 4), segments=mx.arange(4))


def test_it_is_what_a_layer_does_that_counts_and_not_its_name():
    class Turn(nn.Module):
        def __call__(self, x, offset=0):
            return mx.fast.rope(x, 8, traditional=False, base=100, scale=1, offset=offset)

    class Counting(nn.RMSNorm):
        def __call__(self, x):
            return super().__call__(x) + 0.1 * mx.sin(mx.arange(x.shape[1]))[:, None]

    model = tiny("llama")
    model.layers[0].self_attn.rope = Turn()
    lm.patch(model)
    assert packs(model)
    model.layers[1].post_attention_layernorm = Counting(32)
    assert not packs(model)


def test_rope_that_changes_with_the_length_packs_only_shorter_rows():
    scaling = {"type": "dynamic", "factor": 4.0}
    lm.patch(model := tiny("llama", max_position_embeddings=20, rope_scaling=scaling))
    with pytest.raises(ValueError, match="in rows of 35 tokens"):
        lm.logprobs(model, tokens(1, 36), segments=mx.arange(36) // 12)
    assert packs(model)
    with pytest.raises(ValueError, match="in rows of 21 tokens"):
        lm.logprobs(model, tokens(1, 22), segments=mx.arange(22) // 12)


@pytest.mark.lazy
def test_the_trial_runs_inside_a_compiled_step_and_draws_no_random_number(backend):
    lm.patch(model := tiny("llama"))
    nn.quantize(model, 32, 4)
    row, state, found = tokens(1, 12), mx.random.state[0].tolist(), []

    def step():  # It is only traced, since running it on the CPU would start a C++ compiler.
        found.append(lm.logprobs(model, row, segments=mx.arange(12) // 5).shape)

    mx.compile(step, model.state)()
    assert (found, mx.random.state[0].tolist()) == ([(1, 11)], state)


def test_the_head_is_found_when_the_first_call_is_packed(backend):
    lm.patch(model := tiny("llama"))
    nn.quantize(model, 32, 4)  # The head that the patch found is gone.
    row = tokens(1, 12)
    got = lm.logprobs(model, row, segments=mx.arange(12) // 6)
    assert find_head(model).name == "lm_head"
    assert_close(got[:, 6:], lm.logprobs(model, row[:, 6:]), 1e-4)


def test_segments_need_every_layer_patched():
    model, arguments = tiny("llama"), (tokens(1, 4), [[0, 4]], mx.arange(4))
    with pytest.raises(ValueError, match=r"Call mlx_ops\.lm\.patch first"):
        lm.loss(model, *arguments)
    lm.patch(model)
    lm.unpatch(model.layers[1])
    with pytest.raises(ValueError, match="some of its attention is not patched"):
        lm.loss(model, *arguments)


def contents(batches):
    found = []
    for batch, _, segments, _ in batches:
        for row, ids in zip(np.array(batch), np.array(segments), strict=True):
            found += [row[ids == i].tolist() for i in range(ids.max() + 1)]
    return found


def test_every_document_comes_once_and_rows_are_full():
    data = documents(*np.random.default_rng(0).integers(2, 60, 90))
    batches = list(lm.packed_batches(data, 4, 64, seed=1))
    assert sorted(contents(batches)) == [tokens for tokens, _ in data]
    assert len(batches) * 4 * 64 < 1.1 * sum(len(tokens) for tokens, _ in data) + 4 * 64
    assert {batch[0].shape for batch in batches} == {(4, 64)}

    shares = [
        list(
            lm.packed_batches(
                data, 4, 64, False, 1, SimpleNamespace(rank=lambda r=r: r, size=lambda: 2)
            )
        )
        for r in (0, 1)
    ]
    for whole, *parts in zip(batches, *shares, strict=True):
        assert sorted(contents(parts)) == sorted(contents([whole]))


def test_a_few_short_documents_get_short_rows():
    with pytest.warns(UserWarning, match="1 empty documents are skipped"):
        (batch,) = lm.packed_batches([*(data := documents(40, 30, 20, 9)), ([], 0)], 2, 2048)
    assert batch[0].shape == (2, 64)
    assert sorted(contents([batch])) == [tokens for tokens, _ in data]


def test_a_data_set_must_be_tokenized():
    with pytest.raises(TypeError, match=r"^\[lm.packed_batches\] item 0 must be tokens.* got dict"):
        next(lm.packed_batches([{"prompt": "a", "completion": "b"}], 1, 8))


@pytest.mark.parametrize("item", [[1.5, 2.0], [[1, 2], [3, 4]], [[1], [2, 3], [4]], ([1, 2], 0.5)])
def test_an_item_that_is_not_tokens_is_named(item):
    with pytest.raises((TypeError, ValueError), match=r"^\[lm.packed_batches\] .*item 1 must be"):
        next(lm.packed_batches([[1, 2], item], 1, 8))


def test_a_loop_goes_on_and_a_long_text_is_split_with_no_target_lost():
    batches = [*itertools.islice(lm.packed_batches([[1, 2], [3, 4, 5, 6, 7]], 2, 4, True), 3)]
    assert sorted(contents(batches)) == [[1, 2]] * 3 + [[3, 4, 5, 6]] * 3 + [[6, 7]] * 3


def test_a_long_document_with_a_prompt_is_cut_or_dropped():
    with pytest.warns(UserWarning, match="1 documents") as caught:
        batches = [*lm.packed_batches([([1, 2, 3, 4, 5], 2), ([6, 7, 8, 9, 10], 4)], 2, 4)]
    assert (contents(batches), len(caught)) == ([[1, 2, 3, 4]], 2)


def test_a_seed_alone_decides_the_order_of_each_pass():
    def passes(between):
        loop, found = lm.packed_batches(documents(*[8] * 12), 12, 8, loop=True, seed=3), []
        for _ in range(4):
            found.append(str(next(loop)[0].tolist()))
            between()
        return found

    alone = passes(lambda: None)
    assert len(set(alone)) == 4
    assert passes(lambda: (np.random.seed(1), [*lm.packed_batches([[1]], 1, 8, seed=1)])) == alone


def test_a_mask_of_the_models_own_is_refused_with_segments():
    lm.patch(model := tiny("llama"), verify=False)
    with pytest.raises(ValueError, match=r"^\[lm.loss\] segments cannot be .* the model's mask"):
        lm.loss(model, tokens(1, 4), [[0, 4]], mx.arange(4), mask=mx.ones((4, 4), mx.bool_))


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
def test_a_passing_error_in_the_check_is_not_remembered(monkeypatch, error):
    lm.patch(model := tiny("llama"), verify=False)
    with monkeypatch.context() as short_of_memory:
        short_of_memory.setattr("mlx_ops.lm.packing.check.light_copy", Mock(side_effect=error))
        with pytest.raises((MemoryError, ValueError)):
            lm.logprobs(model, tokens(1, 4), segments=mx.arange(4))
    assert packs(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([], 1, 8), "empty"), (([[1]], 0, 8), "batch_size"), (([[1]], 1, 1), "max_seq_length")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=rf"^\[lm.packed_batches\] .*{message}"):
        next(lm.packed_batches(*arguments))
