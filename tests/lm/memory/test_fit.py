"""`fit` against the memory that steps really take."""

import gc
from types import SimpleNamespace

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn

from bench import memory
from mlx_ops import lm
from mlx_ops.lm.memory import sizes
from mlx_ops.lm.memory.plan import plan_for
from mlx_ops.lm.memory.step import SPARE_BYTES, Step
from mlx_ops.optimizers import Adam
from mlx_ops.patching.levers.model_levers import levers_of
from mlx_ops.runtime.internals.transforms import without_compile
from mlx_ops.runtime.trees import size_of
from tests.lm.architectures import tiny, tokens
from tests.lm.steps import with_adapters

SIZES = {"num_hidden_layers": 6, "hidden_size": 64, "intermediate_size": 256, "layer_types": None}


@pytest.fixture(autouse=True)
def _memory_limit():
    limit = mx.get_memory_limit()
    with without_compile():
        yield limit
    mx.set_memory_limit(limit)


@pytest.fixture
def _on_the_cpu():
    """A tiny model's step takes less than a GPU's workspace."""
    with mx.stream(mx.cpu):
        yield


def measured(model, optimizer, batch):
    """The peak of the second step, with what the model and the optimizer hold."""
    for _ in range(2):
        gc.collect(), mx.synchronize(), mx.reset_peak_memory()
        others = mx.get_active_memory() - sum(map(size_of, (model.state, optimizer.state)))
        lengths = mx.array([[0, batch.shape[1]]] * len(batch))
        optimizer.update(model, nn.value_and_grad(model, lm.loss)(model, batch, lengths)[1])
        mx.eval(model.state, optimizer.state)
    return mx.get_peak_memory() - others


@pytest.mark.lazy
@pytest.mark.parametrize(
    ("adapted", "share"), [(True, 2), (True, 0.7), (True, 0.35), (False, 0.38)]
)
def test_a_step_stays_within_its_prediction_and_its_budget(backend, adapted, share):
    model = (with_adapters if adapted else tiny)("llama", **SIZES).train()
    batch, optimizer = tokens(2, 4096 if backend == "gpu" else 256), Adam(1e-4)
    mx.eval(batch, model.state)
    ample = lm.fit(model, *batch.shape, memory="60GB")
    if backend == "gpu" and adapted and share < 0.5:  # More of that peak is work in flight.
        share = 0.22
    assert "nothing is recomputed" in str(ample)
    plan = lm.fit(model, *batch.shape, memory=int(share * ample.peak), optimizer=optimizer)
    assert ("nothing is recomputed" in str(plan)) == (share > 0.5)
    if backend != "gpu":
        least = plan.peak / 1.4
    elif plan.limit:  # So small a model may leave the bytes for a library's workspace unused.
        least = (plan.peak - SPARE_BYTES["cuda"]) / 1.4
    else:  # The peak depends on how far the host happens to get ahead.
        least = 0
    assert least <= measured(model, optimizer, batch) <= plan.peak <= plan.memory


@pytest.mark.usefixtures("_on_the_cpu")
def test_unpatch_undoes_it_and_planning_leaves_no_trace(_memory_limit):  # noqa: PT019
    (model := with_adapters("llama", **SIZES)).layers[0].mlp.up_proj.dropout = nn.Dropout(0.5)
    state, optimizer = mx.random.state[0].tolist(), Adam(0.1)
    peak = lm.fit(model, 1, 128, memory="1GB").peak
    plan = lm.fit(model, 1, 128, memory=peak // 2, optimizer=optimizer)
    assert (mx.random.state[0].tolist(), optimizer.state.keys()) == (
        state,
        {"step", "learning_rate"},
    )
    assert levers_of(model).layers and plan.limit  # noqa: PT018
    lm.unpatch(model)
    assert (levers_of(model), mx.set_memory_limit(_memory_limit)) == (None, _memory_limit)


@pytest.mark.usefixtures("_on_the_cpu")
def test_if_nothing_fits_it_says_what_would():
    model = with_adapters("llama", **SIZES)
    with pytest.raises(
        ValueError, match=r"^\[fit\] .* Rows of up to (\d+) tokens would fit"
    ) as caught:
        lm.fit(model, 1, 512, memory="6MB")
    longest = int(str(caught.value).split()[-4])
    assert levers_of(model) is None
    assert lm.fit(model, 1, longest, memory="6MB").longest >= longest
    with pytest.raises(ValueError, match="would fit"):
        lm.fit(model, 1, int(1.1 * longest) + 32, memory="6MB")
    with pytest.raises(ValueError, match=r"No row fits beside .* MiB of weights"):
        lm.fit(model, 1, 64, memory="1MB")


@pytest.mark.parametrize(
    ("text", "size"),
    [("11GB", 11e9), ("10.5 GiB", 10.5 * 2**30), ("512m", 512e6), (1e9, 1e9), (2**40, 2**40)],
)
def test_sizes(text, size):
    assert sizes.parse("fit", text) == size


@pytest.mark.parametrize(
    "options",
    [{"memory": each} for each in ("lots", "-1GB", 0, float("nan"), True, "11 GBs")]
    + [{"batch_size": 0}, {"length": 1}, {"length": 2.5}, {"optimizer": "adam"}, {"model": ()}],
    ids=str,
)
def test_bad_arguments(options):
    with pytest.raises((ValueError, TypeError), match=rf"^\[fit\] {next(iter(options))} must be"):
        lm.fit(**{"model": tiny("llama"), "batch_size": 1, "length": 8} | options)


def test_a_macs_step_keeps_what_its_kernels_read():
    """A layer keeps up to 2 x MLP + 14.5 x hidden elements for a token, or only its input."""
    shape = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "head_dim": 128,
        "num_attention_heads": 8,
    }

    def peak(layers, checkpoints):
        model = with_adapters("qwen3", mx.bfloat16, num_hidden_layers=layers, **shape).train()
        lm.patch(model, verify=False)
        with mx.stream(mx.cpu):
            step = Step(model, Adam(0.0), device="metal")
            plan = plan_for(model, step, (1, 4096), 1 << 40, checkpoints)
            return step.peaks(1, 4096, plan.levers).paced - step.weights - 3 * step.gradients

    plain, recomputed = ((peak(8, each) - peak(4, each)) / (4 * 4096 * 2) for each in (False, True))
    assert 2 * 4096 + 5 * 1024 < plain < 2 * 4096 + 14.5 * 1024
    assert recomputed == pytest.approx(1024, rel=0.15)


def test_the_benchmark_measures_a_planned_step(monkeypatch):
    monkeypatch.setattr(memory, "length_cut", lambda: 128)
    monkeypatch.setattr(memory, "build", lambda *_, **__: with_adapters("llama"))
    row = next(memory.predictions(memory.QWEN_4B))
    assert 0 < float(row["Measured"]) <= float(row["Predicted"]) <= float(row["Budget, GiB"])


@pytest.mark.parametrize(
    ("launches", "want"), [(99999, "9,216"), (8000, "7,168, and a longer row failed: no launch")]
)
def test_the_benchmark_finds_the_longest_row(launches, want):
    def peak(length, steps):
        if length > launches:
            raise RuntimeError("no launch")
        return memory.SMALL_MAC * length / 10000

    assert memory._longest(SimpleNamespace(model=nn.Linear(2, 2), peak=peak)) == want
