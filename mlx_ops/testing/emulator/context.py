"""`emulate_metal`."""

import atexit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import mlx.core as mx
from platformdirs import user_cache_path

from mlx_ops.runtime import backends
from mlx_ops.runtime.internals.transforms import compile_is_enabled
from mlx_ops.testing.emulator.device import Emulator


@cache
def _emulator() -> Emulator:
    """One for the process, since a kernel may be kept and called after the block has ended."""
    emulator = Emulator(user_cache_path("mlx_ops") / "emulator", portable=False)
    atexit.register(emulator.close)
    return emulator


@contextmanager
def emulate_metal() -> Iterator[None]:
    """Inside it, `mx.fast.metal_kernel` makes kernels that run on the CPU, under strict checks.

    A module that makes its kernels on import must be imported inside. A kernel runs as soon as it
    is called, so `mx.compile` is off. `mlx_ops.use_backend("metal")` emulates this package's ops.

    Returns:
        A context manager.

    Raises:
        RuntimeError: A compiler is missing. It says what to install.
        CompileError: From a kernel that is not valid MSL, or uses a feature that is not emulated.
        KernelFault: From a kernel that races, reads what was never written, or goes out of bounds.

    Example:
        >>> with mlx_ops.testing.emulate_metal(), mlx_ops.use_backend("metal"):
        ...     mlx_ops.softmax(mx.zeros(2))
        array([0.5, 0.5], dtype=float32)
    """
    with ExitStack() as stack:
        stack.enter_context(patch.object(mx.fast, "metal_kernel", _emulator().metal_kernel))
        stack.enter_context(patch.object(backends.state, "emulating", True))
        if compile_is_enabled():
            mx.disable_compile()
            stack.callback(mx.enable_compile)
        yield
