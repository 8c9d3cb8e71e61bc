"""The tuning file, and what its choices do."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.runtime import tuned
from mlx_ops.runtime.attention_tuning import Tiling
from mlx_ops.runtime.tuning import ANY, Tier
from mlx_ops.testing import oracle
from mlx_ops.testing.oracle import exact
from mlx_ops.tuner import command
from tests.helpers import assert_close, normal, pull
from tests.ops.attention import checking
from tests.ops.losses import test_cross_entropy
from tests.rows import check_row_op

CHOICES = {"maps, 32-bit": {"any": [128, 2]}, "exp, float32": {"small": "mlx"}}

pytestmark = pytest.mark.usefixtures("tuning_folder")


def test_a_round_trip():
    assert tuned.stored(mx.cpu) == {}
    path = tuned.save(mx.cpu, CHOICES)
    assert tuned.stored(mx.cpu) == CHOICES
    assert json.loads(path.read_text())["format"] == 1
    assert list(path.parent.iterdir()) == [path]


def test_a_file_of_format_1_opens():
    """This text is what releases have written, so it must keep working."""
    record = json.loads(
        '{"format": 1, "checksum": "55c6b7df86713bf1", '
        '"choices": {"exp, float32": {"small": "mlx"}}}'
    )
    tuned.folder().mkdir(parents=True)
    tuned.path(mx.cpu).write_text(json.dumps(record | tuned._identity(mx.cpu)))
    assert tuned.stored(mx.cpu) == {"exp, float32": {"small": "mlx"}}


def edited(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:90]), "is damaged"),
        (lambda path: path.write_bytes(b"\xff\x00"), "is damaged"),
        (lambda path: path.write_text("[]"), "is damaged"),
        (edited(choices={"maps, 32-bit": {"any": [7, 2]}}), "is damaged"),
        (edited(format=2), "newer release"),
        (edited(kernels="0"), "another version"),
        (lambda path: path.rename(path.with_stem(path.stem[:-4])), "another version"),
        (lambda path: (path.unlink(), path.mkdir()), "cannot be read"),
    ],
    ids=["cut", "binary", "a list", "edited", "newer", "copied", "stale", "a folder"],
)
def test_a_bad_file_gives_the_defaults_and_one_warning(spoil, message):
    spoil(tuned.save(mx.cpu, CHOICES))
    with pytest.warns(UserWarning, match=message) as caught:
        assert [tuned.stored(mx.cpu), tuned.stored(mx.cpu)] == [{}, {}]
    assert len(caught) == 1


def test_the_file_of_another_device_is_ignored():
    path = tuned.save(mx.cpu, CHOICES)
    path.rename(path.with_name(f"Other{path.name}"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tuned.stored(mx.cpu) == {}


WRITER = """
import sys
import mlx.core as mx
from mlx_ops.runtime import tuned
print(flush=True)
input()
for _ in range(100):
    tuned.save(mx.cpu, {"family": dict.fromkeys(map(str, range(2000)), sys.argv[1])})
    assert len(set(tuned.stored(mx.cpu)["family"].values())) == 1
"""


def test_two_processes_write_and_read_at_once():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, name], **pipes) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0]
    assert set(tuned.stored(mx.cpu)["family"].values()) in ({"a"}, {"b"})
    assert len(list(tuned.folder().iterdir())) == 1


@pytest.mark.kernels
def test_a_read_only_folder_is_read_but_not_tuned_into(backend, monkeypatch, capsys):
    device, user = mx.default_device().type, os.geteuid()
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.setattr(tuned, "folder", lambda: Path(name))
        identity = tuned._identity(device)
        monkeypatch.setattr(tuned, "_identity", lambda _: identity)
        tuned.save(device, CHOICES)
        Path(name).chmod(0o555)
        os.seteuid(user or 65534)  # Permissions do not bind root.
        try:
            assert tuned.stored(device) == CHOICES
            assert command.main(["-k", "maps", "--jobs", "1"]) == 1
        finally:
            os.seteuid(user)
    assert f"cannot write to {name}" in capsys.readouterr().err


@pytest.mark.kernels
def test_stored_launch_configs_serve_their_classes(programs):
    tier = Tier(ANY, "threadgroup", 8, 64)._asdict()
    families = {f"{kind}, 32-bit": {"512": tier} for kind in ("forward", "backward")}
    families["attention forward, 16-bit"] = {"64 64": Tiling(4, 16, 1)._asdict()}
    tuned.save(mx.default_device().type, families | CHOICES)
    for columns, is_tuned in ((256, False), (257, True), (512, True), (513, False)):
        programs.clear()
        check_row_op("softmax", normal((3, columns)))
        assert {program.threads == 64 for program in programs} == {is_tuned}
    assert_close(mlx_ops.abs(x := normal((3000,))), np.abs(exact(x)))
    assert "PACKS = 2" in programs[-1].definitions
    checking.check(checking.qkv(70, 70, 2, 1, 64, mx.float16, 1), softcap=5.0)
    assert any("BLOCK = 16" in p.definitions for p in programs if p.name == "attention_forward")


@pytest.mark.kernels
def test_mlx_takes_only_the_calls_that_it_was_chosen_for(programs):
    families = {
        f"{op}, float32": {"64 small": "mlx"} for op in ("softmax", "logsumexp", "cross_entropy")
    }
    tuned.save(mx.default_device().type, families | CHOICES)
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
