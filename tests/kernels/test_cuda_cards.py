"""Our kernels compile for each kind of NVIDIA card. NVRTC needs no GPU for that."""

import ctypes
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_ops.families import FAMILIES
from mlx_ops.runtime import backends, launch
from mlx_ops.runtime.internals import kernel_cache, nvrtc
from mlx_ops.runtime.program import TYPE_NAMES

# Each card's compute capability, and the KiB of shared memory that a threadgroup may take.
CARDS = {
    "T4": ((7, 5), 64),
    "A100": ((8, 0), 163),
    "H100": ((9, 0), 227),
    "B200": ((10, 0), 227),
    "RTX 5090": ((12, 0), 99),
}
SAMPLED_CARDS = ("T4", "H100", "RTX 5090")
LIBRARIES = sorted((Path(mx.__file__).parents[1] / "nvidia").glob("cu13/lib/libnvrtc*.so.13*"))

pytestmark = pytest.mark.skipif(not LIBRARIES, reason="needs NVRTC's wheel")


def cuda_source(inputs, outputs, input_names, output_names, source, header, **_):
    """The text that `mx.fast.cuda_kernel` builds, as MLX's custom_kernel.cpp has it."""
    layouts = {"shape": "Shape", "strides": "Strides", "ndim": "int"}
    parameters = []
    for name, dtype in zip(input_names, inputs, strict=True):
        parameters.append(f"const {TYPE_NAMES[dtype]}* {name}")
        used = (key for key in layouts if f"{name}_{key}" in source)
        parameters += [f"const __grid_constant__ {layouts[key]} {name}_{key}" for key in used]
    parameters += [f"{TYPE_NAMES[t]}* {n}" for n, t in zip(output_names, outputs, strict=True)]
    start = "".join(f'#include "{name}"\n' for name in nvrtc._HEADERS)
    kernel = f"__global__ void kernel({', '.join(parameters)}) {{\n{source}\n}}"
    return f"{start}{header}namespace mlx::core::cu {{\n{kernel}\n}}\n"


@pytest.fixture
def card(request, monkeypatch):
    """Makes the backend CUDA. Kernels give zeros, and their sources are collected by name."""
    (capability, kibibytes), sources = CARDS[request.param], {}

    def cached_kernel(create, name, includes, inputs, outputs):
        assert create.keywords["shared_memory"] <= 1024 * kibibytes, name
        sources[name] = cuda_source(inputs, outputs, **create.keywords)
        return lambda output_shapes, **_: [*map(mx.zeros, output_shapes, outputs)]

    libraries = {path.name: ctypes.CDLL(path) for path in LIBRARIES if "alt" not in path.name}
    monkeypatch.setattr(nvrtc, "_library", lambda: libraries["libnvrtc.so.13"])
    monkeypatch.setenv("CUDA_HOME", "/none")  # The wheels must have every header.
    monkeypatch.setattr(kernel_cache, "cached_kernel", cached_kernel)
    monkeypatch.setattr(launch, "_launchers", launch.Launcher)
    monkeypatch.setattr(backends, "compute_capability", lambda: capability)
    monkeypatch.setattr(backends, "_device_backend", lambda device: "cuda")
    monkeypatch.setattr(backends, "state", backends.ThreadState())
    with mx.stream(mx.cpu):
        yield sources


@pytest.mark.parametrize(
    "card",
    [pytest.param(n, marks=[] if n in SAMPLED_CARDS else pytest.mark.exhaustive) for n in CARDS],
    indirect=True,
)
def test_each_family_compiles_and_fits_the_shared_memory(card, request):
    """The sample is a family's last kernel, and one that copies rows asynchronously."""
    for family in FAMILIES:
        card.clear()
        for check in family.checks("cuda"):
            check.ours(*check.inputs)
        for function, inputs in family.awkward_calls():
            function(*inputs)
        texts = [*card.values()]
        if not request.config.getoption("exhaustive"):
            texts = texts[-1:] + [text for text in texts if "ops::reduce_staged" in text][:1]
        assert texts or backends.compute_capability() < (8, 0)
        for text in texts:
            assert nvrtc.compile_kernel(text, "mlx::core::cu::kernel")[0]
