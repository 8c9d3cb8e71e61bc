"""`python -m mlx_ops.lm` against mlx-lm's own commands, on a tiny Gemma 3."""

import dataclasses
import http.client
import json
import os
import re
import socket
import subprocess
import sys

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm import perplexity
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlx_ops.lm.__main__ import main
from tests.helpers import assert_sums_close, on_two_ranks
from tests.lm.architectures import VOCABULARY, tiny, tokens

# On the CPU, compiling a training step takes far longer than running it.
ENVIRONMENT = os.environ | {"MLX_DISABLE_COMPILE": "1", "HF_HUB_OFFLINE": "1"}


def run(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)


@pytest.fixture
def folder(tmp_path):
    """A model, its tokenizer and a data set."""
    model = tiny("gemma3_text")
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
    flags += [
        "--batch-size",
        2,
        "--optimizer",
        "sgd",
        "--learning-rate",
        0.001,
        "--grad-checkpoint",
    ]
    runs = {
        name: run(name, "lora", *flags, "--adapter-path", folder / name)
        for name in ("mlx_lm", "mlx_ops.lm")
    }
    for done in runs.values():
        assert done.returncode == 0, done.stderr
    assert runs["mlx_ops.lm"].stdout.count("mlx_ops: patched gemma3_text") == 1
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


def test_packed_training_on_two_ranks_is_as_on_one(folder):
    """Each document fills half a row, so both ranks have as many tokens and weigh alike."""
    texts = [" ".join(f"w{20 + t % 70}" for t in row) for row in tokens(16, 15).tolist()]
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    flags = ["--model", folder, "--data", folder, "--train", "--pack", "--max-seq-length", 32]
    flags += ["--iters", 3, "--num-layers", 2, "--batch-size", 4, "--optimizer", "sgd"]
    command = ["mlx_ops.lm", "lora", *flags, "--learning-rate", 0.001, "--adapter-path"]
    # MLX's ring back end runs on the CPU, so the ranks do.
    script = (
        "import mlx.core as mx, mlx_ops.lm.__main__ as m; mx.set_default_device(mx.cpu); m.main()"
    )
    (folder / "on_cpu.py").write_text(script)
    rank = [sys.executable, folder / "on_cpu.py", *command[1:]]
    subprocess.run(list(map(str, [*rank, folder / "1"])), env=ENVIRONMENT, check=True)
    both = on_two_ranks([*rank, folder / "2"], 32430, ENVIRONMENT)
    assert (folder / "2/adapters.safetensors").exists(), both.stdout + both.stderr
    assert both.stdout.count("mlx_ops: patched") == 1
    one, two = (mx.load(str(folder / name / "adapters.safetensors")) for name in "12")
    for name, weight in one.items():
        assert weight.any()
        assert_sums_close(two[name], weight, 1e-3)


def test_it_generates_as_mlx_lm_does(folder):
    flags = ["--model", folder, "--prompt", "w3 w4 w9 " * 4, "--max-tokens", 6, "--verbose", "F"]
    stock, ours = (run(name, "generate", *flags) for name in ("mlx_lm", "mlx_ops.lm"))
    assert "mlx_ops: patched gemma3_text" in ours.stderr
    assert ours.stdout == stock.stdout
    assert ours.stdout.startswith("w")


def test_its_perplexity_is_that_of_mlx_lm(folder, monkeypatch, capsys):
    flags = ["--model", str(folder), "--sequence-length", "16"]
    for name in ("load", "eval_ppl"):  # The command replaces them, and this puts them back.
        monkeypatch.setattr(perplexity, name, getattr(perplexity, name))
    monkeypatch.setattr(perplexity, "load_data", lambda *_, **__: tokens(11, 16))
    found = []
    for command, start in ((perplexity.main, ["mlx_lm"]), (main, ["mlx_ops.lm", "perplexity"])):
        monkeypatch.setattr(sys, "argv", start + flags)
        command()
        printed = capsys.readouterr()
        found.append(re.search(r"Perplexity: (\S+) ± (\S+)", printed.out).groups())
    assert "mlx_ops: patched" in printed.err
    assert [*map(float, found[1])] == pytest.approx([*map(float, found[0])], 1e-3)


def test_the_server_answers_with_a_patched_model(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlx_ops.lm", "server", "--model", folder, "--port", str(port)]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as server:
        try:
            awaited = {"mlx_ops: patched gemma3_text", "Starting httpd"}
            while awaited:
                line = next(server.stderr)
                awaited = {text for text in awaited if text not in line}
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
            request = {"prompt": "w3 w4 w9 " * 4, "max_tokens": 3, "temperature": 0.0}
            connection.request("POST", "/v1/completions", json.dumps(request))
            answer = json.load(connection.getresponse())
        finally:
            server.kill()
    want = mlx_lm.generate(*mlx_lm.load(str(folder)), request["prompt"], max_tokens=3)
    assert answer["choices"][0]["text"].split() == want.split()


def test_another_command_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mlx_ops.lm", "fuse"])
    with pytest.raises(SystemExit, match="usage"):
        main()
