"""All that relies on how MLX works inside, rather than on what it documents.

`tests/runtime/test_internals.py` checks each assumption, and `pyproject.toml` admits only the MLX
releases for which they were checked.
"""

import io
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, cast

import mlx.core as mx

from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import ONE_THREAD, Arrays, Function, Launcher, after, launcher_for
from mlx_ops.runtime.program import Kernel

MIN_PACED_ELEMENTS = 1 << 24  # Smaller arrays are not worth ending a command buffer for.
_BUFFERS_IN_FLIGHT = 11
_METAL_BUFFER_ELEMENTS = 51 << 20  # more than any Mac lets the arrays of a command buffer have
_REPEATED_INPUTS = tuple(f"in{k}" for k in range(64))
_END_BUFFER = Kernel("end_buffer", (), "", "args.token[0] = 0;\n")
_end_buffer_launchers: dict[tuple[Context, mx.Dtype, int], Launcher] = {}


def end_buffer(context: Context, array: mx.array, repeats: int = 32) -> Arrays:
    """A token from a kernel that does nothing, but whose input fills its command buffer's quota.

    CUDA counts an array each time it is passed, so there `array` is passed `repeats` times, which
    must make 2^30 elements. Metal counts it once, so there it needs `_METAL_BUFFER_ELEMENTS`.
    """
    names = _REPEATED_INPUTS[: repeats if context.backend == "cuda" else 1]
    inputs, outputs = dict.fromkeys(names, array), {"token": ((1,), mx.uint32)}
    if (launcher := _end_buffer_launchers.get(key := (context, array.dtype, repeats))) is None:
        launcher = launcher_for(context, _END_BUFFER, inputs, outputs, None)
        _end_buffer_launchers[key] = launcher
    return [launcher(inputs, outputs, ONE_THREAD)["token"]]


def _as_filler(array: mx.array) -> tuple[mx.array, int]:
    """The array in bytes, since it is elements that count, and the repeats that CUDA needs."""
    filler = mx.view(array, mx.uint8)
    return filler, next((n for n in (4, 8, 16, 32) if n * filler.size >> 30), len(_REPEATED_INPUTS))


def after_buffers(context: Context, array: mx.array, filler: mx.array, wait: bool) -> mx.array:
    """`array`, with the end of a command buffer after it, on CUDA. `filler` is any large array.

    With `wait`, so many end that the host waits for all before the one that makes `array`.
    """
    filler, repeats = _as_filler(filler)
    filler, count = after(filler, [array]), _BUFFERS_IN_FLIGHT - 1 if wait else 1
    return after(array, [end_buffer(context, filler, repeats)[0] for _ in range(count)])


class Pacer:
    """Puts the tiles of a tiled op in order, and lets each be freed before many more are made.

    MLX frees an op's inputs only when the command buffer that holds the op has finished, and it
    encodes up to 11 buffers ahead of the GPU. Those may hold more than the array that tiling is
    meant to avoid, so we end buffers early, which makes MLX wait for the earlier tiles. On CUDA,
    tiles of less than 64 MiB end fewer buffers, and so may hold more than their allowance.
    """

    def __init__(self, context: Context, allowance: float, *start: mx.array) -> None:
        """Start tiles that may hold about `allowance` bytes. The first waits for `start`."""
        self._context, self._allowance = context, allowance
        self._previous = list(start)
        self._buffers_due = 0.0

    @cached_property
    def _filler(self) -> mx.array:
        """An array that ends a buffer on Metal."""
        return mx.zeros(_METAL_BUFFER_ELEMENTS, mx.uint8)

    def wait(self, array: mx.array) -> mx.array:
        """`array`, but not to be used until the tile before is finished."""
        return after(array, self._previous) if self._previous else array

    def finish(self, results: Arrays, tile: mx.array, scratch: int) -> None:
        """End a tile that took `scratch` bytes, `tile` among them, to give `results`."""
        self._previous = list(results)
        if not self._context.has_kernels():
            return
        self._buffers_due += _BUFFERS_IN_FLIGHT * min(scratch / self._allowance, 1)
        if self._buffers_due < 1:
            return
        filler, repeats = _as_filler(tile if self._context.backend == "cuda" else self._filler)
        finished = after(filler, results)
        while self._buffers_due >= 1:
            self._buffers_due -= 1
            self._previous += end_buffer(self._context, finished, min(repeats, 16))


def _identity(backward: Callable[[Arrays], Arrays], *extra: mx.array) -> Function:
    """A function that returns its arrays and then `extra`. `mx.vmap` keeps its VJP, `backward`."""
    function: Any = mx.custom_function(lambda arrays: [*arrays, *extra])
    function.vjp(lambda _, cotangents, __: backward(cotangents))
    function.vmap(lambda arrays, axes: (function(arrays), [*axes, *[None] * len(extra)]))
    return cast(Function, function)


def with_contiguous_cotangent(array: mx.array) -> mx.array:
    """`array`. A gradient that flows back through it is first made row-contiguous."""
    return _identity(lambda cotangents: [mx.contiguous(cotangents[0])])([array])[0]


def watch_cotangent(array: mx.array, on_used: Callable[[], None]) -> mx.array:
    """`array`. If a gradient flows back through it, `on_used` runs then."""

    def backward(cotangents: Arrays) -> Arrays:
        on_used()
        return cotangents

    return _identity(backward)([array])[0]


def watch_gradients(
    function: Function, arrays: Arrays, watched: Sequence[int], on_wanted: Callable[[int], None]
) -> Arrays:
    """`function(arrays)`. Before its VJP, `on_wanted(k)` runs for each watched input that needs it.

    MLX does not tell a custom VJP which gradients are wanted. But it runs only the VJPs that lead
    to one, and it runs them in the reverse of the order in which it found the ops. So a zero that
    depends on the input is added to the results last, and its VJP gives the signal.
    """
    arrays, zeros = list(arrays), []
    for k in watched:
        arrays[k], zero = _identity(lambda cotangents: cotangents[:1], mx.array(0.0))([arrays[k]])
        zeros.append(watch_cotangent(zero, partial(on_wanted, k)))
    return [sum(zeros, result) for result in function(arrays)]


def next_random_key() -> mx.array:
    """The key that the next random op will take from MLX's global state, which stays as it is."""
    return mx.random.split(cast(Any, mx.random).state[0])[1]


def _graph(*arrays: mx.array, **named: mx.array) -> str:
    """The ops that evaluating the arrays would run, in Graphviz's language."""
    text = io.StringIO()
    mx.export_to_dot(text, *arrays, **named)
    return text.getvalue()


def depends_on(result: mx.array, source: mx.array) -> bool:
    """Whether evaluating `result` would read `source`, which has no ops of its own."""
    return result is source or '"source" ->' in _graph(result, source=source)


def outputs_of_op(result: mx.array, op: str) -> int:
    """How many arrays the op of this name makes, on the way to `result`."""
    text = _graph(result)
    return sum(text.count(f"\n{node} -> ") for node in re.findall(rf'(\d+) \[label ="{op}"', text))


def _is_never_replayed(*arrays: mx.array) -> bool:
    """Whether `mx.compile` calls a function each time on `arrays`, as it does on a tracer."""
    calls: list[int] = []
    counted = mx.compile(lambda *_: calls.append(1))
    counted(*arrays), counted(*arrays)
    return len(calls) == 2


def compile_is_enabled() -> bool:
    return not _is_never_replayed()


@contextmanager
def without_compile() -> Iterator[None]:
    """Inside it, compiled functions run as they are written."""
    was_enabled = compile_is_enabled()
    mx.disable_compile()
    try:
        yield
    finally:
        if was_enabled:
            mx.enable_compile()


def _is_recomputing() -> bool:
    """While `mx.checkpoint` runs its function again, even a new array counts as a tracer."""
    return _is_never_replayed(mx.array(0)) and compile_is_enabled()


def is_traced(array: mx.array) -> bool:
    """Whether `array` comes from an argument of an active transform. It errs towards True."""
    return _is_never_replayed(array)


def may_be_differentiated(array: mx.array) -> bool:
    """Whether `array` comes from an argument of a function whose gradient is being taken.

    MLX makes tracers of all those arguments, whether or not their own gradients are wanted.
    The answer errs towards True.
    """
    ops = re.findall(r'label ="(\w+)"', _graph(array))
    if "Copy" not in ops and _is_recomputing():
        return False  # The recomputed function's own arguments are copies.
    if not ops:
        try:
            mx.async_eval(array)  # It has no op to run, so this only asks whether it has data.
        except (ValueError, RuntimeError):
            return False  # It is an input of mx.compile, and no gradient has copied it.
    return is_traced(array) and ops[-1:] != ["StopGradient"]


class Trace:
    """Replays a function from MLX's trace of it, unless a transform such as `mx.grad` is active.

    `mx.compile` keeps a trace for each default stream and each input's shape and type. If an input
    is a tracer, it calls the function itself instead. An array that was kept from an export counts
    as a tracer exactly while some transform is active, so we pass one as an extra input.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        runs = self._runs = [0]

        def counted(_: mx.array, *arrays: mx.array) -> Any:
            runs[0] += 1
            previous, _thread.in_trace = _thread.in_trace, True
            try:
                return function(*arrays)
            finally:
                _thread.in_trace = previous

        if not _thread.escaped:
            mx.export_function(lambda _: None, _escape, mx.zeros(1))
        self._compiled = partial(mx.compile(counted), _thread.escaped[0])

    def replay(self, *arrays: mx.array) -> Any:
        """The function's result, or None if that was not replayed and so must not be used."""
        runs = self._runs[0]
        result = self._compiled(*arrays)
        return result if self._runs[0] == runs else None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.in_trace = False
        self.escaped: Arrays = []
        self.probe: Trace | None = None


_thread = _Thread()


def _escape(tracer: mx.array) -> mx.array:
    _thread.escaped.append(tracer)
    return tracer


def may_be_transformed() -> bool:
    """Whether an op that is built now may be differentiated or mapped, and so needs its rules.

    Without them it is one node of MLX's graph instead of three. The answer errs towards True.
    """
    if _thread.in_trace:
        return False
    if _thread.probe is None:
        _thread.probe = Trace(lambda: True)
    return _thread.probe.replay() is None
