"""Each recipe of docs/attention-variants.md, against its dense form in NumPy."""

import re

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families.attention import recipes
from mlx_ops.families.attention.oracle import Attention
from mlx_ops.measure.accuracy import exact
from tests.ops.attention.checking import Bias, assert_sum_close, check, qkv
from tests.pages import ROOT, examples

PAGE = "docs/attention-variants.md"
SETUP, *BLOCKS = examples(PAGE)
HEADINGS = re.findall(r"(?m)^### (.*)", (ROOT / PAGE).read_text("utf-8"))
CODE = dict(zip(HEADINGS, BLOCKS, strict=True))

b, h, i, j = np.ogrid[:2, :2, :144, :144]
CAUSAL = np.tri(144, dtype=bool)


def t5_buckets():
    """As in the paper: 8 exact distances, then logarithmic ones up to 128, for each direction."""
    edges = [*range(1, 8), *(8 * 16 ** (np.arange(8) / 8))]
    return np.searchsorted(edges, np.abs(j - i) + 1e-9) + 16 * (j > i)


def on_the_diagonal(*blocks):
    ids = np.repeat(np.arange(len(blocks)), blocks)
    return ids[:, None] == ids


def image_spans(_):
    mask = CAUSAL.copy()
    mask[10:74, 10:74] = mask[80:, 80:] = True
    return {"mask": mask}


def near(size, radius):
    return np.tri(size, k=radius) - np.tri(size, k=-radius - 1)


DENSE = {
    "ALiBi": lambda _: {"mask": CAUSAL, "biases": [Bias(0, (h,), j - i)]},
    "T5's buckets": lambda _: {"biases": [Bias(0, (t5_buckets(), h))]},
    "SAM's row and column bias": lambda _: {
        "biases": [Bias(0, (b, h, i, j // 12)), Bias(1, (b, h, i, j % 12))]
    },
    "Prefix-LM": lambda _: {"mask": CAUSAL | (j < np.array([70, 9])[b])},
    "Image spans": image_spans,
    "Llama 4's chunks": lambda _: {"mask": CAUSAL & on_the_diagonal(64, 64, 16)},
    "Unequal windows": lambda _: {"mask": np.tri(144, k=5) > np.tri(144, k=-31)},
    "A neighbourhood in an image": lambda _: {"mask": np.kron(near(12, 2), near(12, 2)) > 0},
    "A tree for speculation": lambda names: {
        "mask": np.hstack([np.ones((4, 140), bool), names["ancestors"]])
    },
    "Top-k blocks": lambda names: {"mask": np.kron(names["chosen"], np.ones((48, 48))) > 0},
    "`cu_seqlens`": lambda _: {"mask": on_the_diagonal(50, 1, 93)},
    "Cross-attention with padded keys": lambda _: {"mask": j[..., :100] < np.array([100, 37])[b]},
}


@pytest.mark.parametrize("recipe", CODE)
def test_a_recipe_matches_its_dense_form(backend, monkeypatch, request, recipe):
    """The emulator is slow to compile, so by default it leaves most backward passes to others."""
    calls, names = [], {}
    mx.random.seed(0)
    with monkeypatch.context() as recording:
        recording.setattr(mlx_ops, "attention", lambda *x, **options: calls.append((x, options)))
        exec(SETUP + CODE[recipe], names)
    ((arrays, options),) = calls
    backward = backend != "emulator" or request.config.getoption("exhaustive") or "T5" in recipe
    check(arrays, dense=DENSE[recipe](names), backward=backward, **options)


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_a_benchmark_recipe_means_the_same_in_numpy(name):
    """Its functions use only operators, so the rival in PyTorch runs the very same ones."""
    recipe, arrays = recipes.RECIPES[name], qkv(256, 256, 2, 2, batch=1)
    operands, scalars = recipe.operands(2, 256), np.ogrid[:1, :2, :256, :256]
    with mlx_ops.use_backend("reference"):
        given = [mx.array(each) for each in operands]
        got = mlx_ops.attention(*arrays, scale=0.25, **recipe.options(2, 256, given))
    if recipe.changes_scores:
        mask = np.where(np.tri(256, k=0 if recipe.causal else 256), 0, -np.inf)
        mask = recipe.function(mask, *scalars, *operands)
    else:
        mask = recipe.function(*scalars, *operands)
        assert 0 < mask.mean() < 1
    assert_sum_close(got, Attention(*map(exact, arrays), scale=0.25, mask=mask).output, mx.float32)
