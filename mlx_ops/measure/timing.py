"""Time and memory of lazy MLX calls."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.runtime.device import gpu_cores, gpu_memory

Call = Callable[..., Any]


def _round(function: Call, inputs: Sequence[Any], batch: int) -> float:
    start = time.perf_counter()
    mx.eval([function(*inputs) for _ in range(batch)])
    return (time.perf_counter() - start) / batch


def round_times(
    calls: Sequence[tuple[Call, Sequence[Any]]], batch: int, rounds: int
) -> list[list[float]]:
    """For each (function, inputs), the time of a call in each round, Python included.

    A round is one `mx.eval` over `batch` calls. The functions take turns, so that drift in the
    clocks falls on all alike, and each timed round follows an untimed one of its own.
    """
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for found, (function, inputs) in zip(times, calls, strict=True):
            _round(function, inputs, batch)
            found.append(_round(function, inputs, batch))
    return times


def seconds(calls: Sequence[tuple[Call, Sequence[Any]]], batch: int, rounds: int) -> list[float]:
    """The median of each function's `round_times`."""
    return [statistics.median(found) for found in round_times(calls, batch, rounds)]


def copy_of(moved: float, dtype: mx.Dtype = mx.float32) -> tuple[Call, Sequence[Any]]:
    """A call that reads and writes so many bytes in all, and does nothing else of note."""
    size = max(int(moved / 2 / dtype.size), 1)
    mx.eval(x := mx.random.normal((size,), key=mx.random.key(0)).astype(dtype))
    return mx.negative, [x]


def batch_within_memory(most: int, each: float) -> int:
    """The calls in one round: no more than take a fifth of the GPU, at `each` bytes a call."""
    if mx.default_device().type == mx.cpu:
        return 1
    return max(min(most, int(gpu_memory() / 5 / max(each, 1))), 1)


def peak_bytes(function: Call, inputs: Sequence[Any]) -> int:
    """The most memory that one call takes beyond what is already in use, results included."""
    mx.eval(inputs)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(function(*inputs))
    return mx.get_peak_memory() - before


def release() -> None:
    """Hand cached memory back to the driver, which takes it only at a synchronisation."""
    mx.synchronize()
    mx.clear_cache()
    mx.synchronize()


def environment() -> dict[str, str]:
    """What a result depends on. On a Mac, the version of macOS decides the Metal compiler."""
    system = f"{platform.system()} {platform.machine()}"
    if mx.metal.is_available():
        chip, memory = mx.device_info(mx.gpu)["architecture"], gpu_memory() / 2**30
        system = f"macOS {platform.mac_ver()[0]}, {chip}, {gpu_cores()} cores, {memory:.1f} GiB"
    return {
        "backend": mlx_ops.backend(),
        "device": str(mx.device_info(mx.default_device())["device_name"]),
        "mlx_ops": mlx_ops.__version__,
        "mlx": version("mlx"),
        "python": platform.python_version(),
        "system": system,
    }


def type_name(dtype: mx.Dtype) -> str:
    return str(dtype).removeprefix("mlx.core.")
