"""Choosing a backend and a stream."""

import os
import plistlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.runtime import device, launch, plan
from tests.conftest import GPU
from tests.helpers import assert_close, assert_sums_close, normal

ABSENT = "cuda" if GPU == "metal" else "metal"


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def test_the_device_decides():
    assert mlx_ops.backend() == (GPU or "reference")
    assert mlx_ops.backend(stream=mx.cpu) == "reference"


@pytest.mark.kernels
def test_use_backend_nests_and_is_per_thread(backend, programs):
    native = mlx_ops.backend()
    with mlx_ops.use_backend("reference"):
        assert mlx_ops.backend() == "reference"
        mlx_ops.softmax(mx.ones(9))
        assert not programs
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(mlx_ops.backend).result() == native
    assert mlx_ops.backend() == native


@pytest.mark.parametrize(
    ("name", "message"), [("opencl", "must be one of"), (ABSENT, "not available")]
)
def test_a_bad_choice_is_an_error(name, message):
    with (
        pytest.raises(ValueError, match=rf"\[use_backend\] .*{message}"),
        mlx_ops.use_backend(name),
    ):
        pass
    assert message in python("import mlx_ops; mlx_ops.exp(1.0)", MLX_OPS_BACKEND=name).stderr


def test_the_environment_chooses():
    assert (
        python("import mlx_ops; print(mlx_ops.backend())", MLX_OPS_BACKEND="reference").stdout
        == "reference\n"
    )


def test_a_missing_library_names_the_extra():
    assert (
        "mlx_ops[cuda13]"
        in python("import sys; sys.modules['mlx.core'] = None; import mlx_ops").stderr
    )


def test_the_package_does_not_import_mlx_lm():
    assert python("import sys, mlx_ops; print('mlx_lm' in sys.modules)").stdout == "False\n"


@pytest.mark.kernels
def test_a_failing_kernel_is_not_hidden(programs, monkeypatch):
    def broken(*_):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(launch.Launcher, "bound", broken)
    with pytest.raises(RuntimeError, match="no kernel"):
        mlx_ops.softmax(mx.ones(9))


def test_every_op_takes_a_stream(backend):
    x, t = normal((1, 2, 20, 8), std=1.0), mx.zeros((1, 2, 20), mx.int32)
    state = mlx_ops.softmax_step(x)[2]
    calls = [
        lambda x, **s: mlx_ops.softmax(x, 1, **s),
        lambda x, **s: mlx_ops.logsumexp(x, -1, True, **s),
        lambda x, **s: mlx_ops.softcap(x, 2.0, **s),
        lambda x, **s: mlx_ops.swiglu(x, x, **s),
        lambda x, **s: mlx_ops.merge_states(state, mlx_ops.softmax_step(x, **s)[2], **s).max,
        lambda x, **s: mlx_ops.attention(x, x, x, scale=0.1, softcap=3.0, **s),
        lambda x, **s: mlx_ops.cross_entropy(x, t, **s),
        lambda x, **s: mlx_ops.linear_cross_entropy(x, x[0, 0], t, **s),
    ]
    for stream in (mx.new_stream(mx.default_device()), mx.cpu):
        for call in calls:
            on_stream = mx.grad(lambda x, call=call, s=stream: mx.square(call(x, stream=s)).sum())(
                x
            )
            assert_sums_close(
                on_stream, mx.grad(lambda x, call=call: mx.square(call(x)).sum())(x), 1e-4
            )


@pytest.mark.gpu
def test_a_gpu_backend_refuses_a_cpu_stream(backend):
    with mlx_ops.use_backend(GPU), pytest.raises(ValueError, match="cannot run on"):
        mlx_ops.exp(mx.ones(9), stream=mx.cpu)


@pytest.mark.gpu
def test_float64_takes_the_reference_where_mlx_allows(backend):
    assert mlx_ops.softmax(mx.array([1.0, 1.0], mx.float64), stream=mx.cpu).tolist() == [0.5, 0.5]


@pytest.mark.gpu
def test_a_replayed_shape_still_heeds_the_device_the_backend_and_the_type(backend, monkeypatch):
    x, want = mx.array([0.0, 1.0, 2.0]), oracle.softmax(np.arange(3.0))
    for _ in range(plan.CALLS_BEFORE_REPLAY + 2):
        assert_close(mlx_ops.softmax(x), want)
    assert_close(mlx_ops.softmax(x.astype(mx.float16)), want)
    monkeypatch.setattr(launch.Launcher, "bound", None)
    assert_close(mlx_ops.softmax(x), want)
    assert_close(mlx_ops.softmax(mx.array([0.0, 1.0, 2.0], mx.float64), stream=mx.cpu), want)
    assert_close(mlx_ops.softmax(x, stream=mx.cpu), want)
    with mlx_ops.use_backend("reference"):
        assert_close(mlx_ops.softmax(x), want)


@pytest.mark.parametrize(
    ("outcome", "cores"),
    [
        (plistlib.dumps([{"gpu-core-count": 38}]), 38),
        (plistlib.dumps([{}]), 16),
        (plistlib.dumps([{"gpu-core-count": 38}])[:-30], 16),
        (b"", 16),
        (PermissionError(), 16),
        (subprocess.TimeoutExpired("ioreg", 2), 16),
    ],
    ids=["listed", "not listed", "cut short", "silent", "refused", "hung"],
)
def test_a_macs_cores_are_those_that_its_registry_lists(monkeypatch, outcome, cores):
    result = SimpleNamespace(stdout=outcome) if isinstance(outcome, bytes) else outcome
    monkeypatch.setattr(device.subprocess, "run", Mock(side_effect=[result]))
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    assert device.gpu_cores.__wrapped__() == cores


@pytest.mark.parametrize(
    ("chip", "system", "expected"),
    [
        ("applegpu_g17s", "26.2", True),
        ("applegpu_g17g", "27.0.1", True),
        ("applegpu_g17s", "26.1", False),
        ("applegpu_g16s", "26.2", False),
        ("applegpu_g17p", "26.2", False),
        ("air64_v27", "26.2", False),
    ],
)
def test_which_macs_have_neural_accelerators(monkeypatch, chip, system, expected):
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda _: {"architecture": chip})
    monkeypatch.setattr(device.platform, "mac_ver", lambda: (system,))
    assert device.has_neural_accelerators.__wrapped__() == expected
