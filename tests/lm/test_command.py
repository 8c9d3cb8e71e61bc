"""`python -m mlx_ops.lm lora` against mlx-lm's own command, on a tiny Gemma 2."""

import dataclasses
import json
import os
import re
import subprocess
import sys

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.helpers import assert_sums_close
from tests.lm.models import VOCABULARY, tiny, tokens


def run(*arguments):
    # On the CPU, compiling a training step takes far longer than running it.
    environment = os.environ | {"MLX_DISABLE_COMPILE": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.fixture
def folder(tmp_path):
    """A model, its tokenizer and a data set."""
    model = tiny("gemma2")
    mx.save_safetensors(str(tmp_path / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (tmp_path / "config.json").write_text(json.dumps(dataclasses.asdict(model.args)))
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(tmp_path)
    texts = [" ".join(f"w{t}" for t in row[i:]) for i, row in enumerate(tokens(8, 30).tolist())]
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in texts)
        )
    return tmp_path


def test_it_trains_as_mlx_lm_does(folder):
    flags = [
        "--model",
        folder,
        "--data",
        folder,
        "--train",
        "--test",
        "--iters",
        4,
        "--num-layers",
        2,
    ]
    flags += ["--batch-size", 2, "--optimizer", "sgd", "--learning-rate", 0.01, "--grad-checkpoint"]
    runs = {
        name: run(name, "lora", *flags, "--adapter-path", folder / name)
        for name in ("mlx_lm", "mlx_ops.lm")
    }
    for done in runs.values():
        assert done.returncode == 0, done.stderr
    assert "patched gemma2" in runs["mlx_ops.lm"].stdout
    stock, ours = (
        float(re.search(r"Test loss (\d+\.\d+)", done.stdout)[1]) for done in runs.values()
    )
    assert ours == pytest.approx(stock, abs=2e-3)

    stock, ours = (mx.load(str(folder / name / "adapters.safetensors")) for name in runs)
    assert ours.keys() == stock.keys()
    for name, weight in stock.items():
        assert weight.any()
        assert_sums_close(ours[name], weight, 1e-3)
    model, _ = mlx_lm.load(str(folder), adapter_path=str(folder / "mlx_ops.lm"))
    assert mx.array_equal(
        model.layers[0].mlp.up_proj.lora_b, ours["model.layers.0.mlp.up_proj.lora_b"]
    )


def test_another_command_is_refused():
    done = run("mlx_ops.lm", "generate")
    assert done.returncode == 1
    assert "usage" in done.stderr
