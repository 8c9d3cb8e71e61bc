"""Finds out which gradients are wanted, which MLX tells neither a forward pass nor a VJP."""

import io
import re
from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx

from mlx_ops.runtime.autodiff import identity_with_vjp
from mlx_ops.runtime.internals.assumptions import assumption
from mlx_ops.runtime.internals.transforms import compile_is_enabled, is_traced
from mlx_ops.runtime.launch import Arrays, Function


def _with_signal(array: mx.array, signal: Callable[[], None]) -> mx.array:
    def backward(cotangents: Arrays) -> Arrays:
        signal()
        return cotangents

    return identity_with_vjp(backward)([array])[0]


def _with_signals(
    function: Function, arrays: Arrays, watched: Sequence[int], on_wanted: Callable[[int], None]
) -> Arrays:
    """MLX runs only the VJPs that lead to a wanted gradient, in the reverse of the order in which
    it found the ops. So a zero that depends on the input is added last, and its VJP signals.
    """
    arrays, zeros = list(arrays), []
    for k in watched:
        arrays[k], zero = identity_with_vjp(lambda g: g[:1], mx.array(0.0))([arrays[k]])
        zeros.append(_with_signal(zero, partial(on_wanted, k)))
    return [sum(zeros, result) for result in function(arrays)]


@assumption("the linear losses make gradients that nobody may need")
def _signals_come_first() -> bool:
    events: list[object] = []

    def backward(cotangents: Arrays) -> Arrays:
        events.append("vjp")
        return cotangents

    def both(x: mx.array) -> mx.array:
        first, second = _with_signals(identity_with_vjp(backward), [x, x], [0], events.append)
        return first + _with_signal(second, partial(events.append, "used"))

    mx.grad(both)(mx.array(0.0))
    return events[-1] == "vjp" and {*events} == {0, "used", "vjp"}


def watch_cotangent(array: mx.array, on_used: Callable[[], None]) -> mx.array:
    """`array`. If a gradient flows back through it, `on_used` runs before the VJP that made it."""
    if _signals_come_first():
        return _with_signal(array, on_used)
    on_used()
    return array


def watch_gradients(
    function: Function, arrays: Arrays, watched: Sequence[int], on_wanted: Callable[[int], None]
) -> Arrays:
    """`function(arrays)`. Before its VJP, `on_wanted(k)` tells of each wanted watched input."""
    if _signals_come_first():
        return _with_signals(function, arrays, watched, on_wanted)
    for k in watched:
        on_wanted(k)
    return function(arrays)


def _graph(array: mx.array) -> str:
    """The ops that evaluating the array would run, in Graphviz's language."""
    text = io.StringIO()
    mx.export_to_dot(text, array)
    return text.getvalue()


def _ops_behind(array: mx.array) -> list[str]:
    return re.findall(r'label ="(\w+)"', _graph(array))


def _outputs_of_last_op(array: mx.array) -> int:
    text = _graph(array)
    node = re.findall(r'(\d+) \[label ="', text)[-1]
    return text.count(f"\n{node} -> ")


@assumption("some ops prepare for a gradient that may not follow")
def _graphs_can_be_read() -> bool:
    quotient = mx.divmod(mx.array([1.0]), mx.array([2.0]))[0]
    names = _ops_behind(mx.stop_gradient(quotient))
    return names == ["DivMod", "StopGradient"] and _outputs_of_last_op(quotient) == 2


def has_sibling(array: mx.array) -> bool:
    """Whether the op that makes `array` has another output. The answer errs towards True."""
    return not _graphs_can_be_read() or _outputs_of_last_op(array) != 1


def may_be_differentiated(array: mx.array) -> bool:
    """Whether `array` comes from an argument of a function whose gradient is being taken.

    MLX makes tracers of all those arguments, whether or not their own gradients are wanted.
    A wrong answer must cost only time.
    """
    if not _graphs_can_be_read():
        return True
    ops = _ops_behind(array)
    # While `mx.checkpoint` runs its function again, even a new array counts as a tracer. That
    # function's own arguments are copies.
    if "Copy" not in ops and is_traced(mx.array(0)) and compile_is_enabled():
        return False
    if not ops:
        try:
            mx.async_eval(array)  # It has no op to run, so this only asks whether it has data.
        except (ValueError, RuntimeError):
            return False  # It is an input of mx.compile, and no gradient has copied it.
    return is_traced(array) and ops[-1:] != ["StopGradient"]
