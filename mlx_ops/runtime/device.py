"""What the GPU has, beyond what `mx.device_info` says outright."""

import ctypes
import platform
import plistlib
import re
import subprocess
from functools import cache
from xml.parsers.expat import ExpatError

import mlx.core as mx

_CUDA_MULTIPROCESSOR_COUNT = 16  # the number of that attribute in cuda.h

# The emulator has no cores, and a virtual Mac does not list its own. This is a mid-range chip's.
_ASSUMED_CORES = 16


def _apple_cores() -> int:
    command = ["/usr/sbin/ioreg", "-a", "-r", "-d", "1", "-c", "AGXAccelerator"]
    try:
        listing = subprocess.run(command, capture_output=True, check=True, timeout=2).stdout
        return max(int(plistlib.loads(listing)[0]["gpu-core-count"]), 1)
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError, ExpatError):
        return _ASSUMED_CORES  # The count only decides how finely some sums are split.


def _nvidia_cores() -> int:
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetAttribute(
        ctypes.byref(count), _CUDA_MULTIPROCESSOR_COUNT, 0
    ):
        raise RuntimeError(f"[mlx_ops] the CUDA driver gave error {status} for the GPU's size.")
    return count.value


@cache
def gpu_cores() -> int:
    """The cores of an Apple GPU, or the multiprocessors of an NVIDIA one."""
    if mx.metal.is_available():
        return _apple_cores()
    return _nvidia_cores() if mx.cuda.is_available() else _ASSUMED_CORES


def gpu_memory() -> int:
    """The bytes that a Mac recommends to its GPU, or that an NVIDIA card has."""
    key = "max_recommended_working_set_size" if mx.metal.is_available() else "total_memory"
    return int(mx.device_info(mx.gpu)[key])


@cache
def has_neural_accelerators() -> bool:
    """Whether MLX's products use the matrix hardware of an M5 or later, which ours cannot reach.

    The rule is MLX's own: it goes by the GPU's generation and the version of macOS.
    """
    if not mx.metal.is_available():
        return False
    chip = re.search(r"_g(\d\d)([a-z])$", str(mx.device_info(mx.gpu)["architecture"]))
    system = [int(number) for number in re.findall(r"\d+", platform.mac_ver()[0])]
    return bool(chip and int(chip[1]) >= (18 if chip[2] == "p" else 17) and system >= [26, 2])
