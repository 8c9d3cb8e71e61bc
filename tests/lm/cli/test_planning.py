"""`plan`, and the memory plan and the optimizers of `lora`."""

import json
import shutil

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten

from mlx_ops.runtime.internals.transforms import without_compile
from mlx_ops.runtime.trees import size_of
from tests.helpers import exact
from tests.lm.cli.running import in_this_process


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command, and gives its exit status or message, and what it printed."""

    def run(name, *flags):
        status, _ = 0, capsys.readouterr()
        with monkeypatch.context() as inner, without_compile():
            try:
                in_this_process(inner, name, "--num-layers", 2, *flags)
            except SystemExit as end:
                status = end.code
        return status, capsys.readouterr().out

    limit = mx.get_memory_limit()
    yield run
    mx.set_memory_limit(limit)


def test_a_config_gives_the_plan_of_its_model(folder, command):
    options = {"quantize": True, "q_group_size": 32, "dtype": "bfloat16"}
    mlx_lm.convert(str(folder), str(whole := folder / "whole"), **options)
    mx.eval(weights := mx.load(file := str(whole / "model.safetensors")))
    # Gemma 3's config does not say whether it has a head of its own.
    mx.save_safetensors(file, {k: v for k, v in weights.items() if not k.startswith("lm_head")})
    (alone := folder / "alone").mkdir()
    shutil.copy(whole / "config.json", alone)
    (folder / "flags.yaml").write_text("memory: 1GB")
    flags = ["-c", folder / "flags.yaml", "--max-seq-length", 128, "--json"]
    plans = [json.loads(command("plan", "--model", each, *flags)[1]) for each in (alone, whole)]
    assert plans[0] == plans[1]
    plan = plans[0]
    assert plan["weights"] - plan["gradients"] == size_of(mlx_lm.load(str(whole))[0].state)
    assert plan["weights"] < plan["peak"] < plan["memory"] == 10**9
    assert plan["longest"] > 128


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("plan", ["--memory", "lots"], "[plan] memory must be a size"),
        ("lora", ["--memory", "-1"], "[lora] memory must be a size"),
        ("plan", ["--model", "no/such/model"], "cannot plan for no/such/model: "),
        ("plan", ["--num-layers", 3], "it has 2 layers"),
        ("plan", ["--batch-size", 0], "--batch-size must be at least 1"),
        ("lora", ["--train", "--memory", "10kB"], "No row fits beside"),
    ],
)
def test_what_cannot_be_planned_gets_one_line(folder, command, name, flags, message):
    status, printed = command(name, "--model", folder, "--data", folder, *flags)
    assert status.startswith("mlx_ops: ")
    assert message in status
    assert "\n" not in status
    assert "Iter" not in printed


def trained(command, folder, name, *flags):
    flags = ["--model", folder, "--data", folder, "--train", "--batch-size", 2, *flags]
    with mx.stream(mx.cpu):  # A tiny model's step takes less than a GPU's workspace.
        status, printed = command("lora", *flags, "--adapter-path", folder / name)
    assert status == 0
    return mx.load(str(folder / name / "adapters.safetensors")), printed


def test_lora_prints_its_plan_and_trains_alike_in_less_memory(folder, command):
    flags = ["--iters", 2, "--optimizer", "sgd", "--learning-rate", 0.001]
    want, printed = trained(command, folder, "ample", *flags)
    assert "nothing is recomputed" in printed
    peak = printed.split("takes at most ")[1].split(" of ")[0].split()
    got, printed = trained(
        command, folder, "tight", *flags, "--memory", f"{0.65 * float(peak[0])}{peak[1]}"
    )
    assert "the batch runs 1 of its rows at a time" in printed
    for name, weight in want.items():
        np.testing.assert_allclose(exact(got[name]), exact(weight), 1e-3, 1e-7)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "muon", "sgd", "adafactor"])
def test_every_optimizer_moves_bfloat16_weights_by_steps_below_their_rounding(
    folder, command, optimizer
):
    mlx_lm.convert(str(folder), str(half := folder / "half"), dtype="bfloat16")
    for name in ("train", "valid"):
        shutil.copy(folder / f"{name}.jsonl", half)
    config = {"optimizer_config": {"adafactor": {"relative_step": False, "scale_parameter": False}}}
    (half / "flags.yaml").write_text(json.dumps(config))
    flags = [
        "--fine-tune-type",
        "full",
        "--iters",
        3,
        "--optimizer",
        optimizer,
        "-c",
        half / "flags.yaml",
    ]
    trained(command, half, "out", *flags, "--learning-rate", 1e-4)
    before, after = (
        dict(tree_flatten(mlx_lm.load(str(half), adapter_path=path)[0].parameters()))
        for path in (None, str(half / "out"))
    )
    assert {each.dtype for each in after.values()} == {mx.bfloat16}
    old, new = (
        np.concatenate([exact(x).ravel() for name, x in each.items() if "proj" in name])
        for each in (before, after)
    )
    # Neighbouring values are at least 2**-10 apart here, so rounding to the nearest moves none.
    assert (old != new)[abs(old) > 0.25].any()
