"""`python -m mlx_ops.lm compare`. Its clock is replaced, so that no test depends on speed."""

import json
import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx_lm
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_ops import lm
from mlx_ops.lm.__main__ import main
from mlx_ops.lm.cli import comparison
from mlx_ops.lm.cli import phases as phase_runs
from mlx_ops.lm.cli.compare import _summary
from mlx_ops.lm.layers import adapters
from mlx_ops.patching.copies import as_class
from mlx_ops.patching.patcher import parts_in
from mlx_ops.runtime import backends
from mlx_ops.runtime.autodiff import identity_with_vjp
from mlx_ops.runtime.verification import kernels
from tests.lm.architectures import tiny
from tests.lm.survey import packs

pytestmark = pytest.mark.usefixtures("tuning_folder")


@pytest.fixture
def compare(folder, monkeypatch, capsys):
    """Runs the command. `costs` multiplies the time of a phase for each part that is ours.

    A variant with the part `lean` takes half the memory.
    """
    make = comparison.Comparison._call

    def run(*flags, costs=None, lean=None):
        calls, peaks = {}, {}

        def noting(self, phase, parts):
            factors = [(costs or {}).get((phase, part), 1) for part in parts]
            calls[call := make(self, phase, parts)] = float(mx.array([1.0, *factors]).prod())
            peaks[call] = 1000 if lean in parts else 2000
            return call

        monkeypatch.setattr(comparison.Comparison, "_call", noting)
        monkeypatch.setattr(comparison.timing, "peak_bytes", lambda call, _: peaks[call])
        monkeypatch.setattr(comparison, "_times", lambda each, _: [calls[call] for call in each])
        monkeypatch.setattr(
            sys, "argv", ["", "compare", "--model", str(folder), "--tokens=12", *flags]
        )
        with mx.stream(mx.cpu), pytest.raises(SystemExit) as stop:
            main()
        mx.enable_compile()
        return stop.value.code, capsys.readouterr()

    return run


def test_it_prints_each_phase_and_part(compare):
    status, printed = compare(costs={("LoRA step", "adapters"): 0.5, ("Prefill", "attention"): 0.8})
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.out.splitlines()]
    rows = {row[0]: row[1:] for row in rows if row}
    assert rows["LoRA step, 12 tokens"][:3] == ["1,000.0", "500.0", "2.00x"]
    assert [cell[:5] for cell in rows["attention"]] == ["1.00x", "1.25x", "1.00x"]
    assert [cell[:5] for cell in rows["adapters"]] == ["2.00x", "", ""]
    for phase in ("Packed step", "Prefill"):
        assert 0 < float(rows[f"{phase}, 12 tokens"][-1]) < 1e-4
    assert (status, "100%" in printed.err, "- backend: reference" in printed.out) == (0, True, True)


def test_it_trains_as_loras_flags_say(compare):
    flags = ["--batch-size", "2", "--num-layers", "1", "--grad-checkpoint", "--pack", "--json"]
    status, printed = compare(*flags, costs={("Prefill", "attention"): 1.5})
    record = json.loads(printed.out)
    assert (status, record["losing"]) == (0, [])  # Packing needs our attention.
    assert (record["environment"]["batch_size"], record["environment"]["num_layers"]) == (2, 1)
    assert all(phase["agrees"] for phase in record["phases"].values())


def test_stock_is_spared_a_long_loop_over_tokens(compare, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_LOOPED_TOKENS", 8)
    loaded = tiny("qwen3_5"), SimpleNamespace(vocab_size=13)
    monkeypatch.setattr(mlx_lm, "load", lambda *_, **__: loaded)
    status, printed = compare("--json", costs={("Decoding", "recurrent"): 1.5})
    record = json.loads(printed.out)
    assert [phase["stock_has_our_recurrence"] for phase in record["phases"].values()] == [
        1,
        1,
        1,
        0,
    ]
    assert status == 0
    assert "recurrent" not in record["losing"]
    assert "LoRA step: the stock side has our recurrent layers too" in _summary(record)


def test_patch_leaves_the_parts_that_were_saved_as_losing(compare, folder, monkeypatch):
    def patched(model):
        with mx.stream(mx.cpu):
            lm.patch(model)
        return model

    def patched_parts(model):
        return parts_in(patched(model))

    # The first only loses. The second gains in training, but makes decoding slower than stock.
    costs = {("Prefill", "activations"): 1.1, ("Prefill", "attention"): 0.5}
    status, printed = compare("--json", costs=costs)
    assert (status, json.loads(printed.out)["losing"]) == (0, ["activations"])
    assert patched_parts(mlx_lm.load(str(folder))[0]) == {"attention", "activations"}

    costs |= {("Decoding", "attention"): 1.05, ("LoRA step", "adapters"): 1.01}
    assert "on this device: activations, attention." in compare("--save", costs=costs)[1].out
    assert patched_parts(mlx_lm.load(str(folder))[0]) == set()
    assert patched_parts(tiny("llama")) == {"attention", "activations"}
    assert packs(patched(mlx_lm.load(str(folder))[0]))
    with monkeypatch.context() as upgrade:
        upgrade.setattr(backends, "MLX_VERSION", "0.32.99")
        with pytest.warns(UserWarning, match="another version of MLX"):
            assert patched_parts(mlx_lm.load(str(folder))[0]) == {"attention", "activations"}
    compare("--save", "--skip", "attention")
    assert patched_parts(mlx_lm.load(str(folder))[0]) == {"activations"}


@pytest.mark.parametrize(("cost", "losing"), [(1.05, []), (3.0, ["attention"])])
def test_a_part_that_saves_much_memory_may_cost_a_little_time(compare, cost, losing):
    printed = compare("--json", costs={("LoRA step", "attention"): cost}, lean="attention")[1]
    assert json.loads(printed.out)["losing"] == losing


def test_a_wrong_gradient_of_lora_a_is_an_error(compare, monkeypatch):
    call, flipped = adapters.LoRALinear.__call__, identity_with_vjp(lambda g: [-g[0]])

    def spoiled(self, x):
        (copy := as_class(self, type(self))).lora_a = flipped([self.lora_a])[0]
        return call(copy, x)

    monkeypatch.setattr(adapters.LoRALinear, "__call__", spoiled)
    status, printed = compare("--json")
    step = json.loads(printed.out)["phases"]["LoRA step"]
    assert (status, step["agrees"], step["difference"]) == (1, False, pytest.approx(2, 1e-3))


def test_results_that_disagree_are_an_error(compare, monkeypatch):
    decode = phase_runs.decode
    monkeypatch.setattr(
        phase_runs, "decode", lambda model, tokens: decode(model, tokens) + bool(parts_in(model))
    )
    status, printed = compare("--save")
    assert (status, printed.out.count("WRONG")) == (1, 1)


def test_every_phase_runs_on_a_model_with_its_own_adapters(compare, folder, monkeypatch):
    model = tiny("llama")  # Its state holds more than arrays.
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 2.0, "dropout": 0.0})
    tokenizer = mlx_lm.load(str(folder))[1]
    monkeypatch.setattr(mlx_lm, "load", lambda *_, **__: (model, tokenizer))
    status, printed = compare("--json")
    phases = json.loads(printed.out)["phases"]
    assert (status, ["adapters" in each["parts"] for each in phases.values()]) == (
        0,
        [True, False, True, True],
    )


def test_it_carries_on_after_a_phase_that_fails_or_cannot_run(compare, monkeypatch):
    prefill = phase_runs.prefill
    monkeypatch.setattr(
        phase_runs, "prefill", lambda model, row: 1 / 0 if parts_in(model) else prefill(model, row)
    )
    status, printed = compare("--skip", "attention", "--save")
    rows = [line.split("|")[-2].strip() for line in printed.out.splitlines() if line[:2] == "| "]
    assert (status, rows[2:4], float(rows[4]) < 1e-4) == (1, ["not run", "FAILED"], True)
    assert "Packed step did not run, since this model does not pack: none of its" in printed.out
    assert "Prefill failed with the patch: ZeroDivisionError" in printed.out


def test_a_faulty_kernel_is_named_and_nothing_is_saved(compare, monkeypatch):
    monkeypatch.setattr(kernels, "_blamed", {"swiglu": "our kernel swiglu is wrong"})
    status, printed = compare("--save", "--json")
    record = json.loads(printed.out)
    assert (status, record["agrees"], record["saved"]) == (1, True, False)
    assert "stood in, as our kernel swiglu is wrong" in _summary(record)
