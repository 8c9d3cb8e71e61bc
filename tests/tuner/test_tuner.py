"""`python -m mlx_ops tune`. Its clock is replaced, so that no test depends on speed."""

import math

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.runtime import tuned
from mlx_ops.tuner import command, search, trials

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("tuning_folder")]

NEVER = search.Deadlines(math.inf, math.inf)


@pytest.fixture(autouse=True)
def small_classes(monkeypatch):
    monkeypatch.setattr(tuned, "LENGTHS", (1024,))
    monkeypatch.setattr(tuned, "LARGE", 8192)
    monkeypatch.setattr(trials, "large_size", lambda: 8192)
    monkeypatch.setattr(trials, "_SMALL", 4096)
    monkeypatch.setattr(trials, "WIDTHS", (64,))
    monkeypatch.setattr(trials, "LEAST_PADDED_LENGTH", 40)


def clock(monkeypatch, times):
    monkeypatch.setattr(search, "_times", lambda runs, _: times(len(runs)))


def last_is_fastest(count):
    return [2.0] * (count - 1) + [1.0]


def test_the_fastest_is_stored_and_reported(backend, monkeypatch, capsys):
    clock(monkeypatch, last_is_fastest)
    tuned.save(device := mx.default_device().type, {"abs, float16": {"small": "mlx"}})
    assert command.main(["-k", "maps, 32", "-k", "ceil, float32", "--jobs", "1"]) == 0
    assert tuned.stored(device) == {
        "abs, float16": {"small": "mlx"},
        "maps, 32-bit": {"any": [256, 8]},
        "ceil, float32": {"small": "mlx", "large": "mlx"},
    }
    printed = capsys.readouterr()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.out.splitlines()]
    assert ["each map, float32", "2", "2", "2.00x", "2.00x", "2", "1.00x"] in rows
    assert "100%" in printed.err


@pytest.mark.parametrize(
    "name",
    [
        "forward, 32",
        "masked backward, 16",
        "reduce, 16",
        "map, 32",
        "strided, 16",
        "attention forward",
        "attention queries",
        "attention keys_and_values",
    ],
)
def test_every_candidate_is_right(backend, monkeypatch, name):
    counts = []
    clock(monkeypatch, lambda count: counts.append(count) or [1.0] * count)
    (finding,) = search.search(lambda: trials.launch_families([name]), {}, NEVER, 1)
    assert (finding.failures, finding.choice) == ((), None)
    assert counts[0] > 2


@pytest.mark.parametrize(
    "name", ["softmax, bfloat16", "logsumexp, float16", "cross_entropy, float32"]
)
def test_mlx_is_compared_in_each_class(backend, monkeypatch, name):
    clock(monkeypatch, last_is_fastest)
    findings = search.search(lambda: trials.builtin_families([name]), {}, NEVER, 1)
    assert [finding.shape for finding in findings] == ["1024 small", "1024 large"]
    assert all((each.choice == "mlx") == (each.builtin is not None) for each in findings)


def test_a_less_accurate_builtin_is_not_taken(backend, monkeypatch):
    clock(monkeypatch, last_is_fastest)
    accurate = mx.softmax
    monkeypatch.setattr(mx, "softmax", lambda x, **options: accurate(x, **options) * 1.001)
    findings = search.search(lambda: trials.builtin_families(["softmax, float32"]), {}, NEVER, 1)
    assert [(finding.choice, finding.builtin) for finding in findings] == [(None, None)] * 2


def test_a_wrong_or_refused_launch_config_is_reported(backend, monkeypatch):
    def function(x):
        choice = tuned._trials[-1].get("planted", {}).get("any")
        if choice == "refused":
            raise RuntimeError("too many threads")
        return [mlx_ops.abs(x) * (1.01 if choice == "wrong" else 1)]

    clock(monkeypatch, last_is_fastest)
    trial = trials._map_trial("abs", mx.float32, 4096, "any", ["right", "wrong", "refused"])
    family = search.Family("planted", [trial._replace(function=function)])
    (finding,) = search.search(lambda: [family], {}, NEVER, 1)
    assert finding.choice == "right"
    assert [failure.split(":")[0] for failure in finding.failures] == ["wrong", "refused"]


def test_classes_that_time_ran_out_for_keep_their_defaults(backend, capsys):
    assert command.main(["-k", "backward", "--minutes", "1e-9", "--jobs", "1"]) == 0
    assert "Time ran out for 4 of 4 classes" in capsys.readouterr().out
    assert tuned.stored(mx.default_device().type) == {}


def test_the_reference_backend_is_refused(backend, capsys):
    with mlx_ops.use_backend("reference"), pytest.raises(SystemExit):
        command.main([])
    assert "no kernels to tune" in capsys.readouterr().err
