"""completion_logprobs, without_adapters, lm.divergence and the mask of logprobs."""

import copy
import math

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.trainer import grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers
from scipy import special

import mlx_ops
from mlx_ops import lm
from mlx_ops.families import oracle
from mlx_ops.lm.packing import check as packing
from mlx_ops.measure.accuracy import exact
from mlx_ops.patching.patcher import parts_in
from mlx_ops.runtime.trees import arrays_in
from tests.helpers import assert_close, assert_sums_close, coins, normal, slow
from tests.lm.architectures import VOCABULARY, tiny, tokens
from tests.lm.survey import (
    COMPLETIONS,
    PROMPTS,
    assert_same_step,
    check_completions,
    plain_completions,
)


def adapted(model, dora=False, **options):
    """The model, frozen, with adapters that change its results."""
    model.freeze()
    lora = {"rank": 4, "scale": 2.0, "dropout": 0.0} | options
    linear_to_lora_layers(model, len(model.layers), lora, dora)
    model.update(tree_map(lambda a: a + normal(a.shape, std=0.1), model.trainable_parameters()))
    return model


@pytest.fixture
def head_rows(monkeypatch):
    """The number of rows in each call of the head."""
    seen, op = [], mlx_ops.linear_logprobs

    def counting(hidden, *args, **options):
        seen.append(math.prod(hidden.shape[:-1]))
        return op(hidden, *args, **options)

    monkeypatch.setattr(mlx_ops, "linear_logprobs", counting)
    return seen


@pytest.mark.parametrize(
    ("family", "checkpoint"), [("gemma3_text", True), ("qwen3_5", True), ("deepseek_v3", False)]
)
def test_completions_share_their_prompt_on_our_kernels(backend, monkeypatch, family, checkpoint):
    """test_architectures.py has every architecture on the reference."""
    want = plain_completions(model := tiny(family))
    lm.patch(model, verify=False)
    if checkpoint:
        kind = type(model.layers[0])
        monkeypatch.setattr(kind, "__call__", kind.__call__)  # to put it back afterwards
        grad_checkpoint(model.layers[0])
    assert check_completions(model, want)


@pytest.mark.parametrize(
    ("family", "patched"),
    [
        ("gemma3_text", True),
        slow("qwen3_5", True),
        ("llama", False),
    ],
)
def test_padded_arrays_serve_a_compiled_step(backend, monkeypatch, family, patched):
    groups = [COMPLETIONS[0], [*COMPLETIONS[1], []]]
    want = plain_completions(model := tiny(family), PROMPTS, groups)
    if patched:
        lm.patch(model, verify=False)
    prompts = mx.array([[-100, *PROMPTS[0], -100], [-100] * 3 + PROMPTS[1] + [-100] * 5])
    completions = mx.array([[[-100] * (7 - len(c)) + c for c in group] for group in groups])
    check_completions(model, want, prompts, completions)

    # A CPU would start a C++ compiler for each fused chain, so the values are only hidden here.
    monkeypatch.setattr("mlx_ops.lm.losses.arguments.on_host", lambda *_: None)
    assert check_completions(model, want, prompts, completions) == patched
    got, mask = lm.completion_logprobs(model, prompts[:, :1], completions)
    assert mask.tolist() == [[i < len(c) for i in range(7)] for g in groups for c in g]
    assert mx.array_equal(mx.isnan(got), mask)


@pytest.mark.lazy
def test_a_compiled_call_reads_each_new_batch(backend):
    lm.patch(model := tiny("llama"), verify=False)
    compiled = mx.compile(lambda *batch: lm.completion_logprobs(model, *batch))
    for prompt, answer in (([5, 6, 7], [8, -100]), ([-100, 9, 3], [2, 4])):
        batch = mx.array([prompt]), mx.array([[answer, [1, 1]]])
        (got, mask), (want, expected) = compiled(*batch), lm.completion_logprobs(model, *batch)
        assert (got.shape, got.dtype, mask.dtype) == (want.shape, want.dtype, expected.dtype)
        if backend == "gpu":
            assert_close(got, want, 1e-4)
            assert mx.array_equal(mask, expected)


@pytest.mark.parametrize("patched", [False, True])
def test_the_tokens_that_go_through_the_model(monkeypatch, head_rows, patched):
    model, seen, look_up = tiny("llama"), [], nn.Embedding.__call__
    want = plain_completions(model)
    if patched:
        lm.patch(model, verify=False)
    assert check_completions(model, want) == patched
    monkeypatch.setattr(nn.Embedding, "__call__", lambda m, x: seen.append(x.size) or look_up(m, x))
    lm.completion_logprobs(model, [[1] * 50], [[[2, 3, 4]] * 7])
    assert (seen, head_rows[-1]) == ([64 if patched else 7 * 52], 22)


def test_a_model_that_takes_positions_of_its_own_repeats_the_prompt():
    class Drifting(nn.RoPE):
        def __call__(self, x, offset=0):
            return mx.fast.rope(x, self.dims, traditional=False, base=99.0, scale=1.0, offset=0)

    model = tiny("llama")
    model.layers[1].self_attn.rope = Drifting(4)
    want = plain_completions(model)
    lm.patch(model, verify=False)
    assert not check_completions(model, want)
    packing.check_packable("", model, 32)


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_the_mask_the_temperature_and_the_entropy(backend, family):
    lm.patch(model := tiny(family), verify=False)
    got, mask, entropy = lm.completion_logprobs(
        model, PROMPTS, COMPLETIONS, temperature=0.7, return_entropy=True
    )
    assert mask.dtype == mx.bool_
    assert mask.tolist() == [[i < len(c) for i in range(7)] for g in COMPLETIONS for c in g]
    assert not mx.where(mask, 0, abs(got) + abs(entropy)).any()
    logits = exact(model(mx.array([PROMPTS[1] + COMPLETIONS[1][1]])))[0, :-1]
    logs = special.log_softmax(logits / 0.7, -1)
    assert_close(got[4, :3], logs[range(3), COMPLETIONS[1][1]], 1e-4)
    assert_close(entropy[4, :3], -(np.exp(logs) * logs).sum(-1), 1e-4)


def test_completions_that_are_all_short(backend):
    lm.patch(model := tiny("lfm2"), verify=False)
    got = lm.completion_logprobs(model, [[4]], [[[], []]], return_entropy=True)
    assert [each.shape for each in got] == [(2, 0)] * 3
    got, _ = lm.completion_logprobs(model, np.array([[4, 5]]), mx.array([[[6], [7]]]))
    assert_close(got, lm.logprobs(model, [[4, 5, 6], [4, 5, 7]])[:, 1:], 1e-4)


@pytest.mark.kernels
def test_varying_lengths_compile_nothing(backend, programs, monkeypatch):
    monkeypatch.setattr("mlx_ops.lm.layers.adapters.MIN_ROWS", 8)
    lm.patch(model := adapted(tiny("llama")), verify=False)

    def step(*lengths):
        prompts, groups = [[1] * lengths[0], [2] * 20], [[[3] * n for n in lengths[1:]]] * 2
        loss = nn.value_and_grad(
            model, lambda: lm.completion_logprobs(model, prompts, groups)[0].sum()
        )
        mx.eval(loss())
        return set(programs)

    assert step(20, 9, 4) == step(31, 2, 13, 0) == step(17, 14)


@pytest.mark.parametrize(
    ("prompts", "completions", "error", "message"),
    [
        ([], [], ValueError, "prompts must not be empty"),
        ([[1], []], [[[1]], [[1]]], ValueError, r"prompts\[1\] must not be empty"),
        ([[1]], [[]], ValueError, r"completions\[0\] must not be empty"),
        ([[1], [2]], [[[1]]], ValueError, "completions must have a list for each of the 2 prompts"),
        ([1, 2], [[[1]], [[1]]], TypeError, r"prompts\[0\] must be a list of token ids, got int"),
        ([[1]], [[1, 2]], TypeError, r"completions\[0\]\[0\] must be a list of token ids"),
        (["Hello"], [[[1]]], TypeError, r"prompts\[0\] must be a list of token ids, got str"),
        ([[1]], [[[1.5]]], TypeError, r"completions\[0\]\[0\] must hold token ids"),
        ([[-1]], [[[1]]], ValueError, r"prompts\[0\] holds the id -1, and .* from 0 to 95"),
        ([[1]], [[[1], [2, VOCABULARY]]], ValueError, r"completions\[0\]\[1\] holds the id 96"),
        (mx.array([[-100]]), mx.array([[[1]]]), ValueError, r"prompts\[0\] must not be empty"),
        (mx.array([[1]]), mx.array([[[-1]]]), ValueError, r"completions\[0\]\[0\] holds the id -1"),
        (mx.array([[1]]), mx.array([[1]]), ValueError, r"completions must have shape \(P, G, N\)"),
        (mx.array([[1.0]]), mx.array([[[1]]]), TypeError, "prompts must hold integers"),
    ],
)
def test_bad_lists(prompts, completions, error, message):
    with pytest.raises(error, match=rf"^\[lm.completion_logprobs\] {message}"):
        lm.completion_logprobs(tiny("llama"), prompts, completions)


@pytest.mark.parametrize("form", [mx.array, np.array, np.ndarray.tolist])
def test_a_mask_says_which_targets_count(backend, head_rows, form):
    model, batch, mask = tiny("llama"), tokens(3, 9), np.array(coins((3, 9)))

    def step(**options):
        def loss():
            found = mx.stack(lm.logprobs(model, batch, return_entropy=True, **options))
            found = found if options else found * mx.array(mask[:, 1:])
            return found.sum(), found

        (_, found), gradients = nn.value_and_grad(model, loss)()
        return found, 0, dict(tree_flatten(gradients))

    assert_same_step(step(mask=form(mask)), step())
    assert head_rows[0] == (24 if form is mx.array else mask[:, 1:].sum())
    assert not lm.logprobs(model, batch, mask=form(mask & False)).any()


@pytest.mark.parametrize("op", [lm.logprobs, lambda m, *a, **k: lm.divergence(m, m, *a, **k)])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": [[True] * 3]}, ValueError, r"mask must have shape \(1, 4\), got \(1, 3\)"),
        ({"mask": [[True], []]}, ValueError, "the rows of mask must have one length"),
        ({"mask": mx.ones((1, 4))}, TypeError, "mask must be bool"),
        ({"tokens": [[1, 2], [3]]}, ValueError, "the rows of tokens must have one length"),
        ({"tokens": [[1, 2, 96, 3]]}, ValueError, "tokens holds the id 96"),
        ({"tokens": mx.array([[-2, 1]])}, ValueError, "tokens holds the id -2"),
    ],
)
def test_bad_tokens_and_masks(op, change, error, message):
    with pytest.raises(error, match=rf"^\[lm.\w+\] {message}"):
        op(tiny("llama"), **{"tokens": [[1, 2, 3, 4]]} | change)


def test_padding_may_hold_any_id_and_a_compiled_call_is_not_read():
    model = tiny("llama")
    want = np.r_[exact(lm.logprobs(model, [[1, 2, 3]]))[0], 0, 0][None]
    padded, mask = mx.array([[1, 2, 3, -1, -1]]), np.arange(5)[None] < 3
    assert_close(lm.logprobs(model, padded, mask=mask), want, 1e-5)
    assert mx.compile(lambda t: lm.logprobs(model, t))(padded).shape == want.shape


@pytest.mark.parametrize(
    ("family", "quantized", "options"),
    [
        ("llama", False, {"keys": ["self_attn.q_proj", "model.embed_tokens", "lm_head"]}),
        ("llama", True, {"dora": True}),
        ("qwen3_moe", False, {}),
    ],
)
def test_without_adapters_is_the_model_before_them(backend, family, quantized, options):
    model, batch = tiny(family), tokens(2, 70)
    if quantized:
        nn.quantize(model, 32, 8)
    before, weights = lm.logprobs(model, batch), {*map(id, arrays_in(model.parameters()))}
    lm.patch(adapted(model, **options), verify=False)
    names, after = [*dict(tree_flatten(model.parameters()))], model(batch)
    with lm.without_adapters(model), lm.without_adapters(model):
        got = lm.logprobs(model, batch)
        assert {*map(id, arrays_in(model.parameters()))} == weights
    assert_sums_close(got, before, 1e-4)
    with pytest.raises(KeyError), lm.without_adapters(model):
        raise KeyError
    assert [*dict(tree_flatten(model.parameters()))] == names
    assert mx.array_equal(model(batch), after)


def test_a_reference_under_gradient_checkpointing_stays_without_adapters(monkeypatch):
    model, batch = adapted(tiny("llama")), tokens(2, 9)
    model.model.embed_tokens.unfreeze(), model.layers[1].input_layernorm.unfreeze()

    def loss():
        with lm.without_adapters(model):
            before = lm.logprobs(model, batch)
        return (lm.logprobs(model, batch) - 2 * before).sum()

    want = nn.value_and_grad(model, loss)()[1]
    kind = type(model.layers[0])
    monkeypatch.setattr(kind, "__call__", kind.__call__)  # to put it back afterwards
    grad_checkpoint(model.layers[0])
    got = nn.value_and_grad(model, loss)()[1]
    for own, each in zip(arrays_in(got), arrays_in(want), strict=True):
        assert_sums_close(own, each, 1e-4)


def test_only_the_latest_round_of_adapters_goes():
    model, batch = adapted(tiny("llama")), tokens(2, 9)
    before = model(batch)
    after = adapted(model)(batch)
    with lm.without_adapters(model), lm.without_adapters(model):
        assert mx.array_equal(model(batch), before)
    assert mx.array_equal(model(batch), after)
    assert not mx.allclose(before, after)

    linear_to_lora_layers(model := adapted(tiny("llama")), 1, {"rank": 2, "scale": 1, "dropout": 0})
    with pytest.raises(ValueError, match="Fuse the earlier ones first"), lm.without_adapters(model):
        pass


def test_without_kernels_many_completions_make_no_long_row():
    lm.patch(model := tiny("llama"), verify=False)
    prompts, answer = [np.arange(9)], np.arange(6)
    with mlx_ops.use_backend("reference"):
        assert packing.shared_row(model, prompts, [[answer] * 8]) is not None
        assert packing.shared_row(model, prompts, [[answer] * 400]) is None


def test_a_model_without_any_adapters_gets_a_warning():
    with pytest.warns(UserWarning, match="has no adapters"), lm.without_adapters(tiny("llama")):
        pass


def test_what_is_done_to_the_model_inside_the_block_lasts():
    model = adapted(tiny("gpt_oss").eval(), dropout=0.5)
    names, modes = [*dict(tree_flatten(model.parameters()))], [m.training for m in model.modules()]
    with lm.without_adapters(model):
        pass
    assert [module.training for module in model.modules()] == modes
    with lm.without_adapters(model):
        lm.patch(model.eval(), verify=False)
        model.layers[0].self_attn.sinks = sinks = mx.ones_like(model.layers[0].self_attn.sinks)
    assert not any(module.training for module in model.modules())
    assert model.layers[0].self_attn.sinks is sinks
    assert "attention" in parts_in(model.layers[0])
    assert [*dict(tree_flatten(model.parameters()))] == names


def test_the_divergence_from_a_models_own_reference():
    model, batch = adapted(tiny("llama")), tokens(2, 9)
    policy, want = copy.copy(model), lm.divergence(model, tiny("llama"), batch)
    with lm.without_adapters(model) as reference:
        assert_close(lm.divergence(policy, reference, batch), want, 1e-5)
        with pytest.raises(ValueError, match=r"one model, .* copy\.copy"):
            lm.divergence(model, reference, batch)
    assert want.min() > 0


def test_divergence_under_vmap():
    student, teacher, batches = tiny("llama"), tiny("qwen3"), tokens(6, 5).reshape(3, 2, 5)
    want = mx.stack([lm.divergence(student, teacher, batch) for batch in batches])
    assert_close(mx.vmap(lambda x: lm.divergence(student, teacher, x))(batches), want, atol=1e-6)


def test_vocabularies_that_differ_by_more_than_padding_are_refused():
    with pytest.raises(ValueError, match="student has 96 classes and the teacher 2000"):
        lm.divergence(tiny("llama"), tiny("llama", vocab_size=2000), tokens(1, 4))


@pytest.mark.parametrize("bad", [-100, -1, VOCABULARY])
def test_no_result_follows_an_id_outside_the_vocabulary(bad):
    model, row = tiny("llama"), mx.array([[5, 6, bad, 7, 8]])
    with pytest.raises(ValueError, match=f"holds the id {bad}"):
        lm.logprobs(model, row)
    for function in (lm.logprobs, lambda model, row: lm.divergence(model, model, row)):
        found = mx.compile(lambda row, f=function: f(model, row))(row)[0]
        assert mx.isnan(found[2:]).all()
    assert mx.isnan(lm.loss(model, row, [[3, 4]])[0])
    if bad == -1:  # For the others, this small model's embedding reads outside its table.
        assert mx.isfinite(lm.loss(model, row, [[1, 1]])[0])


def test_a_traced_prompt_with_an_id_outside_the_vocabulary_gives_nan():
    model, completions = tiny("llama"), mx.array([[[7, 8]], [[7, -100]]])
    prompts = mx.array([[5, 6], [-1, 6]])
    found = mx.compile(lambda x: lm.completion_logprobs(model, x, completions)[0])(prompts)
    assert mx.isnan(found).tolist() == [[False, False], [True, False]]


def test_a_reference_inside_the_loss_gets_no_gradient_and_no_second_trial(monkeypatch):
    lm.patch(model := adapted(tiny("llama")), verify=False)

    def loss(with_reference):
        own = lm.completion_logprobs(model, PROMPTS, COMPLETIONS)[0]
        with lm.without_adapters(model):
            return (
                own - with_reference * lm.completion_logprobs(model, PROMPTS, COMPLETIONS)[0]
            ).sum()

    step = nn.value_and_grad(model, loss)
    want = step(0.0)[1]
    monkeypatch.setattr(packing, "_Documents", None)
    for got, each in zip(arrays_in(step(1.0)[1]), arrays_in(want), strict=True):
        assert mx.array_equal(got, each)


@pytest.mark.filterwarnings("ignore:.*makes all its logits")
@pytest.mark.parametrize(
    ("student", "teacher", "options"),
    [
        (("granite", {}), ("gemma2", {"vocab_size": 128}), {"temperature": 2.0}),
        (("gemma2", {"vocab_size": 100}), ("granite", {}), {"kind": "js", "beta": 0.2}),
        (
            ("phi3small", {}),
            ("phi3small", {"hidden_size": 64}),
            {"kind": "reverse_kl", "temperature": 0.5},
        ),
    ],
)
def test_divergence_is_that_of_the_logits(backend, student, teacher, options):
    s, t, batch = tiny(student[0], **student[1]), tiny(teacher[0], **teacher[1]), tokens(2, 9)
    mask, both = np.array(coins((2, 9))), nn.Sequential(s, t)
    classes = min(model(batch).shape[-1] for model in (s, t))
    logits = [model(batch[:, :-1])[..., :classes] for model in (s, t)]
    given = {k: v for k, v in options.items() if k != "temperature"}
    want, slope, _ = oracle.divergence(
        *map(exact, logits), scale=1 / options.get("temperature", 1), **given
    )
    cotangent = mx.array(slope * mask[:, 1:, None], mx.float32)
    plain = nn.value_and_grad(both, lambda: (s(batch[:, :-1])[..., :classes] * cotangent).sum())

    def loss():
        found = lm.divergence(s, t, batch, mask=mask, **options)
        return found.sum(), found

    (_, got), gradients = nn.value_and_grad(both, loss)()
    assert not any(each.any() for each in arrays_in(gradients["layers"][1]))
    assert_same_step(
        (got, 0, dict(tree_flatten(gradients))),
        (want * mask[:, 1:], 0, dict(tree_flatten(plain()[1]))),
    )


def test_divergence_keeps_documents_apart(backend):
    (
        lm.patch(student := tiny("llama"), verify=False),
        lm.patch(teacher := tiny("qwen3"), verify=False),
    )
    row, segments = tokens(1, 12), mx.array([0] * 4 + [1] * 6 + [-1] * 2)
    got = lm.divergence(student, teacher, row, segments=segments, mask=mx.arange(12)[None] > 1)
    first, second = (
        exact(lm.divergence(student, teacher, x))[0] for x in (row[:, :4], row[:, 4:10])
    )
    assert_close(got[0], np.r_[0, first[1:], 0, second, 0, 0], 2e-4)
