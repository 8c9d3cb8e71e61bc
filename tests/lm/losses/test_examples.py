"""The examples of DPO, GRPO and distillation, on a tiny model."""

import json
import math
import runpy
import shutil
from pathlib import Path

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx_lm

from mlx_ops.runtime.internals.transforms import without_compile
from tests.lm.architectures import tokens

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(autouse=True)
def quickly():
    """On a CPU, each fused chain would start a C++ compiler."""
    with without_compile():
        yield


def example(name):
    path = EXAMPLES / f"{name}.py"
    assert len(path.read_text().splitlines()) < 100
    return runpy.run_path(str(path))


def run(name, folder, *arguments, out="adapters"):
    """What the example returns. Stock mlx-lm must load its adapters, which must have an effect."""
    given = ["--model", folder, "--adapter-path", folder / out, "--learning-rate", 1e-3, *arguments]
    result = example(name)["main"]([*map(str, given)])
    before, after = (mlx_lm.load(folder, adapter_path=each)[0] for each in (None, folder / out))
    assert not mx.allclose(before(tokens(1, 4)), after(tokens(1, 4)), atol=1e-3)
    return result


def test_dpo_starts_at_ln_2_even_from_adapters_and_its_reference_stays(folder):
    rows = [{"prompt": f"w{i} w9", "chosen": "w20 w21", "rejected": f"w{30 + i}"} for i in (2, 3)]
    (data := folder / "pairs.jsonl").write_text("".join(json.dumps(r) + "\r\n\n" for r in rows))
    for more, out in (([], "first"), (["--start-from", folder / "first"], "second")):
        history = run("dpo", folder, "--data", data, "--steps", 3, *more, out=out)
        assert history[0] == pytest.approx((math.log(2), 0), abs=1e-4)
        assert history[2][1] > history[1][1] > 1e-3


def test_grpo_runs(folder):
    assert len(run("grpo", folder, "--steps", 2, "--max-tokens", 12)) == 2


def test_grpo_with_equal_rewards_and_an_end_token_that_also_pads():
    grpo = example("grpo")
    assert grpo["advantages"](mx.array([[0.1] * 7, [1e6] * 7])).tolist() == [[0] * 7] * 2

    class Scripted:
        layers, script = (), iter([[5, 1], [1, 1], [1, 7]])

        def __call__(self, *_, **__):
            return 1e4 * mx.eye(8)[mx.array(next(self.script))][:, None]

    assert grpo["sample"](Scripted(), [3], 2, 3, {1}) == [[5, 1], [1]]


def test_distillation_draws_nearer_to_its_teacher(folder, tmp_path_factory):
    teacher = shutil.copytree(folder, tmp_path_factory.mktemp("models") / "teacher")
    weights = mx.load(str(folder / "model.safetensors"))
    changed = {name: w + 0.3 * ("layernorm" in name) for name, w in weights.items()}
    mx.save_safetensors(teacher / "model.safetensors", changed)
    (text := folder / "text").write_text(" ".join(f"w{i % 16}" for i in range(64)))
    options = (
        "--teacher",
        teacher,
        "--text",
        text,
        "--tokens",
        16,
        "--steps",
        6,
        "--learning-rate",
        2e-5,
    )
    before, after = run("distill", folder, *options)
    assert 0 < after < 0.9 * before
