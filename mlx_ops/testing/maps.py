"""`check_map`."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_ops.measure.accuracy import Floats, exact
from mlx_ops.ops.elementwise.map import Map
from mlx_ops.runtime import backends
from mlx_ops.testing.emulator import emulate_metal

_POINTS = 4096
_RELATIVE, _ABSOLUTE = 1e-4, 1e-5
_ROUNDING = 2.0**-21  # a few units in the last place of an input
_TRIED_PARAMETERS = (0.7, 3.0)


def _inputs(count: int) -> list[Floats]:
    """Points of either sign, from tiny to beyond where exp() overflows. None is 0, or a tie."""
    rng = np.random.default_rng(0)
    spread = np.exp(rng.uniform(np.log(1e-4), np.log(200), (count, _POINTS // 2)))
    sizes = np.concatenate([rng.uniform(0, 4, spread.shape), spread], 1)
    return list((sizes * rng.choice([-1, 1], sizes.shape)).astype(np.float32).astype(np.float64))


def _results(function: Any, inputs: list[Floats], dtype: mx.Dtype) -> list[Floats]:
    """The value, and then each derivative."""
    arrays = [mx.array(each, dtype) for each in inputs]
    value, derivatives = mx.vjp(function, arrays, [mx.ones(_POINTS, dtype)])
    return [exact(array) for array in value + derivatives]


def _expected(function: Any, inputs: list[Floats]) -> tuple[Floats, Floats]:
    """The reference's results in float64, and how far a float32 kernel may be from them.

    That includes the effect of rounding each input, which is large near a pole or a step.
    """
    with mx.stream(mx.cpu), backends.use_backend("reference"):
        want = np.array(_results(function, inputs, mx.float64))
        slack = _RELATIVE * np.abs(want) + _ABSOLUTE
        for i in range(len(inputs)):
            for factor in (1 - _ROUNDING, 1 + _ROUNDING):
                moved = [x * factor if k == i else x for k, x in enumerate(inputs)]
                slack += np.abs(np.array(_results(function, moved, mx.float64)) - want)
    return want, slack


def _of_kernels(function: Any, inputs: list[Floats]) -> list[Floats]:
    with ExitStack() as stack:
        if backends.backend() == "reference":
            stack.enter_context(emulate_metal())
            stack.enter_context(backends.use_backend("metal"))
        return _results(function, inputs, mx.float32)


@np.errstate(all="ignore")
def _check(op: Any, entry: Map, parameters: dict[str, float]) -> None:
    function, inputs = partial(op, **parameters), _inputs(len(entry.inputs))
    parts = ["the value", *(f"the derivative for {name}" for name in entry.inputs)]
    wanted, slack = _expected(function, inputs)
    defined = (np.abs(wanted) < 1e38) & np.isfinite(slack) & np.isfinite(wanted[0])
    if not defined[0].any():
        raise AssertionError(f"[check_map] the reference of {entry.name} is nowhere finite.")
    for i, got in enumerate(_of_kernels(function, inputs)):
        if (wrong := np.flatnonzero(defined[i] & ~(np.abs(got - wanted[i]) <= slack[i]))).size:
            at = wrong[np.argmin(np.abs(np.log(np.abs(inputs))).sum(0)[wrong])]  # the nearest to 1
            point = {name: x[at] for name, x in zip(entry.inputs, inputs, strict=True)} | parameters
            raise AssertionError(
                f"[check_map] in {entry.name}, {parts[i]} disagrees with the reference at "
                f"{', '.join(f'{name} = {x:.7g}' for name, x in point.items())}: the kernel gives "
                f"{got[at]:.7g}, the reference {wanted[i][at]:.7g}. "
                f"{wrong.size} of {_POINTS} points disagree."
            )


def check_map(op: Any, **parameters: float) -> None:
    """Check a map's kernel text against its reference, and its derivatives against the reference's.

    The kernels run in float32 on the GPU, or without one in the Metal emulator. The reference runs
    in float64. Points at which it is not finite are left out.

    Args:
        op: A function from `define_map`.
        **parameters: Values for its parameters. Any other is tried at 0.7 and at 3.

    Raises:
        AssertionError: It says which part disagrees, and at what input.

    Example:
        >>> wrong = mlx_ops.define_map("wrong", msl="x * x", derivative="x", reference=mx.square)
        >>> mlx_ops.testing.check_map(wrong)
        Traceback (most recent call last):
        AssertionError: [check_map] in wrong, the derivative for x disagrees with the reference ...
    """
    if not isinstance(entry := getattr(op, "definition", None), Map):
        raise TypeError(f"[check_map] op must come from define_map, got {op!r}.")
    missing = [name for name in entry.parameters if name not in parameters]
    for first in range(len(_TRIED_PARAMETERS) if missing else 1):
        # Neighbours get different values, so that swapping two shows.
        tried = {name: _TRIED_PARAMETERS[(first + i) % 2] for i, name in enumerate(missing)}
        _check(op, entry, tried | parameters)
