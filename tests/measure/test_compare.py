"""`compare` and `python -m mlx_ops bench`. No test depends on a speed."""

import json

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.measure import timing
from mlx_ops.runtime.autodiff import identity_with_vjp
from mlx_ops.runtime.internals.transforms import without_compile
from mlx_ops.testing import bench
from tests.helpers import normal


@pytest.fixture(autouse=True)
def _not_compiled():
    with without_compile():
        yield


def test_it_finds_a_wrong_value_and_a_wrong_gradient():
    x, doubled = normal((8, 64), std=1), identity_with_vjp(lambda g: [2 * g[0]])
    found = mlx_ops.compare(lambda x: mx.exp(x) * 1.01, mx.exp, x)
    assert found.baseline.error == found.compiled.error < 1e-6
    assert 0.005 < found.function.error < 0.01
    forward, backward = (
        mlx_ops.compare(lambda x: mx.exp(doubled([x])[0]), mx.exp, x, grad=each).function.error
        for each in (False, True)
    )
    assert (forward < 1e-6, backward > 0.5) == (True, True)


@pytest.mark.parametrize(("grad", "arrays"), [(False, 2), (True, 5)])
def test_its_figures_follow_from_the_times(monkeypatch, grad, arrays):
    def seconds(calls, batch, rounds):
        assert 2 * calls[-1][1][0].nbytes == arrays * x.nbytes
        return [2e-6, 8e-6, 6e-6, 1e-6]

    monkeypatch.setattr(timing, "seconds", seconds)
    found = mlx_ops.compare(mx.exp, mx.exp, x := normal((64, 1024), mx.bfloat16), grad=grad)
    assert (found.function.share_of_copy, found.speedup) == pytest.approx((0.5, 3))
    assert found.function.peak_bytes >= x.nbytes
    assert all(each in str(found) for each in ("baseline, compiled", "6.0", "50%", "3.00x"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((mx.exp, "exp", mx.ones(2)), "must be callable"),
        ((mx.exp, mx.exp), "one or more arrays"),
        ((mx.exp, mx.sum, mx.ones(2)), r"gives shapes \[\(2,\)\], and baseline gives \[\(\)\]"),
        ((mx.abs, mx.abs, mx.arange(2)), "needs a float input"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=rf"^\[compare\] .*{message}"):
        mlx_ops.compare(*arguments, grad=True)


def test_every_op_of_the_command_agrees_with_mlxs(capsys):
    for name in bench.PAIRS:
        assert bench.main([name, "--shape=1x2x9x32", "--dtype=float32", "--grad", "--json"]) == 0
        (result,) = json.loads(capsys.readouterr().out)["results"]
        assert result["function"]["error"] < 1e-5, name


def test_the_command_prints_tables_and_draws_a_plot(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert bench.main(["softmax", "--shape", "4x64", "2x300", "--dtype", "float16", "--plot"]) == 0
    printed = capsys.readouterr()
    assert printed.out.count("| MLX, compiled") == 2
    assert "softmax, 2x300, float16" in printed.out
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags",
    [
        "matmul",
        "exp --shape 0x4",
        "exp --shape 4xa",
        "attention --shape 4x4",
        "exp --plot no/a.png",
    ],
)
def test_bad_flags(flags):
    with pytest.raises(SystemExit, match="2"):
        bench.main(flags.split())
