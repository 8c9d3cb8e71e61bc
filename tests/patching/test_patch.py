"""`mlx_ops.patch` on models of `mlx.nn` and of a user's own."""

import subprocess
import sys
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.core.fast import scaled_dot_product_attention as by_name
from mlx.utils import tree_flatten

import mlx_ops
from mlx_ops.ops.attention import attention
from tests.helpers import assert_sums_close, coins, normal
from tests.pages import run_examples

X = normal((2, 40, 64), std=1.0)
MASK = coins((40, 40)) | mx.eye(40, dtype=mx.bool_)
TRACED = []  # the shapes for which Python has run `doubled`


def step(model, *inputs):
    def loss():
        return (model(*inputs) * normal(X.shape)).sum()

    value, gradients = nn.value_and_grad(model, loss)()
    return [value, *(each.flatten() for _, each in tree_flatten(gradients))]


def assert_same(got, want):
    for ours, stock in zip(got, want, strict=True):
        assert_sums_close(ours, stock, 3e-4)


class Utilities:
    @staticmethod
    def attend(x):
        return by_name(x, x, x, scale=0.2)


@dataclass
class Output:
    hidden: mx.array
    name: str = "last"


class Own(nn.Module):
    """It reaches attention in one of several ways, draws noise, and returns an object."""

    def __init__(self, way="by name"):
        super().__init__()
        self.way, self.first, self.last = way, nn.Linear(64, 64), nn.Linear(64, 64)

    @staticmethod
    def _static(x):
        return mx.fast.scaled_dot_product_attention(x, x, x, scale=0.2)

    def __call__(self, x, seen=None):
        ways = {
            "by name": lambda x: by_name(x, x, x, scale=0.2),
            "a class of functions": Utilities.attend,
            "a static method": self._static,
            "written out": lambda x: mx.softmax(x @ x.swapaxes(2, 3), -1) @ x,
        }
        if seen is not None:
            seen.append(x)
        heads = (self.first(x) + mx.random.normal(x.shape)).reshape(len(x), 2, -1, 32)
        return Output(self.last(ways[self.way](heads).reshape(x.shape)))


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_transformer_trains_as_before(backend, programs, checkpoint):
    mx.random.seed(0)
    model = nn.Transformer(64, 2, 1, 1, checkpoint=checkpoint)
    inputs = X[:, :30], X, None, MASK, MASK[:, :30] | (mx.arange(30) == 0)
    want = step(model, *inputs)
    assert mlx_ops.patch(model).changed == ("attention (x3)",)
    programs.clear()
    assert_same(step(model, *inputs), want)
    assert any("attention" in each.name for each in programs) == (backend != "reference")
    mlx_ops.unpatch(model)
    assert type(model.encoder.layers[0].attention) is nn.MultiHeadAttention


@pytest.mark.kernels
def test_frozen_norms_are_ours(backend, programs, monkeypatch):
    monkeypatch.setattr("mlx_ops.patching.forward.MIN_ELEMENTS", 1)
    model = nn.Sequential(nn.Linear(64, 512), nn.RMSNorm(512).freeze(), nn.Linear(512, 64))
    want = step(model, X)
    assert not mlx_ops.patch(model, skip=["norms"])
    assert mlx_ops.patch(model).changed == ("RMS norms",)
    assert_same(step(model, X), want)
    assert "head_norm_backward" in {each.name for each in programs}


@pytest.mark.parametrize("way", ["by name", "a class of functions", "a static method"])
def test_an_example_reaches_a_models_own_code(way, monkeypatch):
    model, seen, calls = Own(way), [], []
    assert "own code did not run" in (report := mlx_ops.patch(model))
    assert not report
    mx.random.seed(1)
    want = model(X).hidden
    mx.random.seed(1)
    assert mlx_ops.patch(model, X, seen=seen).changed == ("attention",)
    assert not seen
    ours = attention.in_a_model
    monkeypatch.setattr(attention, "in_a_model", lambda *a, **k: calls.append(1) or ours(*a, **k))
    assert_sums_close(mx.vjp(lambda x: model(x).hidden, [X], [X])[0][0], want, 1e-4)
    assert calls
    mlx_ops.patch(model)  # What an example has reached stays patched.
    assert type(model) is not Own


@mx.vmap
def centered(row):
    return row - row.mean()


@mx.compile
def doubled(x):
    TRACED.append(x.shape)
    return 2 * x


class WithTransforms(nn.Module):
    def __call__(self, x):
        return doubled(centered(by_name(x, x, x, scale=0.2)[0]))


def test_a_models_helpers_keep_their_transforms():
    model, x = WithTransforms(), X[None]
    want = model(x)
    assert mlx_ops.patch(model, x).changed == ("attention",)
    TRACED.clear()
    assert_sums_close(model(x), want, 3e-4)
    assert not TRACED


def test_the_report_says_why_nothing_changed():
    assert "only attention by mx.fast" in mlx_ops.patch(Own("written out"), X)


@pytest.mark.parametrize("fault", ["value", "gradient"])
def test_a_part_that_changes_a_result_stays_stock(fault, monkeypatch):
    def spoiled(*args, ours=attention.in_a_model, **options):
        y = ours(*args, **options)
        return 1.5 * y - (mx.stop_gradient(0.5 * y) if fault == "gradient" else 0)

    monkeypatch.setattr(attention, "in_a_model", spoiled)
    for model, example in ((Own(), [X]), (nn.MultiHeadAttention(64, 2), [])):
        with pytest.warns(UserWarning, match=r"\[mlx_ops\] attention stays stock, as it changes"):
            assert not mlx_ops.patch(model, *example)


def test_a_block_mask_may_be_in_the_example():
    model = nn.TransformerEncoder(1, 64, 2)
    mask = mlx_ops.block_mask(lambda b, h, i, j: i // 8 == j // 8, (1, 1, 40, 40))
    want = step(model, X, mask.to_array())
    assert mlx_ops.patch(model, X, mask)
    assert_same(step(model, X, mask), want)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"\[patch\] model must be an nn.Module, got function"):
        mlx_ops.patch(lambda x: x)
    with pytest.raises(ValueError, match=r"\[patch\] skip takes names from .*got 'experts'"):
        mlx_ops.patch(Own(), skip=["experts"])
    with pytest.raises(ValueError, match=r"\[patch\] the model does not run on the example"):
        mlx_ops.patch(Own(), X[..., :5])


@pytest.mark.lazy
def test_an_encoder_under_a_mask_array_trains_in_a_quarter_of_the_memory(backend):
    length, model = 1536 if backend == "reference" else 8192, nn.TransformerEncoder(2, 64, 8, 64)
    x, mask = normal((1, length, 64), std=1.0), mx.tri(length, dtype=mx.bool_)

    def peak():
        mx.eval(model.parameters(), x, mask)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(nn.value_and_grad(model, lambda: model(x, mask).square().mean())())
        return mx.get_peak_memory() - before

    stock = peak()
    mlx_ops.patch(model)
    assert peak() < stock / 4


def test_it_needs_no_mlx_lm():
    program = (
        "import sys; sys.modules['mlx_lm'] = sys.modules['mlx_vlm'] = None\n"
        "import mlx.nn as nn, mlx_ops\n"
        "assert mlx_ops.patch(nn.TransformerEncoder(1, 64, 2))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_gpt_of_the_docs_gives_each_document_what_it_gets_alone():
    page = run_examples("docs/own-model.md")
    gpt, *row = (page[name] for name in ("gpt", "tokens", "positions", "documents"))
    packed = page["next_token_loss"](gpt, *row)
    mlx_ops.unpatch(gpt)
    losses = []
    for tokens in mx.split(row[0], [30], 1):
        x = gpt.tokens(tokens) + gpt.positions(mx.arange(tokens.size))
        logits = gpt.tokens.as_linear(gpt.blocks(x, "causal"))
        losses.append(nn.losses.cross_entropy(logits[:, :-1], tokens[:, 1:]))
    assert_sums_close(packed, mx.concatenate(losses, 1).mean())
    similarities = page["queries"] @ page["passages"].T / 0.05
    assert_sums_close(page["loss"], nn.losses.cross_entropy(similarities, mx.arange(256)).mean())
