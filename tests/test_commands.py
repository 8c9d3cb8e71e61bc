"""`python -m mlx_ops`, and the examples that need no download."""

import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_ops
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


def test_the_whole_self_check_passes_on_the_cpu():
    with mx.stream(mx.cpu):
        assert main(["--jobs", "1"]) == 0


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
