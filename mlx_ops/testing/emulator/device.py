"""A stand-in for `mx.fast.metal_kernel` that runs each call at once, in the emulator."""

import math
import os
import struct
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_ops.testing.emulator.compiler import CompileError, Compiler

Arrays = list[mx.array]

_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}
_metal_kernel = mx.fast.metal_kernel
# A Metal buffer starts aligned. A fresh array on the CPU starts at this address, modulo 16.
_FRESH = np.array(mx.array([0.0] * 64), copy=False).ctypes.data % 16


class KernelFault(Exception):
    """A kernel broke a rule while it ran."""


def _generated(kernel: Callable[..., Any], inputs: Arrays, **call: Any) -> tuple[str, Any]:
    """The source that MLX would hand to Metal, and which layouts it would pass."""
    records: list[Any] = []
    blanks = [mx.zeros(array.shape, array.dtype) for array in inputs]
    mx.export_function(records.append, lambda *arrays: kernel(inputs=list(arrays), **call), *blanks)
    (arguments,) = (r["arguments"] for r in records if r.get("name") == "CustomKernel")
    return arguments[1], arguments[9]


def _numbers(*values: int) -> bytes:
    return struct.pack(f"{len(values)}Q", *values)


def _text(data: bytes) -> bytes:
    return _numbers(len(data)) + data


def _buffer(name: str, data: bytes, skew: int = 0, origin: int = 0) -> bytes:
    return _text(name.encode()) + _numbers(False, len(data), skew, origin) + data


def _output(name: str, shape: Sequence[int], dtype: mx.Dtype, init_value: float | None) -> bytes:
    initial = (
        b"" if init_value is None else bytes(mx.array([init_value]).astype(dtype).view(mx.uint8))
    )
    return (
        _text(name.encode()) + _numbers(True, math.prod(shape) * dtype.size, 0, 0) + _text(initial)
    )


def _without_derivative(inputs: Arrays, outputs: Arrays) -> Arrays:
    """`outputs`, which raise as those of a real kernel do if a gradient reaches them."""

    def refuse(*_: Any) -> None:
        raise ValueError(
            "[emulate_metal] a kernel has no VJP. Give it one with mx.custom_function."
        )

    function: Any = mx.custom_function(lambda _: outputs)
    function.vjp(refuse)
    return list(function(inputs))


def _buffers(name: str, array: mx.array, contiguous: bool, wanted: Sequence[bool]) -> list[bytes]:
    """An input as the kernel sees it, strides and misalignment included, then its layout."""
    view = np.array(array.view(_UNSIGNED[array.itemsize]), copy=False)
    if contiguous and not view.flags.c_contiguous:
        view = view.copy()
    reach = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    lowest = view[(*(slice(-1, None) if r < 0 else slice(1) for r in reach), None)]
    span = np.lib.stride_tricks.as_strided(
        lowest, [sum(map(abs, reach)) // view.itemsize + 1], [view.itemsize]
    )
    found = [
        _buffer(
            name, span.tobytes(), (span.ctypes.data - _FRESH) % 16, -sum(r for r in reach if r < 0)
        )
    ]
    strides = np.array(view.strides, np.int64) // view.itemsize
    layout: list[Any] = [np.array(view.shape, np.int32), strides, np.array(view.ndim, np.int32)]
    return found + [
        _buffer(f"the layout of {name}", part.tobytes())
        for part, used in zip(layout, wanted, strict=True)
        if used and view.ndim
    ]


class Emulator:
    """Holds the compiler and the process that runs kernels.

    Args:
        cache: A folder for compiled kernels.
        library: A header to put before every kernel. Like MLX's preamble, it may use what Metal
            allows only in its own headers, such as derived classes.
        portable: Whether to refuse what some Apple GPUs or CUDA would: over 256 threads, more than
            MSL 3.1, and SIMD-group functions that not all lanes reach.
    """

    def __init__(
        self, cache: str | Path, library: Path | None = None, portable: bool = True
    ) -> None:
        self._compiler, self._portable = Compiler(cache, library, portable), portable
        self._lock = threading.Lock()
        self._process: Any = None
        self._errors: Any = None
        self._sources: dict[Any, tuple[str, Any]] = {}

    def close(self) -> None:
        if self._process is not None:
            self._process.communicate()
            self._errors.close()
            self._process = None

    def metal_kernel(
        self,
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        *more: Any,
        **options: Any,
    ) -> Callable[..., Arrays]:
        """Takes the arguments of `mx.fast.metal_kernel`.

        An output whose name ends in `_scratch` starts as NaN, and need not be written whole.
        """
        contiguous, names = ensure_row_contiguous, (list(input_names), list(output_names))
        kernel: Any = _metal_kernel(name, *names, source, header, contiguous, *more, **options)

        def call(
            *,
            inputs: Arrays,
            output_shapes: Sequence[Sequence[int]],
            output_dtypes: Sequence[mx.Dtype],
            stream: Any = None,
            **launch: Any,
        ) -> Arrays:
            inputs = [a if isinstance(a, mx.array) else mx.array(a) for a in inputs]
            outputs = list(zip(output_shapes, output_dtypes, strict=True))
            try:
                mx.eval(inputs)
            except ValueError as error:
                if "during function transformations" not in str(error):
                    raise
                # vmap traces once without values, then calls the op's own rule, which has them.
                return [mx.full(shape, math.nan).astype(dtype) for shape, dtype in outputs]
            if any(array.size == 0 for array in inputs) or any(0 in shape for shape, _ in outputs):
                raise KernelFault("Metal has no buffer of length zero")
            kinds = tuple((array.dtype, array.ndim == 0, array.size < 8) for array in inputs)
            key = (kernel, kinds, tuple(output_dtypes), repr(launch.get("template")))
            if key not in self._sources:
                self._sources[key] = _generated(
                    kernel,
                    inputs,
                    output_shapes=output_shapes,
                    output_dtypes=output_dtypes,
                    **launch,
                )
            generated, layouts = self._sources[key]
            buffers = [
                buffer
                for each, array, layout in zip(input_names, inputs, layouts, strict=True)
                for buffer in _buffers(each, array, contiguous, layout)
            ]
            named = zip(output_names, outputs, strict=True)
            for each, output in named:
                initial = launch.get("init_value")
                is_scratch = initial is None and each.endswith("_scratch")
                buffers.append(_output(each, *output, math.nan if is_scratch else initial))
            try:
                with self._lock:
                    results = self._launch(
                        name, generated, buffers, outputs, launch["grid"], launch["threadgroup"]
                    )
            except CompileError as error:
                what = "is not valid MSL, or uses a feature that the emulator lacks"
                raise CompileError(f"[emulate_metal] {name} {what}:\n{error}") from None
            except KernelFault as error:
                raise KernelFault(f"[emulate_metal] in {name}, {error}") from None
            return _without_derivative(inputs, results)

        return call

    def _launch(
        self,
        name: str,
        source: str,
        buffers: list[bytes],
        outputs: Sequence[tuple[Sequence[int], mx.Dtype]],
        grid: Sequence[int],
        threadgroup: Sequence[int],
    ) -> Arrays:
        library = bytes(self._compiler.library(source))
        if self._process is None:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
            self._process = subprocess.Popen(
                [self._compiler.runner],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env={
                    **os.environ,
                    "ASAN_OPTIONS": "detect_leaks=0:symbolize=0:quarantine_size_mb=16:redzone=512",
                },
            )
        sizes = [math.prod(shape) * dtype.size for shape, dtype in outputs] + [1]
        request = [_text(library), _numbers(self._portable, *grid, *threadgroup, len(buffers))]
        self._process.stdin.writelines(request + buffers)
        self._process.stdin.flush()
        results = [self._process.stdout.read(size) for size in sizes]
        if list(map(len, results)) != sizes:
            self._process.wait()
            self._errors.seek(0)
            report = self._errors.read().decode()
            self.close()
            raise KernelFault(report)
        if results.pop() != b"\0":
            warnings.warn(
                f"[emulate_metal] in {name}, a barrier is missing. The result is right only while "
                "no simdgroup gets a SIMD-group function ahead of another, and was made so.",
                stacklevel=3,
            )
        return [
            mx.array(np.frombuffer(data, f"u{dtype.size}").reshape(shape)).view(dtype)
            for data, (shape, dtype) in zip(results, outputs, strict=True)
        ]
