"""The tuning file, and what its choices do."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families import FAMILIES, oracle
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.attention import launch_configs as attention
from mlx_ops.ops.elementwise.launch_configs import TUNABLE as MAPS
from mlx_ops.ops.elementwise.map import route
from mlx_ops.ops.linear_losses.launch_configs import TUNABLE as LINEAR
from mlx_ops.ops.lora import launch_configs as lora
from mlx_ops.ops.rows.launch_configs import ANY, TUNABLES, Tier
from mlx_ops.runtime import backends, cache, source, tuning_file
from mlx_ops.runtime.backends import Context, context_of
from mlx_ops.tuner import command
from tests.helpers import assert_close, normal, pull
from tests.ops.attention import checking
from tests.ops.losses import test_cross_entropy
from tests.rows import check_row_op

pytestmark = pytest.mark.usefixtures("tuning_folder")

# Reading and writing choices launches nothing, so any machine can do it for Metal.
METAL = Context("metal", mx.default_stream(mx.cpu), False)
TIER = Tier(ANY, "threadgroup", 8, 64)._asdict()


def in_use(tunable, dtype=mx.float32):
    """The choices that a new process would find."""
    tuning_file.stored.cache_clear(), cache.clear()
    return tunable.choices(METAL, dtype)


def saved():
    MAPS.save(METAL, mx.float32, "any", [128, 2])
    TUNABLES["forward"].save(METAL, mx.float32, "512", TIER)
    route("exp").save(METAL, mx.float32, "small", "mlx")
    return tuning_file.path(mx.cpu)


def test_a_round_trip():
    assert in_use(MAPS) == {}
    assert json.loads(saved().read_text())["format"] == 2
    assert (in_use(MAPS), in_use(route("exp"))) == ({"any": (128, 2)}, {"small": "mlx"})
    assert in_use(MAPS, mx.float16) == {}
    MAPS.save(METAL, mx.float32, "any", None)
    assert in_use(MAPS) == {}


def of_format_1(device=mx.cpu):
    """A file that the last release of format 1 wrote, as if on this device and this MLX."""
    record = json.loads((Path(__file__).parent / "data/tuning-format-1.json").read_text())
    own = tuning_file.path(device)
    record |= {"device": own.stem, "mlx": backends.MLX_VERSION}
    path = own.with_name(f"{own.stem}-{record['mlx']}-{record['kernels']}.json")
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(record))
    return path, record["choices"]


def test_a_file_of_format_1_keeps_every_choice_through_its_migration():
    def everything():
        found = {
            tunable.key(dtype): in_use(tunable, dtype)
            for family in FAMILIES
            for tunable in family.tunables
            for dtype in (mx.float32, mx.float16)
        }
        return {key: choices for key, choices in found.items() if choices}

    def values(choice):
        return tuple(choice.values() if isinstance(choice, dict) else choice)

    path, choices = of_format_1()
    text, before = path.read_text(), everything()
    assert before.keys() == choices.keys()
    for key, buckets in choices.items():
        assert {b: values(c) for b, c in buckets.items()} == {
            b: values(c) for b, c in before[key].items()
        }
    TUNABLES["forward"].save(METAL, mx.float32, "64", TIER)
    before["forward, 32-bit"]["64"] = Tier(**TIER)
    assert path.read_text() == text  # The earlier release can still read it.
    path.unlink()
    assert everything() == before


def test_a_released_file_of_format_2_keeps_every_entry(monkeypatch):
    """If this fails after an edit to a kernel whose choices still fit, add to `digests.json`."""
    monkeypatch.setattr(backends, "MLX_VERSION", "0.32.5")
    (path := tuning_file.path(mx.cpu)).parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parent / "data/tuning-format-2.json", path)
    entries = tuning_file.stored(mx.cpu)
    tunables = {
        tunable.key(dtype): (tunable, dtype)
        for family in FAMILIES
        for tunable in family.tunables
        for dtype in (mx.float32, mx.float16)
    }
    assert len(entries) > 20
    for key, (entry,) in entries.items():
        tunable, dtype = tunables[key]
        assert tunable.entry(entries, "metal", dtype) == entry, key
        assert in_use(tunable, dtype).keys() == entry.choices.keys()


def test_an_edit_to_one_kernel_discards_only_its_own_choices(monkeypatch, tmp_path):
    def edit(text):
        with (kernels / "rows/whole.h").open("a") as file:
            file.write(text)
        source.expanded.cache_clear()

    saved()
    monkeypatch.setattr(
        source, "KERNELS", kernels := shutil.copytree(source.KERNELS, tmp_path / "k")
    )
    try:
        edit("// A comment changes no kernel.\n")
        assert in_use(TUNABLES["forward"])
        edit("enum { EDITED };\n")
        with pytest.warns(UserWarning, match="'forward, 32-bit' were made for another version"):
            assert in_use(TUNABLES["forward"]) == {}
        assert (in_use(MAPS), in_use(route("exp"))) == ({"any": (128, 2)}, {"small": "mlx"})
    finally:
        source.expanded.cache_clear()


def test_another_mlx_discards_only_the_comparisons_with_it(monkeypatch):
    saved()
    monkeypatch.setattr(backends, "MLX_VERSION", "0.32.99")
    with pytest.warns(UserWarning, match="'exp, float32' were made for another version"):
        assert in_use(route("exp")) == {}
    assert in_use(MAPS) == {"any": (128, 2)}


TILING = attention.Tiling(4, 16, 1)._asdict()


@pytest.mark.parametrize(
    ("tunable", "bucket", "choice"),
    [
        (MAPS, "any", [0, 2]),
        (MAPS, "any", [1024, 2]),
        (MAPS, "any", "mlx"),
        (TUNABLES["forward"], "512", TIER | {"threads": 0}),
        (TUNABLES["forward"], "512", TIER | {"schedule": "cooperative", "splits": 8}),
        (TUNABLES["forward"], "512", TIER | {"cached_tiles": 99}),
        (TUNABLES["forward"], "512", TIER | {"colour": 1}),
        (TUNABLES["strided"], "512", TIER),
        (attention.TUNABLES["forward"], "64 64", TILING | {"simdgroups": 0}),
        (attention.TUNABLES["forward"], "256 256", TILING | {"block": 64}),
        (lora.TUNABLES["project_up"], "8", {"simdgroups": 0, "block": 64}),
        (LINEAR, "any", {"elements": 0, "rows": 8, "online_rows": 8}),
        (route("exp"), "small", 7),
    ],
)
def test_a_choice_that_does_not_fit_gives_a_warning_and_the_default(tunable, bucket, choice):
    tunable.save(METAL, mx.float32, bucket, choice)
    with pytest.warns(UserWarning, match=f"{tunable.name}.*'{bucket}' that does not fit"):
        assert in_use(tunable) == {}


def edited(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:90]), "is damaged"),
        (lambda path: path.write_bytes(b"\xff\x00"), "is damaged"),
        (lambda path: path.write_text("[]"), "is damaged"),
        (edited(entries={}), "is damaged"),
        (edited(format=3), "newer release"),
        (lambda path: (path.unlink(), path.mkdir()), "cannot be read"),
    ],
    ids=["cut", "binary", "a list", "edited", "newer", "a folder"],
)
def test_a_bad_file_gives_the_defaults_and_one_warning(spoil, message):
    spoil(saved())
    with pytest.warns(UserWarning, match=message) as caught:
        assert [in_use(MAPS), route("exp").choices(METAL, mx.float32)] == [{}, {}]
    assert len(caught) == 1


def test_the_file_of_another_device_is_ignored():
    path = saved()
    path.rename(path.with_name(f"{path.stem}_Pro.json"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert in_use(MAPS) == {}


@pytest.mark.kernels
def test_a_newer_file_is_left_alone(backend, capsys):
    path = tuning_file.path(mx.default_device().type)
    path.parent.mkdir(parents=True)
    path.write_text(text := '{"format": 3}')
    with pytest.raises(tuning_file.NewerFormatError):
        MAPS.save(context_of(None), mx.float32, "any", [128, 2])
    assert command.main(["-k", "maps", "--jobs", "1"]) == 1
    assert "newer release" in capsys.readouterr().err
    assert path.read_text() == text


WRITER = """
import sys
import mlx.core as mx
from mlx_ops.ops.elementwise.map import route
from mlx_ops.runtime.backends import Context
context, own = Context("metal", mx.default_stream(mx.cpu), False), route(sys.argv[1])
print(flush=True)
input()
for count in range(1, 41):
    own.save(context, mx.float32, str(count), "mlx")
    assert len(own.choices(context, mx.float32)) == count
"""


def test_two_processes_that_tune_at_once_both_keep_their_results():
    pipes, names = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, ("exp", "log")
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, name], **pipes) for name in names]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0]
    assert [len(in_use(route(name))) for name in names] == [40, 40]


@pytest.mark.kernels
def test_a_read_only_folder_is_read_but_not_tuned_into(backend, monkeypatch, capsys):
    device, user = mx.default_device().type, os.geteuid()
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.setattr(tuning_file, "folder", lambda: Path(name))
        MAPS.save(context_of(None), mx.float32, "any", [128, 2])
        for path in [*Path(name).iterdir(), Path(name)]:
            path.chmod(0o555)
        os.seteuid(user or 65534)  # Permissions do not bind root.
        try:
            assert tuning_file.stored(device)["maps, 32-bit"][0].choices == {"any": [128, 2]}
            assert command.main(["-k", "maps", "--jobs", "1"]) == 1
        finally:
            os.seteuid(user)
    assert f"cannot write to {name}" in capsys.readouterr().err


@pytest.mark.kernels
def test_stored_launch_configs_serve_their_buckets(programs):
    of_format_1(mx.default_device().type)
    for columns, is_tuned in ((256, False), (257, True), (512, True), (513, False)):
        programs.clear()
        check_row_op("softmax", normal((3, columns)))
        assert {"PACKS = 2" in program.definitions for program in programs} == {is_tuned}
    assert_close(mlx_ops.abs(x := normal((3000,))), np.abs(exact(x)))
    assert "PACKS = 2" in programs[-1].definitions
    checking.check(checking.qkv(70, 70, 2, 1, 64, mx.float16, 1), softcap=5.0)
    assert any("BLOCK = 16" in p.definitions for p in programs if p.name == "attention_forward")


@pytest.mark.kernels
def test_an_op_runs_with_the_default_in_place_of_a_config_of_no_threads(backend):
    TUNABLES["forward"].save(context_of(None), mx.float32, "512", TIER | {"threads": 0})
    with pytest.warns(UserWarning, match="does not fit"):
        check_row_op("softmax", normal((3, 300)))


@pytest.mark.kernels
def test_mlx_takes_only_the_calls_that_it_was_chosen_for(programs):
    routes = {tunable.name: tunable for family in FAMILIES for tunable in family.tunables}
    for op in ("softmax", "logsumexp", "cross_entropy", "exp"):
        routes[op].save(context_of(None), mx.float32, "64 " * (op != "exp") + "small", "mlx")
    x, targets = normal((3, 40)), test_cross_entropy.labels((3,), 40)

    def launched(result):
        mx.eval(result)
        return [programs.pop(0).name for _ in list(programs)]

    assert_close(mlx_ops.softmax(x, -1), oracle.softmax(exact(x)), 1e-4)
    assert_close(mlx_ops.exp(x), np.exp(exact(x)), 1e-4)
    assert_close(
        mlx_ops.cross_entropy(x, targets), oracle.cross_entropy(exact(x), exact(targets))[0]
    )
    assert mx.isnan(mlx_ops.cross_entropy(x, mx.array([0, 40, -1]))).tolist() == [False, True, True]
    assert launched(x) == []
    assert launched(pull(lambda x: mlx_ops.softmax(x, -1), [x], x)) == ["softmax_backward"]
    assert launched(pull(lambda x: mlx_ops.logsumexp(x, -1), [x], x[:, 0])) == [
        "logsumexp",
        "logsumexp_backward",
    ]
    assert launched(mlx_ops.softmax(x, -1, scale=2.0)) == ["softmax"]
    assert launched(mlx_ops.softmax(normal((3, 65)), -1)) == ["softmax"]
    assert launched(mlx_ops.exp(x.astype(mx.float16))) == ["exp"]
    assert launched(mlx_ops.cross_entropy(x, targets, ignore_index=0)) == ["cross_entropy"]
