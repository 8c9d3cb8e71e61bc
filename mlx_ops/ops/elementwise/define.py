"""`define_map`, which makes a map from a user's expressions."""

import keyword
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_ops.ops.elementwise.map import Map, MapOp, publish
from mlx_ops.ops.fused.traced import Traced
from mlx_ops.tracing.graph import Spec

MAX_INPUTS = 8  # The gradient kernel of so many takes 29 of Metal's 31 buffers.

# The op, the kernel around the expressions, or MSL uses these.
_RESERVED = {"stream", "args", "out", "cotangent", "half", "float", "int", "bool", "kernel"}
_RESERVED |= {"vertex", "fragment", "device", "constant", "thread", "threadgroup"}

# MSL has no double, so 0.5 is a float there. CUDA must be told.
_UNSUFFIXED_FLOAT = re.compile(
    r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])"
)


def _expression(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"[define_map] {name} must be a string, got {type(value).__name__}.")
    if not value.strip():
        raise ValueError(f"[define_map] {name} must be an MSL expression, got an empty string.")
    if not value.isascii() or re.search(r"[;{}#]", value) or value.count("(") != value.count(")"):
        raise ValueError(
            f"[define_map] {name} must be one ASCII expression with balanced parentheses, "
            f"got {value!r}."
        )
    return _UNSUFFIXED_FLOAT.sub(r"\1f", value.strip())


def _identifier(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"[define_map] {what} must be a string, got {type(value).__name__}.")
    if not (value.isascii() and value.isidentifier()):
        raise ValueError(f"[define_map] {what} must be an ASCII identifier, got {value!r}.")
    return value


def _variables(what: str, values: Any) -> tuple[str, ...]:
    if not isinstance(values, tuple | list):
        raise TypeError(f"[define_map] {what} must be a tuple of names, got {values!r}.")
    for value in values:
        if _identifier(f"each of {what}", value) in _RESERVED or keyword.iskeyword(value):
            raise ValueError(f"[define_map] {what} must not use the reserved name {value!r}.")
    return tuple(values)


def _derivatives(given: str | Sequence[str], inputs: tuple[str, ...]) -> tuple[str, ...]:
    texts = given if isinstance(given, tuple | list) else [given]
    derivatives = tuple(_expression("derivative", each) for each in texts)
    if len(derivatives) != len(inputs):
        raise ValueError(
            f"[define_map] derivative must have one expression for each of {inputs}, "
            f"got {len(derivatives)}."
        )
    return derivatives


def _check_fusable(entry: Map) -> None:
    reference = entry.bound((0.7,) * len(entry.parameters)).float_reference
    try:
        Traced.of("reference", reference, [Spec((2,), mx.float32)] * len(entry.inputs))
    except ValueError as error:
        raise ValueError(f"[define_map] {entry.name} needs a derivative: {error}") from error


def define_map(
    name: str,
    *,
    msl: str,
    derivative: str | Sequence[str] | None = None,
    reference: Callable[..., mx.array],
    inputs: Sequence[str] = ("x",),
    parameters: Sequence[str] = (),
) -> MapOp:
    """Make a differentiable elementwise kernel for Metal and CUDA.

    `mlx_ops.testing.check_map` checks that the definitions agree.

    Args:
        name: An ASCII identifier, for errors and kernel names.
        msl: The function as an MSL expression in the inputs and parameters, which are floats. It
            may call Metal's math functions, and `erf`, `expm1`, `log1p` and `sigmoid`.
        derivative: Its derivative, likewise. With several inputs, a tuple with one for each. By
            default the gradient is fused from `reference`, as `fuse` would.
        reference: The function in MLX ops, of the inputs and then the parameters as keywords. It
            runs on the CPU, and gives JVPs and higher derivatives everywhere.
        inputs: The names of the arrays, which broadcast. There may be up to 8.
        parameters: The names of numbers that the op takes as keywords. New values compile nothing.

    Returns:
        `op(*inputs, **parameters, stream=None)`, which takes any real dtype, layout and transform.

    Example:
        >>> cube = mlx_ops.define_map(
        ...     "cube", msl="x * x * x", derivative="3 * x * x", reference=lambda x: x**3
        ... )
        >>> mx.grad(cube)(mx.array(2.0))
        array(12, dtype=float32)
    """
    _identifier("name", name)
    if not callable(reference):
        raise TypeError(f"[define_map] reference must be callable, got {type(reference).__name__}.")
    inputs, parameters = _variables("inputs", inputs), _variables("parameters", parameters)
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise ValueError(f"[define_map] there must be 1 to {MAX_INPUTS} inputs, got {len(inputs)}.")
    if len({*inputs, *parameters}) < len(inputs + parameters):
        raise ValueError(f"[define_map] names must not repeat, got {inputs + parameters}.")
    entry = Map(
        name, _expression("msl", msl), None, reference, inputs=inputs, parameters=parameters
    )
    if derivative is None:
        _check_fusable(entry)
    else:
        entry = replace(entry, derivative=_derivatives(derivative, inputs))
    return publish(entry, f"`{msl.strip()}`, elementwise.")
