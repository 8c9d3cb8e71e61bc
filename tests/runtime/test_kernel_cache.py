"""Compiled CUDA kernels on disk.

The first tests run anywhere, with a stand-in for NVRTC. The last need an NVIDIA GPU, and show that
MLX loads what we store.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import mlx.core as mx
import pytest
from platformdirs import user_cache_path

from mlx_ops.runtime import backends
from mlx_ops.runtime.internals import kernel_cache, nvrtc


@pytest.fixture
def compiled(monkeypatch):
    """The sources that were compiled into an empty cache."""
    sources = []

    def compile_kernel(source, function):
        sources.append(source)
        time.sleep(0.05)
        return source.encode(), function.replace("::", "_")

    monkeypatch.setattr(nvrtc, "compile_kernel", compile_kernel)
    monkeypatch.setattr(nvrtc, "identity", lambda: "13.0 for sm_90a")
    monkeypatch.setattr(kernel_cache, "_new_kernel", mx.fast.metal_kernel)
    kernel_cache._sources_can_be_read.cache_clear()
    with tempfile.TemporaryDirectory() as folder:  # Any user may enter it, unlike tmp_path.
        monkeypatch.setenv("MLX_PTX_CACHE_DIR", folder)
        yield sources
    kernel_cache._sources_can_be_read.cache_clear()


def prepare(body="y[0] = x[0];", dtype=mx.float32):
    """The name of the kernel that is handed out. MLX exports Metal's kernels as it does CUDA's."""
    names = []

    def create(name):
        names.append(name)
        return mx.fast.metal_kernel(name, ["x"], ["y"], body)

    kernel_cache.cached_kernel(create, "copy", ("common/softcap.h",), [dtype], [dtype])
    return names[-1]


def entry(suffix=".ptx"):
    (path,) = kernel_cache.folder().glob(f"*{suffix}")
    return path


def test_a_kernel_is_compiled_once_however_many_ask_at_once(compiled):
    with ThreadPoolExecutor(4) as pool:
        names = {future.result() for future in [pool.submit(prepare) for _ in range(4)]}
    assert names == {prepare()}
    assert len(compiled) == 1


def test_all_that_can_change_a_kernel_is_in_its_key(compiled, monkeypatch):
    prepare(), prepare("y[0] = -x[0];"), prepare(dtype=mx.float16)
    monkeypatch.setattr(nvrtc, "identity", lambda: "13.0 for sm_80")
    prepare()
    monkeypatch.setattr(backends, "MLX_VERSION", "0.32.99")
    prepare()
    assert len(compiled) == len(list(kernel_cache.folder().glob("*.ptx"))) == 5


DAMAGE = {
    "cut": lambda: entry().write_bytes(entry().read_bytes()[:100]),
    "empty": lambda: entry().write_bytes(b""),
    "one bit": lambda: entry().write_bytes(
        bytes([entry().read_bytes()[0] ^ 1]) + entry().read_bytes()[1:]
    ),
    "no names": lambda: entry(".txt").unlink(),
    "other names": lambda: entry(".txt").write_text("a\tb\n"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_compiled_again(compiled, damage):
    name, whole = prepare(), [entry().read_bytes(), entry(".txt").read_bytes()]
    damage()
    assert prepare() == name
    assert [entry().read_bytes(), entry(".txt").read_bytes()] == whole


def test_a_read_only_cache_serves_what_is_whole_and_hides_the_rest_from_mlx(compiled):
    name, user = prepare(), os.geteuid()
    path = entry()
    for file in [*path.parent.iterdir(), path.parent]:
        file.chmod(0o555)

    def as_a_user(*arguments):
        os.seteuid(user or 65534)  # Permissions do not bind root.
        try:
            return prepare(*arguments)
        finally:
            os.seteuid(user)

    assert as_a_user() == name
    with pytest.warns(UserWarning, match="cannot be kept in .*Permission denied") as caught:
        names = [as_a_user(f"y[0] = {n};") for n in (1, 2)]
    assert (len(caught), all(each.endswith("_uncached") for each in names)) == (1, True)
    path.chmod(0o644), path.write_bytes(b"damaged"), path.chmod(0o444)
    assert as_a_user() != name
    assert len(compiled) == 1


def test_no_code_is_loaded_from_a_folder_that_others_may_write(compiled):
    name = prepare()
    kernel_cache.folder().chmod(0o777)
    with pytest.warns(UserWarning, match="another user may write there") as caught:
        names = {prepare(), prepare()}
    assert (len(caught), len(names - {name})) == (1, 2)


@pytest.mark.parametrize("mode", [0o755, 0o777])
def test_mlx_gets_another_folder_only_if_its_default_is_not_the_users(monkeypatch, tmp_path, mode):
    monkeypatch.setenv("MLX_PTX_CACHE_DIR", ""), monkeypatch.delenv("MLX_PTX_CACHE_DIR")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "mlx").mkdir(), (tmp_path / "mlx").chmod(mode)
    kernel_cache.claim_folder()
    own = tmp_path if mode == 0o755 else user_cache_path("mlx_ops")
    assert kernel_cache.folder().is_relative_to(own)


def test_kernels_that_are_long_unused_are_deleted_when_another_is_stored(compiled):
    prepare(), prepare("y[0] = 1;")
    (of_mlx := kernel_cache.folder() / "gather.ptx").touch()
    for path in kernel_cache.folder().iterdir():
        os.utime(path, (0, time.time() - kernel_cache.MAX_UNUSED_SECONDS - 1))
    kernel_cache._prune.cache_clear()
    prepare(), prepare("y[0] = 2;"), prepare()
    assert (len(compiled), of_mlx.exists()) == (3, True)
    assert len(list(kernel_cache.folder().glob("custom*.txt"))) == 2


def test_if_mlxs_record_of_a_kernel_moves_mlx_compiles_with_one_warning(compiled, monkeypatch):
    export = mx.export_function

    def moved(callback, *arguments):
        export(lambda r: callback(r | {"arguments": [0, *r.get("arguments", [])]}), *arguments)

    monkeypatch.setattr(mx, "export_function", moved)
    with pytest.warns(UserWarning, match="works differently") as caught:
        names = [prepare(), prepare(dtype=mx.float16)]
    assert (len(caught), compiled) == (1, [])
    assert all(name.endswith("_uncached") for name in names)


def test_what_we_cannot_compile_is_left_to_mlx_with_a_warning(compiled, monkeypatch):
    def refuse(*_):
        raise nvrtc.CompileError("no such header")

    monkeypatch.setattr(nvrtc, "compile_kernel", refuse)
    with pytest.warns(UserWarning, match="no such header"):
        prepare()
    assert not list(kernel_cache.folder().glob("*.ptx"))


# With an argument, it compiles a kernel that gives another result than the source says.
PROCESS = """
import sys
import mlx.core as mx
import mlx_ops
from mlx_ops.runtime.internals import nvrtc

real = nvrtc.compile_kernel
if sys.argv[1:]:
    nvrtc.compile_kernel = lambda source, name: real(source.replace("x + 1.0f", "x + 2.0f"), name)
op = mlx_ops.define_map("next", msl="x + 1.0", derivative="1.0", reference=lambda x: x + 1)
print(op(mx.array([1.0, 5.0, 2.0, 7.0])[::2]).tolist())
"""


@pytest.mark.gpu
def test_mlx_runs_the_stored_code_in_every_process(backend, tmp_path):
    if not mx.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")

    def process(*arguments, **variables):
        command = [sys.executable, "-c", PROCESS, *arguments]
        environment = {k: v for k, v in os.environ.items() if k != "MLX_PTX_CACHE_DIR"}
        environment |= {"TMPDIR": str(tmp_path)} | variables
        return subprocess.check_output(command, env=environment, text=True).strip()

    changed = "MLX has changed: revise mlx_ops/runtime/internals/kernel_cache.py"
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(process, ["planted"] * 3)) == {"[3.0, 4.0]"}, changed
        unusable = pool.submit(partial(process, MLX_PTX_CACHE_DIR="/proc/none"))
        assert process() == "[3.0, 4.0]", changed
        assert unusable.result() == "[2.0, 3.0]"
    (path,) = Path(tmp_path).rglob("custom_kernel_next*.ptx")
    path.write_bytes(path.read_bytes()[:1000])
    assert process() == "[2.0, 3.0]"
