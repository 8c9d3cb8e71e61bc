"""`python -m mlx_ops`, the benchmarks and the example that needs no download."""

import json
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_ops
from bench import harness, report, run
from mlx_ops.families.benchmark import Case
from mlx_ops.testing import check_map
from mlx_ops.testing.self_check import main

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _compile_again():
    yield
    mx.enable_compile()


def test_the_self_check_passes(backend, capsys):
    """tests/families/test_families.py runs the rest of its checks."""
    assert main(["-k", "glu", "--jobs", "1"]) == 0
    printed = capsys.readouterr()
    assert f"backend: {mlx_ops.backend()}" in printed.out
    assert "100%" in printed.err


def test_the_self_check_runs_in_several_processes():
    command = [sys.executable, "-m", "mlx_ops", "-k", "glu", "--jobs", "2"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert max(map(printed.index, ("swiglu", "geglu"))) < printed.index("2 of 2 checks passed")


def test_the_self_check_fails_on_a_wrong_kernel(backend, monkeypatch, capsys):
    monkeypatch.setattr(mlx_ops, "arctanh", mlx_ops.arcsin)
    assert main(["-k", "arctanh"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_the_self_check_fails_on_a_softmax_that_loses_its_small_probabilities(monkeypatch, capsys):
    def lossy(x, axis, softmax=mlx_ops.softmax, **options):
        p = softmax(x, axis, **options)
        return p - mx.stop_gradient(mx.where(p < 1e-4, p, 0))

    monkeypatch.setattr(mlx_ops, "softmax", lossy)
    assert main(["-k", "capped, causal", "--jobs", "1"]) == 1
    assert re.search(r"^softmax capped, causal .* MISMATCH$", capsys.readouterr().out, re.M)


def test_the_self_check_prints_each_row_as_it_goes_and_outlasts_an_error(monkeypatch, capsys):
    printed, geglu = [], mlx_ops.geglu

    def refused(*_):
        raise RuntimeError("Unable to build metal library\nerror: the cause")

    def watching(*inputs):
        printed.append(capsys.readouterr().out)
        return geglu(*inputs)

    monkeypatch.setattr(mlx_ops, "swiglu", refused)
    monkeypatch.setattr(mlx_ops, "geglu", watching)
    assert main(["-k", "glu", "--jobs", "1"]) == 1
    assert re.search(r"^swiglu .* FAILED$", printed[0], re.M)
    assert re.search(r"geglu .* ok\n.*error: the cause\n+1 of 2", capsys.readouterr().out, re.S)


def test_a_wrong_result_is_not_timed():
    case = Case("rows", "zeros", (9,), mx.float32, lambda: [mx.ones(9)], mx.zeros_like, mx.softmax)
    with pytest.raises(ArithmeticError, match="from stock MLX"):
        harness.check(case)


def test_the_bench_writes_json(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(
        sys, "argv", ["bench", "-k", "axis 0", "--rounds", "1", "--json", str(tmp_path / "r.json")]
    )
    run.main()
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert {"ours_us", "stock_us", "copy_us"} <= result.keys()
    assert "softmax over axis 0" in capsys.readouterr().out


def test_the_docs_hold_the_committed_figures():
    for path, text in report.pages().items():
        assert path.read_text("utf-8") == text, "run python -m bench.report"


def test_the_mish_example_learns(backend):
    example = runpy.run_path(str(ROOT / "examples/mish.py"))
    if backend != "reference":
        check_map(example["mish"])
    losses = example["train"](60)
    assert losses[-1] < losses[0] / 4


def test_the_post_training_example_learns(backend):
    losses = runpy.run_path(str(ROOT / "examples/post_training.py"))["main"](10)
    assert losses["DPO"][0] == pytest.approx(math.log(2), abs=1e-5)  # The two models start equal.
    assert losses["DPO"][-1] < losses["DPO"][0] / 2
    assert losses["Distillation"][-1] < 0.95 * losses["Distillation"][0]


@pytest.mark.kernels
@pytest.mark.parametrize("page", ["define-map", "fuse"])
def test_the_code_of_a_page_on_your_own_kernels_runs(backend, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.S)
    assert len(blocks) >= 3
    exec("\n".join(blocks), {})


def test_the_code_of_the_page_on_the_emulator_runs(emulator):
    (block,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/emulator.md").read_text("utf-8"), re.DOTALL
    )
    exec(block, names := {})
    assert names["total"].item() == 2016
