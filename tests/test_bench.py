"""The benchmarks' harness, their file and their report. No test looks at a time."""

import json
import sys

import mlx.core as mx
import pytest

from bench import harness, report, run, tables
from mlx_ops.families.benchmark import Case
from mlx_ops.runtime.verification import kernels


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command on two cases, and gives the results in its file."""
    file = tmp_path / "results.json"

    def command(*flags):
        cases = ["-k", "axis 0", "-k", "maps sqrt", "--rounds", "1", "--json", str(file)]
        monkeypatch.setattr(sys, "argv", ["bench", *cases, *flags])
        run.main()
        return json.loads(file.read_text())["results"]

    command.file = file
    yield command
    mx.enable_compile()


def test_a_wrong_result_is_not_timed():
    case = Case("rows", "zeros", (9,), mx.float32, lambda: [mx.ones(9)], mx.zeros_like, mx.softmax)
    with pytest.raises(ArithmeticError, match="from stock MLX"):
        harness.check(case)


def test_a_case_whose_kernel_was_rejected_is_not_timed(monkeypatch):
    def ours(x):
        monkeypatch.setattr(kernels, "_blamed", {"exp": "our kernel exp is wrong"})
        return x

    case = Case("maps", "exp", (4,), mx.float32, lambda: [mx.ones(4)], ours, mx.abs)
    monkeypatch.setattr(kernels, "_blamed", {})
    with pytest.raises(ArithmeticError, match="our kernel exp is wrong"):
        harness.check(case)


def test_a_run_that_was_cut_off_is_resumed(bench, monkeypatch, capsys):
    timed, measured = [], harness.measured

    def failing_once(case, rounds):
        timed.append(case.name)
        if len(timed) == 2:
            raise KeyboardInterrupt
        return measured(case, rounds)

    monkeypatch.setattr(harness, "measured", failing_once)
    with pytest.raises(KeyboardInterrupt):
        bench("--commit", "abc")
    (first,) = json.loads(bench.file.read_text())["results"]
    assert {"ours_us", "stock_us", "copy_us", "noise"} <= first.keys()
    results = bench("--commit", "abc", "--resume")
    assert (results[0], timed.count(first["name"]), len(timed)) == (first, 1, len(results) + 1)
    assert {each["commit"] for each in bench("--commit", "def", "--resume")} == {"def"}
    assert "softmax over axis 0" in capsys.readouterr().out


def test_a_file_from_another_device_is_left_alone(bench):
    bench.file.write_text(text := json.dumps({"environment": {"device": "other"}, "results": []}))
    with pytest.raises(SystemExit, match="Name another file"):
        bench("--commit", "abc")
    assert bench.file.read_text() == text


def test_the_readme_takes_figures_from_one_commit():
    record = json.loads((report.DOCS / "data/speed.json").read_text())
    next(
        r
        for r in record["results"][::-1]
        if r["name"] == "Gemma 3 1B, LoRA step" and r["shape"][1] > 8000
    )["commit"] = "other"
    with pytest.raises(ValueError, match="must be from one commit"):
        report.headline(record)


@pytest.mark.parametrize(
    ("stock", "noise", "text"),
    [(123, 0, "1.23"), (123, 0.2, "1.2"), (254, 0, "2.5"), (1780, 0, "18")],
)
def test_a_speed_up_has_the_digits_that_its_noise_allows(stock, noise, text):
    assert tables.speedup_text({"ours_us": 100, "stock_us": stock, "noise": noise}) == text


def test_a_faster_peer_is_named():
    times = {"ours_us": 100, "flops": 1, "rivals": {"A": 80, "B": 90, "A, MiB": 1}}
    shares = {"ours_us": 100, "copy_us": 80, "rivals": {"A": 0.81, "B": 0.88}}
    assert [*map(tables.faster_peer, (times, shares))] == ["A, by 25%", "B, by 10%"]
    assert not tables.faster_peer(times | {"ours_us": 81})
