"""Tells whether a transform such as `mx.grad` is active, and replays calls while none is.

MLX marks the arguments of a transformed function as tracers. An array that was kept from an export
counts as a tracer exactly while some transform is active, and two things show whether it does:
`mx.compile` calls its function instead of replaying the trace, and `mx.eval` raises another error.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import mlx.core as mx

from mlx_ops.runtime.internals.assumptions import assumption

Arrays = list[mx.array]


class _Probe(threading.local):
    """A compiled function that counts its runs. MLX keeps traces for each thread."""

    def __init__(self) -> None:
        runs = self._runs = [0]

        def count(*_: mx.array) -> None:
            runs[0] += 1

        self._compiled = mx.compile(count)

    @cached_property
    def tracer(self) -> mx.array:
        kept: Arrays = []

        def keep(x: mx.array) -> mx.array:
            kept.append(x)
            return x

        mx.export_function(lambda _: None, keep, mx.zeros(1))
        return kept[0]

    def is_replayed(self, *arrays: mx.array) -> bool:
        runs = self._runs
        before = runs[0]
        self._compiled(*arrays)
        return runs[0] == before

    def is_transforming(self) -> bool:
        if self.is_replayed(self.tracer):
            return False
        if self.is_replayed():
            return not self.is_replayed(self.tracer)  # The call above may have been its first.
        # `mx.compile` is disabled, or has only now traced the function. This test is the slower.
        try:
            mx.eval(self.tracer)
        except RuntimeError:
            return False
        except ValueError:
            pass
        return True


_probe = _Probe()


@assumption("every op attaches its derivative rules, which costs the host some time")
def _transforms_are_noticed() -> bool:
    seen, x = list[bool](), mx.zeros(1)

    def look(y: mx.array) -> mx.array:
        seen.extend(_probe.is_transforming() for _ in range(2))
        return y

    _probe.is_transforming()  # Outside a transform, this makes the traces that could be replayed.
    mx.vjp(look, [x], [x]), mx.jvp(look, [x], [x]), mx.vmap(look)(x)
    if compile_is_enabled():
        mx.compile(look)(x)
    return all(seen)


def may_be_transformed() -> bool:
    """Whether an op that is built now may be differentiated or mapped, and so needs its rules.

    Without them it is one node of MLX's graph instead of three. The answer errs towards True.
    """
    return not _transforms_are_noticed() or _probe.is_transforming()


def replay_of(function: Callable[[Arrays], Arrays], arrays: Arrays) -> Callable[..., Any]:
    """Trace `function` while no transform is active. MLX replays a trace in a quarter of the time.

    The replay gives the list of results, or just the result if there is one. It gives None for
    arrays of other shapes or types, on another stream, in a transform, or if `mx.compile` is off.
    """
    tracing = True

    def traced(_: mx.array, *given: mx.array) -> Any:
        if not tracing:
            return None
        results = function([*given])
        return results[0] if len(results) == 1 else results

    compiled = mx.compile(traced)
    replay = partial(compiled, _probe.tracer)
    if compile_is_enabled():
        replay(*arrays)
    tracing = False
    return replay


def is_traced(array: mx.array) -> bool:
    """Whether `array` comes from an argument of an active transform.

    It is True for any array while `mx.compile` is off, and it is False for the results of an inner
    gradient. So a wrong answer must cost only time.
    """
    runs: list[None] = []
    counted = mx.compile(lambda _: runs.append(None))
    counted(array), counted(array)
    return len(runs) == 2


def compile_is_enabled() -> bool:
    return _probe.is_replayed() or _probe.is_replayed()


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
