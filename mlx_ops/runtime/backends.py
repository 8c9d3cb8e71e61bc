"""Which backend runs a call, and on which stream."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from typing import Literal, ParamSpec, TypeAlias, TypeVar, get_args

import mlx.core as mx

StreamOrDevice: TypeAlias = "mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None"

MLX_VERSION: str = mx.__version__  # type: ignore[attr-defined]
Backend = Literal["metal", "cuda", "reference"]
BACKENDS = get_args(Backend)
KERNEL_FLOATS = (mx.float32, mx.bfloat16, mx.float16)

# Whether ops run their kernels as they are, only once `verification/` has passed them, or never.
Policy = Literal["trusted", "verified", "skipped"]
P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Context:
    """A backend, a stream and a policy. Each has one object, which so serves as a cache key.

    Derivative rules run after the call has returned, perhaps under other defaults, and
    so hold on to the context of their forward pass.
    """

    backend: str
    stream: mx.Stream
    chosen: bool  # whether the user named the backend
    policy: Policy = "trusted"
    is_dry: bool = False  # whether its graphs are only for `prediction/`, and are never evaluated

    def has_kernels(self, *dtypes: mx.Dtype) -> bool:
        """Whether floats of these types go to a kernel rather than to the reference."""
        return self.backend != "reference" and all(dtype in KERNEL_FLOATS for dtype in dtypes)

    @property
    def verifies(self) -> bool:
        return self.policy == "verified" and self.has_kernels() and not self.is_dry

    def without_kernels(self) -> "Context":
        """The reference backend on the same stream."""
        return under("skipped", context_of)(self.stream)

    @property
    def exporting(self) -> bool:
        """Whether the user asked for nothing but MLX's own ops, as an export needs."""
        return self.chosen and self.backend == "reference"


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.choice = os.environ.get("MLX_OPS_BACKEND") or None
        self.emulating = False  # whether Metal's kernels run in the emulator
        self.policy: Policy = "trusted"
        self.wide_offsets = False  # whether small arrays take the kernels of large ones
        # These are by device, and by any GPU's backend that a dry run borrows on a CPU.
        self.dry_streams: dict[tuple[mx.DeviceType, str | None], mx.Stream] = {}
        self.contexts: list[tuple[str | None, Policy, mx.Stream, Context]] = []


state = ThreadState()


@cache
def _gpu_backend() -> str | None:
    return "metal" if mx.metal.is_available() else "cuda" if mx.cuda.is_available() else None


@cache
def compute_capability() -> tuple[int, int]:
    """The major and minor version of the NVIDIA GPU."""
    device = mx.device_info(mx.gpu)
    return int(device["compute_capability_major"]), int(device["compute_capability_minor"])


def has_large_threadgroup_memory(backend: str) -> bool:
    """Whether a threadgroup may take 227 KiB, as on an H100 or a B200."""
    return backend == "cuda" and compute_capability()[0] in (9, 10)


def has_bulk_prefetch(backend: str) -> bool:
    """Whether kernels prefetch into the L2 cache. Consumer cards could, but none was measured."""
    return has_large_threadgroup_memory(backend)


def _device_backend(device: mx.Device) -> str:
    return (device.type == mx.gpu and _gpu_backend()) or "reference"


def _check_choice(source: str, name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"[{source}] backend must be one of {BACKENDS}, got {name!r}.")
    if name not in ("reference", _gpu_backend()) and not (name == "metal" and state.emulating):
        raise ValueError(f"[{source}] the {name} backend is not available on this machine.")


def _new_context(choice: str | None, policy: Policy, stream: mx.Stream) -> Context:
    native = _device_backend(stream.device)
    if choice is not None:
        _check_choice("MLX_OPS_BACKEND", choice)
        if choice not in ("reference", native) and not (choice == "metal" and state.emulating):
            raise ValueError(f"[mlx_ops] the {choice} backend cannot run on {stream.device}.")
    borrowed = [name for (_, name), dry in state.dry_streams.items() if dry == stream]
    is_dry, native = bool(borrowed), (borrowed and borrowed[0]) or native
    if policy == "skipped":
        return Context("reference", stream, choice == "reference", policy, is_dry)
    return Context(choice or native, stream, choice is not None, policy, is_dry)


def context_of(stream: StreamOrDevice) -> Context:
    """The context of a call with this `stream=` argument."""
    if stream is not None:
        with mx.stream(stream):
            return context_of(None)
    current, choice, policy = mx.default_stream(mx.default_device()), state.choice, state.policy
    # Streams compare by value but hash by identity, hence a list.
    for known_choice, known_policy, known_stream, context in state.contexts:
        if known_policy == policy and known_choice == choice and known_stream == current:
            return context
    context = _new_context(choice, policy, current)
    state.contexts.append((choice, policy, current, context))
    return context


def backend(*, stream: StreamOrDevice = None) -> str:
    """Name the backend in force: `"metal"`, `"cuda"` or `"reference"`.

    Args:
        stream: Ask about this stream or device instead of the default one.

    Returns:
        The name.

    Example:
        >>> mlx_ops.backend() in ("metal", "cuda", "reference")
        True
    """
    return context_of(stream).backend


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Run this thread's calls on one backend, overriding the device and `MLX_OPS_BACKEND`.

    Args:
        name: `"reference"` for plain MLX ops on any device, `"metal"` or `"cuda"`.

    Returns:
        A context manager, inside which the choice holds.

    Raises:
        ValueError: The backend is unknown or is not available on this machine.

    Example:
        >>> with mlx_ops.use_backend("reference"):
        ...     mlx_ops.backend()
        'reference'
    """
    _check_choice("use_backend", name)
    previous, state.choice = state.choice, name
    try:
        yield
    finally:
        state.choice = previous


def under(policy: Policy, function: Callable[P, T]) -> Callable[P, T]:
    """`function`, whose ops follow this policy. Their derivative rules later follow it too."""

    @wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        outer, state.policy = state.policy, policy
        try:
            return function(*args, **options)
        finally:
            state.policy = outer

    return call


def verified(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, whose ops verify each kernel before its first use and go without a bad one."""
    return under("verified", function)


def fused_on_gpu(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """An elementwise `function` as one kernel. On the CPU, fusing would start a C++ compiler."""
    fused = mx.compile(function, shapeless=True)
    return lambda *arrays: (fused if mx.default_device().type == mx.gpu else function)(*arrays)
