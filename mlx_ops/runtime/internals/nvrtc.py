"""Compiles a CUDA kernel with NVRTC, as MLX would but without MLX's own headers.

Those headers take about 2 s to parse, and our kernels need only a few type names from them.
"""

import ctypes
import os
from functools import cache
from pathlib import Path

import mlx.core as mx

from mlx_ops.runtime import backends

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}

# These take the place of the two files that MLX includes before every custom kernel.
_HEADERS = {
    "cooperative_groups.h": "namespace cooperative_groups {}\n",
    "mlx/backend/cuda/device/utils.cuh": "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"
    + "".join(
        f"typedef signed {name} int{bits}_t;\ntypedef unsigned {name} uint{bits}_t;\n"
        for bits, name in _INTEGERS.items()
    )
    + "namespace mlx::core::cu {\n"
    "template <typename T> struct PerAxis {\n"
    "  T items[10];\n"
    "  const T& operator[](int axis) const { return items[axis]; }\n"
    "};\n"
    "typedef PerAxis<int32_t> Shape;\n"
    "typedef PerAxis<int64_t> Strides;\n"
    "}\n",
}


class CompileError(RuntimeError):
    """NVRTC refused a kernel. The message is its log."""


@cache
def _library() -> ctypes.CDLL:
    """MLX links NVRTC, so its own library resolves NVRTC's functions."""
    return ctypes.CDLL(mx.__file__)


def _version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _options() -> list[str]:
    major, minor = backends.compute_capability()
    architecture = f"sm_{major}{minor}{'a' if major >= 9 else ''}"
    return [f"--gpu-architecture={architecture}", "--device-as-default-execution-space"]


def _include_folders() -> list[Path]:
    """Where MLX looks for CUDA's headers: in NVIDIA's wheels, and then in the toolkit."""
    wheels = Path(mx.__file__).parents[1] / "nvidia"
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    own = wheels / ("cuda_runtime" if _version()[0] == 12 else f"cu{_version()[0]}")
    return [own / "include", Path(toolkit) / "include"]


@cache
def identity() -> str:
    """All that decides a compiled kernel, besides its source."""
    # The wheels' own names hold the patch releases of NVRTC and of CUDA's headers.
    wheels = sorted(path.name for path in Path(mx.__file__).parents[1].glob("nvidia_cuda_*"))
    return repr((_version(), wheels, _options(), _include_folders(), _HEADERS))


def _strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    """The compiled code or the log of a program."""
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{what}")(program, data)
    return data.raw


def compile_kernel(source: str, function: str) -> tuple[bytes, str]:
    """The cubin of `source`, and the mangled name of `function` in it."""
    nvrtc, program, mangled = _library(), ctypes.c_void_p(), ctypes.c_char_p()
    headers = len(_HEADERS), _strings(list(_HEADERS.values())), _strings(list(_HEADERS))
    options = _options() + [f"--include-path={folder}" for folder in _include_folders()]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", *headers)
    try:
        nvrtc.nvrtcAddNameExpression(program, function.encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
            raise CompileError(_fetch(program, "ProgramLog").decode(errors="replace").strip("\0\n"))
        nvrtc.nvrtcGetLoweredName(program, function.encode(), ctypes.byref(mangled))
        return _fetch(program, "CUBIN"), (mangled.value or b"").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
