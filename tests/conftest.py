"""One suite for every backend: a test that takes `backend` runs on each that this machine has."""

import ctypes
import math
import os
import sys
from functools import partial

# Read once by MLX's CUDA backend, whose float32 matmuls otherwise keep only 10 bits.
os.environ["MLX_ENABLE_TF32"] = "0"
# The tests run in several processes, whose cores the idle threads of a BLAS would keep busy.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# The tests must neither see the tuning file of this machine nor change it.
os.environ["XDG_CACHE_HOME"] = os.path.join(os.path.dirname(__file__), "../.pytest_cache/home")

import mlx.core as mx
import pytest
from hypothesis import HealthCheck, settings

from mlx_ops.runtime import backends, cache, launch, plan, tuning_file
from mlx_ops.runtime.internals import command_buffers
from mlx_ops.runtime.verification import kernels, record
from mlx_ops.testing.emulator import Emulator
from tests.metal import Mac, summing_in_float32

GPU = "metal" if mx.metal.is_available() else "cuda" if mx.cuda.is_available() else None
AVAILABLE = ["reference", *["emulator"] * (sys.platform == "linux"), *["gpu"] * (GPU is not None)]

settings.register_profile(
    "suite",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("suite")


def pytest_addoption(parser):
    parser.addoption(
        "--backends", default=",".join(AVAILABLE), help="of reference, emulator and gpu"
    )
    parser.addoption("--pretrained", help="a model for tests/lm/test_pretrained.py to download")
    parser.addoption(
        "--steps", type=int, default=30, help="for each loop of tests/lm/test_memory.py"
    )
    parser.addoption("--exhaustive", action="store_true", help="run every case, not a sample")
    parser.addoption("--logits", help="a file from examples/next_token.py --save-logits")


def _selected(config):
    names = config.getoption("backends").split(",")
    if missing := set(names) - set(AVAILABLE):
        raise pytest.UsageError(f"this machine has {AVAILABLE}, not {sorted(missing)}")
    return names


def pytest_configure(config):
    """On a CPU, `mx.compile` runs a C++ compiler for each chain that it fuses, for a second each.

    So there it traces and simplifies, but fuses only in an exhaustive run. MLX has that mode in its
    C++ interface, as `set_compile_mode(CompileMode::no_fuse)`.
    """
    if GPU is None and not config.getoption("exhaustive"):
        set_mode = ctypes.CDLL(mx.__file__)._ZN3mlx4core16set_compile_modeENS0_11CompileModeE
        mx.enable_compile = partial(set_mode, 2)
        mx.enable_compile()


def pytest_report_header(config):
    device = GPU and mx.device_info(mx.gpu)["device_name"]
    return f"backends: {', '.join(_selected(config))}; GPU: {device}"


def _is_exhaustive(item):
    is_slow = item.get_closest_marker("slow") and item.callspec.params["backend"] == "emulator"
    return is_slow or item.get_closest_marker("exhaustive")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        items[:] = [item for item in items if not _is_exhaustive(item)]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marks = {mark.name for mark in metafunc.definition.iter_markers()}
        unsuited = {
            "kernels": {"reference"},
            "lazy": {"emulator"},
            "gpu": {"reference", "emulator"},
        }
        left_out = set().union(*(names for mark, names in unsuited.items() if mark in marks))
        names = [name for name in _selected(metafunc.config) if name not in left_out]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(autouse=True)
def _seeded():
    """A test's random numbers must not depend on the tests before it."""
    mx.random.seed(0)


@pytest.fixture(autouse=True)
def _new_plans():
    """An earlier test may have planned with other constants or tuned choices."""
    cache.clear()


@pytest.fixture(autouse=True)
def _verified_kernels(request, monkeypatch, tmp_path_factory):
    """Every kernel counts as verified, but in the tests of verification. No patch does."""
    kernels.forget()
    monkeypatch.setattr("mlx_ops.patching.verification.fingerprint", lambda *_: None)
    if request.node.get_closest_marker("verifies"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))
    else:
        monkeypatch.setattr(record, "has_passed", lambda context, key: True)


@pytest.fixture(scope="session")
def emulator(request):
    if "emulator" not in _selected(request.config):
        pytest.skip("the emulator is not among the backends")
    device = Emulator(request.config.cache.mkdir("emulator"))
    yield device
    device.close()


def _with_one_signature(create, **definition):
    """On CUDA, a kernel that is asked for other output types silently writes the first ones."""
    kernel, signatures = create(**definition), set()

    def call(*, inputs, output_dtypes, **launch):
        signatures.add((*(array.dtype for array in inputs), *output_dtypes))
        assert len(signatures) == 1, f"{definition['name']} is called on {signatures}"
        return kernel(inputs=inputs, output_dtypes=output_dtypes, **launch)

    return call


@pytest.fixture
def backend(request, monkeypatch):
    """Puts the named backend in force."""
    name = request.param
    if name == "emulator":
        create = partial(_with_one_signature, request.getfixturevalue("emulator").metal_kernel)
        monkeypatch.setattr(mx.fast, "metal_kernel", create)
        monkeypatch.setattr(backends, "_device_backend", lambda device: "metal")
        monkeypatch.setattr(backends, "state", request.getfixturevalue("_emulated_contexts"))
        monkeypatch.setattr(command_buffers, "METAL_BUFFER_ELEMENTS", 8)  # It has none.
        for product in ("gather_mm", "gather_qmm", "quantized_matmul"):
            monkeypatch.setattr(mx, product, summing_in_float32(getattr(mx, product)))
        mx.disable_compile()
    with mx.stream(mx.gpu if name == "gpu" else mx.cpu):
        assert backends.backend() == {"gpu": GPU, "emulator": "metal"}.get(name, name)
        yield name
    mx.enable_compile()


@pytest.fixture(scope="session")
def _emulated_contexts():
    return backends.ThreadState()


@pytest.fixture
def programs(backend, monkeypatch):
    """The kernels that this test launches."""
    seen, bind = [], launch.Launcher.bound

    def recording(launcher, *arguments):
        bound = bind(launcher, *arguments)
        return lambda *arrays: seen.append(launcher.kernel) or bound(*arrays)

    monkeypatch.setattr(plan, "CALLS_BEFORE_REPLAY", math.inf)  # A replay would go unseen.
    monkeypatch.setattr(launch.Launcher, "bound", recording)
    return seen


@pytest.fixture
def tuning_folder(monkeypatch, tmp_path):
    """An empty folder for tuning files, in this process and those that it starts."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tuning_file.stored.cache_clear()
    yield
    tuning_file.stored.cache_clear()


@pytest.fixture
def mac(monkeypatch):
    """A Mac on which nothing runs, but which tells what would."""
    (stand_in := Mac(monkeypatch)).without_running_kernels()
    monkeypatch.setattr(plan, "CALLS_BEFORE_REPLAY", math.inf)
    with mx.stream(mx.cpu):
        yield stand_in
