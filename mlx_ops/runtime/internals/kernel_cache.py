"""Keeps compiled CUDA kernels on disk between processes. macOS does that for Metal by itself.

MLX looks in its own cache folder before it compiles any kernel, but never stores a custom one
there. So we compile each kernel and store it under the name that MLX will look for. Where that
fails, MLX compiles the same source itself, which only takes longer.

`mx.fast.precompiled_cuda_kernel` would not serve: it gives a kernel no strides, and hashes all of
the compiled code on every call.
"""

import hashlib
import os
import secrets
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
from platformdirs import user_cache_path

from mlx_ops.runtime import backends, files, source
from mlx_ops.runtime.internals import nvrtc
from mlx_ops.runtime.internals.assumptions import assumption

MLXKernel = Callable[..., list[mx.array]]

MAX_UNUSED_SECONDS = 30 * 24 * 3600
_VARIABLE = "MLX_PTX_CACHE_DIR"
_new_kernel: Callable[..., Any] = mx.fast.cuda_kernel
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """Where MLX keeps compiled kernels."""
    default = Path(tempfile.gettempdir(), "mlx", backends.MLX_VERSION, "ptx")
    return Path(os.environ.get(_VARIABLE, default))


def _is_private(path: Path) -> bool:
    """Whether no other user but root could put code into a folder, or replace it."""
    for each in (path, *path.parents):
        with suppress(FileNotFoundError):
            status = each.stat()
            is_sticky = status.st_mode & stat.S_ISVTX and each != path
            is_open = status.st_mode & stat.S_IWOTH and not is_sticky
            if is_open or status.st_uid not in (0, os.geteuid()):
                return False
    return True


def claim_folder() -> None:
    """Give MLX a folder of the user's own, if its default is not. MLX reads the variable once."""
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        if _is_private(folder()) and os.access(folder(), os.W_OK, effective_ids=True):
            return
    os.environ.setdefault(_VARIABLE, str(user_cache_path("mlx_ops") / "ptx" / backends.MLX_VERSION))


@cache
def _prune(path: Path) -> None:
    """Delete the custom kernels that no process has used for a long time."""
    for code in path.glob("custom_kernel_*.ptx"):
        with suppress(OSError):
            if code.stat().st_mtime < time.time() - MAX_UNUSED_SECONDS:
                for each in (code, code.with_suffix(".txt"), Path(f"{code}.lock")):
                    each.unlink()


@cache
def _warn_of(path: Path, cause: str) -> None:
    warnings.warn(
        f"[mlx_ops] compiled kernels cannot be kept in {path} ({cause}), so each takes about 2 s "
        f"in every process. Set {_VARIABLE} to a folder of your own.",
        stacklevel=1,
    )


def _as_mlx_builds_it(
    kernel: MLXKernel, inputs: Sequence[mx.Dtype], outputs: Sequence[mx.Dtype]
) -> tuple[str, str, int]:
    """The name of the kernel's function, its whole source, and MLX's hash of that source."""

    def call(*arrays: mx.array) -> list[mx.array]:
        sizes = {
            "output_shapes": [(1,)] * len(outputs),
            "grid": (1, 1, 1),
            "threadgroup": (1, 1, 1),
        }
        return kernel(inputs=list(arrays), output_dtypes=list(outputs), stream=mx.gpu, **sizes)

    records: list[Any] = []
    mx.export_function(records.append, call, *(mx.zeros(1, dtype) for dtype in inputs))
    (arguments,) = (each["arguments"] for each in records if each.get("name") == "CustomKernel")
    return arguments[0], arguments[1], arguments[2]


@assumption("MLX compiles each kernel again in every process")
def _sources_can_be_read() -> bool:
    body = "y[0] = x[0];"
    kernel = _new_kernel("probe", ["x"], ["y"], body)
    function, text, text_hash = _as_mlx_builds_it(kernel, [mx.float32], [mx.float32])
    return "probe" in function and function in text and body in text and type(text_hash) is int


def _checksum(code: bytes, names: bytes) -> bytes:
    return hashlib.sha256(code + names).digest()


def _is_intact(path: Path) -> bool:
    """An entry is two files: the code, which ends with a checksum of both, and the names in it."""
    try:
        stored, names = path.read_bytes(), path.with_suffix(".txt").read_bytes()
    except FileNotFoundError:
        return False
    return stored[-_CHECKSUM_BYTES:] == _checksum(stored[:-_CHECKSUM_BYTES], names)


def _store(path: Path, text: str, function: str) -> None:
    with files.locked(path):
        if _is_intact(path):  # Another process compiled it while we waited.
            return
        code, mangled = nvrtc.compile_kernel(text, function)
        names = f"{function}\t{mangled}\n".encode()
        files.replace(path.with_suffix(".txt"), names)
        files.replace(path, code + _checksum(code, names))


def cached_kernel(
    create: Callable[..., MLXKernel],
    name: str,
    includes: tuple[str, ...],
    inputs: Sequence[mx.Dtype],
    outputs: Sequence[mx.Dtype],
) -> MLXKernel:
    """`create(name=...)`, with its compiled code on disk by the time that it runs.

    Args:
        create: Makes MLX's kernel.
        name: Differs between any two sources.
        includes: The files of `kernels/` that its header includes.
        inputs: The types of its inputs.
        outputs: The types of its outputs.
    """
    # MLX would load a damaged or planted entry without checking it, and finds none under this name.
    uncached = f"{name}_{secrets.token_hex(8)}_uncached"
    if not _sources_can_be_read():
        return create(name=uncached)
    name = f"{name}{source.digest((), nvrtc.identity(), backends.MLX_VERSION)[:8]}"
    kernel = create(name=name)
    function, text, text_hash = _as_mlx_builds_it(kernel, inputs, outputs)
    path = folder() / f"{function}_{text_hash:x}.ptx"
    try:
        if not _is_private(path.parent):
            raise PermissionError(0, "another user may write there")
        if _is_intact(path):
            with suppress(OSError):
                path.touch()
        else:
            _prune(path.parent)
            # Compile the very text that the name was made from, even if a file has changed since.
            text = text.replace(source.include_lines(includes), source.expanded(includes))
            _store(path, text, f"mlx::core::cu::{function}")
        return kernel
    except OSError as error:
        _warn_of(path.parent, error.strerror)
    except nvrtc.CompileError as error:
        warnings.warn(
            f"[mlx_ops] MLX will compile {name}, since we could not:\n{error}", stacklevel=1
        )
    return create(name=uncached)


if mx.cuda.is_available():
    claim_folder()
