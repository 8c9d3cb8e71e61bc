"""`python -m mlx_ops tune`. Its clock is replaced, so that no test depends on speed."""

import itertools
import math
import re

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.families import FAMILIES, trial
from mlx_ops.families.attention import trials as attention
from mlx_ops.families.elementwise.trials import map_trial
from mlx_ops.ops.elementwise.map import route
from mlx_ops.ops.experts import launch_configs as experts
from mlx_ops.ops.linear_losses import launch_configs as tiles
from mlx_ops.ops.rows import launch_configs as rows
from mlx_ops.runtime import tuned, tuning_file
from mlx_ops.runtime.backends import context_of
from mlx_ops.tuner import command, search
from tests.helpers import slow

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("tuning_folder")]

NEVER = search.Deadlines(math.inf, math.inf)
LAUNCH_CONFIGS = [
    tunable.name
    for family in FAMILIES
    for tunable in family.tunables
    if not isinstance(tunable, tuned.Route)
]


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(rows, "LENGTHS", (1024,))
    monkeypatch.setattr(tuned, "LARGE", 8192)
    monkeypatch.setattr(trial, "large_size", lambda: 8192)
    monkeypatch.setattr(trial, "SMALL_SIZE", 4096)
    monkeypatch.setattr(attention, "WIDTHS", (64,))
    monkeypatch.setattr(attention, "LENGTH", 80)
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 1 << 14)
    monkeypatch.setattr(tiles, "TILE_ROWS", 64)


def clock(monkeypatch, times):
    monkeypatch.setattr(search, "_times", lambda runs, _: times(len(runs)))


def last_is_fastest(count):
    return [2.0] * (count - 1) + [1.0]


def stored():
    entries = tuning_file.stored(mx.default_device().type)
    return {key: each[0].choices for key, each in entries.items()}


def test_the_fastest_is_stored_and_reported(backend, monkeypatch, capsys):
    clock(monkeypatch, last_is_fastest)
    route("abs").save(context_of(None), mx.float16, "small", "mlx")
    assert command.main(["-k", "maps, 32", "-k", "ceil, float32", "--jobs", "1"]) == 0
    assert stored() == {
        "abs, float16": {"small": "mlx"},
        "maps, 32-bit": {"any": [256, 8]},
        "ceil, float32": {"small": "mlx", "large": "mlx"},
    }
    printed = capsys.readouterr()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.out.splitlines()]
    assert ["each map, float32", "2", "2", "2.00x", "2.00x", "2", "1.00x"] in rows
    assert "100%" in printed.err


def test_an_interrupted_run_is_resumed_and_a_finished_one_starts_again(
    backend, monkeypatch, capsys
):
    def times(count):
        if next(timings) == 2:
            raise KeyboardInterrupt
        return last_is_fastest(count)

    timings, arguments = itertools.count(), ["-k", "ceil, float", "--jobs", "1"]
    clock(monkeypatch, times)
    assert command.main(arguments) == 130
    assert stored() == {"ceil, float32": {"small": "mlx", "large": "mlx"}}
    assert command.main(arguments) == 0
    assert "Resuming: 2 of 4" in capsys.readouterr().out
    assert (next(timings), len(stored()["ceil, float16"])) == (5, 2)
    clock(monkeypatch, lambda count: [1.0] + [2.0] * (count - 1))
    assert command.main(arguments) == 0
    assert stored() == {"ceil, float32": {}, "ceil, float16": {}}


@pytest.mark.parametrize(
    "name", [slow(n) if n in ("attention keys", "attention values") else n for n in LAUNCH_CONFIGS]
)
def test_candidates_are_right_and_take_effect(programs, backend, monkeypatch, name):
    """A GPU runs every candidate in both sizes. The emulator is slower, and takes a sample."""
    if name in ("attention keys", "attention values"):
        monkeypatch.setattr(attention, "WIDTHS", (256 if mx.cuda.is_available() else 128,))
    if backend == "emulator":
        monkeypatch.setattr(experts, "LOADS", {"few rows": 8, "many rows": 16})
        monkeypatch.setattr(experts, "FEW_ROWS", 12)
    trials = [each for each in command.selected([name]) if each.tunable.name == name]
    if backend == "emulator":
        one = trials[LAUNCH_CONFIGS.index(name) % len(trials)]
        trials = [one._replace(candidates=[one.candidates[0], one.candidates[-1]])]
    clock(monkeypatch, lambda count: [1.0] * count)
    for each in trials:
        (finding,) = search.search(lambda each=each: [each], NEVER, 1)
        assert finding.choice is None
        for failure in finding.failures:  # Tiles of another shape round in another order.
            errors = re.search(r"its error is (\S+), and the default's (\S+)", failure)
            assert name == "linear tiles", failure
            assert float(errors[1]) < 2.5 * float(errors[2])
        launched = set()
        for choice in each.candidates[0], each.candidates[-1]:
            programs.clear()
            with tuned.trying({each.key: {each.bucket: choice}}):
                each.function(*each.inputs())
            launched.add(tuple(programs))
        assert len(launched) == min(len(each.candidates), 2)


@pytest.mark.parametrize(
    "name", ["softmax, bfloat16", "logsumexp, float16", "cross_entropy, float32"]
)
def test_mlx_is_compared_in_each_bucket(backend, monkeypatch, name):
    clock(monkeypatch, last_is_fastest)
    findings = search.search(lambda: command.selected([name]), NEVER, 1)
    assert [finding.bucket for finding in findings] == ["1024 small", "1024 large"]
    assert all((each.choice == "mlx") == (each.builtin is not None) for each in findings)


def test_a_less_accurate_builtin_is_not_taken(backend, monkeypatch):
    clock(monkeypatch, last_is_fastest)
    accurate = mx.softmax
    monkeypatch.setattr(mx, "softmax", lambda x, **options: accurate(x, **options) * 1.001)
    findings = search.search(lambda: command.selected(["softmax, float32"]), NEVER, 1)
    assert [(finding.choice, finding.builtin) for finding in findings] == [(None, None)] * 2


def test_a_wrong_or_refused_launch_config_is_reported(backend, monkeypatch):
    def function(x):
        choice = planted.choices(context_of(None), mx.float32).get("any")
        if choice == "refused":
            raise RuntimeError("too many threads")
        return [mlx_ops.abs(x) * (1.01 if choice == "wrong" else 1)]

    clock(monkeypatch, last_is_fastest)
    planted = tuned.Tunable("planted", (), lambda *arguments: arguments[-1])
    one = map_trial(planted, "abs", mx.float32, 4096, "any", ["right", "wrong", "refused"])
    (finding,) = search.search(lambda: [one._replace(function=function)], NEVER, 1)
    assert finding.choice == "right"
    assert [failure.split(":")[0] for failure in finding.failures] == ["wrong", "refused"]


def test_buckets_that_time_ran_out_for_keep_their_defaults(backend, capsys):
    assert command.main(["-k", "masked backward", "--minutes", "1e-9", "--jobs", "1"]) == 0
    assert "Time ran out for 2 of 2 buckets" in capsys.readouterr().out
    assert stored() == {}


def test_the_reference_backend_is_refused(backend, capsys):
    with mlx_ops.use_backend("reference"), pytest.raises(SystemExit):
        command.main([])
    assert "no kernels to tune" in capsys.readouterr().err
