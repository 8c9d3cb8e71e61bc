"""`python -m mlx_ops.lm` against mlx-lm's own commands, on a tiny Gemma 3."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx_lm
from mlx_lm import cache_prompt, lora, perplexity
from mlx_lm.quant import dwq

from mlx_ops import lm
from mlx_ops.lm.__main__ import main
from mlx_ops.lm.cli.training_data import for_packing
from mlx_ops.patching.patcher import parts_in
from tests.helpers import assert_sums_close, on_two_ranks
from tests.lm.architectures import tiny, tokens
from tests.lm.cli.running import in_this_process

# On the CPU, compiling a training step takes far longer than running it.
ENVIRONMENT = os.environ | {"MLX_DISABLE_COMPILE": "1", "HF_HUB_OFFLINE": "1"}


def run(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)


def test_it_trains_as_mlx_lm_does(folder):
    """Every text fills its row, since mlx-lm would count a token of any padding."""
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
        "--max-seq-length",
        20,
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
    monkeypatch.setattr(perplexity, "load_data", lambda *_, **__: tokens(11, 16))
    monkeypatch.setattr(sys, "argv", ["mlx_lm", *flags])
    perplexity.main()
    in_this_process(monkeypatch, "perplexity", *flags)
    printed = capsys.readouterr()
    stock, ours = re.findall(r"Perplexity: (\S+) ± (\S+)", printed.out)
    assert "mlx_ops: patched" in printed.err
    assert [*map(float, ours)] == pytest.approx([*map(float, stock)], 1e-3)


def test_a_cached_prompt_is_that_of_mlx_lm(folder, monkeypatch, capsys):
    flags = ["--model", str(folder), "--prompt", "w3 w4 w9 " * 9, "--prompt-cache-file"]
    monkeypatch.setattr(sys, "argv", ["mlx_lm", *flags, str(folder / "stock.safetensors")])
    cache_prompt.main()
    in_this_process(monkeypatch, "cache_prompt", *flags, folder / "ours", "--skip", "activations")
    assert "patched gemma3_text: attention (x2), masks;" in capsys.readouterr().err
    stock, ours = (mx.load(str(folder / f"{name}.safetensors")) for name in ("stock", "ours"))
    for name, array in stock.items():
        assert_sums_close(ours[name].astype(mx.float32), array, 1e-4)


def test_benchmark(folder, monkeypatch, capsys):
    in_this_process(monkeypatch, "benchmark", "--model", folder, "-p", 20, "-g", 2, "-n", 1)
    printed = capsys.readouterr()
    assert "mlx_ops: patched" in printed.err
    assert "generation_tps" in printed.out


def test_chat(folder):
    command = [sys.executable, "-m", "mlx_ops.lm", "chat", "--model", folder, "--max-tokens", "3"]
    done = subprocess.run(
        command, input="w3 w4 w9\nq\n", env=ENVIRONMENT, capture_output=True, text=True, check=True
    )
    want = mlx_lm.generate(*mlx_lm.load(str(folder)), [3, 4, 9], max_tokens=3)
    assert "mlx_ops: patched" in done.stderr
    assert want.strip() in done.stdout


def test_dwq_trains_a_patched_model(folder, monkeypatch, capsys):
    data = [(row, 0) for row in tokens(2, 20).tolist()]
    monkeypatch.setattr(dwq, "load_data", lambda *_: (data, data))
    flags = ["--model", folder, "--mlx-path", folder / "out", "--group-size", 32, "--batch-size", 2]
    monkeypatch.setattr(dwq, "save", lambda _, __, model, *___: saved.append(model))
    saved = []
    with mx.stream(mx.cpu):
        in_this_process(monkeypatch, "dwq", *flags)
    assert "mlx_ops: patched" in capsys.readouterr().err
    assert parts_in(saved[0]) == {"attention", "activations", "quantized"}


@pytest.mark.parametrize(("name", "package"), [("perplexity", "datasets"), ("evaluate", "lm_eval")])
def test_a_missing_package_is_named(folder, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(perplexity, "load", perplexity.load)
    monkeypatch.setattr(perplexity, "eval_ppl", perplexity.eval_ppl)
    monkeypatch.setattr(sys, "argv", ["mlx_ops.lm", name, "--model", str(folder)])
    with pytest.raises(SystemExit, match=f"needs the package {package}. Run pip install"):
        main()


def _test_loss(monkeypatch, capsys, folder, rows, *flags):
    (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--model", folder, "--data", folder, "--test", "--adapter-path", "", *flags]
    with monkeypatch.context() as inner:
        in_this_process(inner, "lora", *flags, "--batch-size", 2)
    printed = capsys.readouterr().out
    return float(re.search(r"Test loss (\d+\.\d+)", printed)[1]), printed


def test_padding_and_prompts_that_fill_a_row_count_for_nothing(folder, monkeypatch, capsys):
    (folder / "train.jsonl").unlink(), (folder / "valid.jsonl").unlink()
    rows = [{"prompt": "w5 w6 w7", "completion": "w8"}, {"prompt": "w9", "completion": "w3 w4"}]
    long = [{"prompt": "w5 " * 20, "completion": "w8"}] * 2
    model, flags = mlx_lm.load(str(folder))[0], ["--mask-prompt", "--max-seq-length", 16]
    first, second = (lm.logprobs(model, [row])[0].tolist() for row in ([5, 6, 7, 8], [9, 3, 4]))
    want = pytest.approx(-(first[-1] + sum(second)) / 3, abs=2e-3)

    got, printed = _test_loss(monkeypatch, capsys, folder, long + rows, *flags)
    assert got == want
    assert "2 of 4 test rows have a prompt that fills 16 tokens, and are dropped" in printed
    assert "differ from mlx-lm's" in printed
    got, printed = _test_loss(monkeypatch, capsys, folder, long + rows, *flags, "--pack")
    assert got == want
    assert "4 test documents into 1 rows; 2 documents are dropped" in printed
    for more in ([], ["--pack"]):
        with pytest.raises(SystemExit, match=r"prompt .*fills .*16.* Raise --max-seq-length"):
            _test_loss(monkeypatch, capsys, folder, long, *flags, *more)


def test_packing_says_how_many_passes_it_makes():
    flags = SimpleNamespace(max_seq_length=64, batch_size=2)
    _, line = for_packing([[1] * 8] * 56 + [[2] * 127], "training", flags, steps=20)
    assert line == (
        "packed 57 training documents into 9 rows; 20 steps make 4 passes, and would make 0.702 "
        "without --pack; 1 long documents are split; 0 tokens are lost"
    )


def test_a_model_that_cannot_pack_gets_one_line(folder, monkeypatch):
    monkeypatch.setattr(lora, "load", lambda *_, **__: (tiny("gpt2"), mlx_lm.load(str(folder))[1]))
    flags = ["--data", folder, "--test", "--adapter-path", "", "--pack"]
    with pytest.raises(
        SystemExit, match=r"^mlx_ops: --pack does not work .* absolute positions\.$"
    ):
        in_this_process(monkeypatch, "lora", *flags)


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
