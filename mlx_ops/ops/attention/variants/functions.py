"""A caller's `score_mod` and `mask_mod`: their checks, and their text for the kernels.

A call has their operands as flat arrays, named `score_operand0`, `mask_operand0` and so on. With a
block mask it also has the arrays `cells`, `seeing_queries` and `seen_keys`.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import SMALLEST_WORDS, Arrays, Named, Shape
from mlx_ops.tracing.expressions import Expression
from mlx_ops.tracing.graph import CannotTraceError, Spec
from mlx_ops.tracing.scalars import ResultTypeError, ScalarFunction

MAX_OPERAND_SIZE = (1 << 31) - 1
# Metal has 31 buffers. This many are free in a plain call, and these arrays take some more.
_FREE_BUFFERS, _BUFFERS_OF = 15, {"segments": 4, "mask": 6, "cells": 4}
_INDICES = dict.fromkeys(("at.b", "at.h", "at.i", "at.j"), mx.int32)


def indices(shape: Shape, queries: slice, keys: slice) -> Arrays:
    """`b`, `h`, `i` and `j` as arrays of four axes. `shape` starts with the batch and heads."""
    ranges = (0, shape[0]), (0, shape[1]), (queries.start, queries.stop), (keys.start, keys.stop)
    return [
        mx.arange(*each).reshape([each[1] - each[0] if axis == k else 1 for axis in range(4)])
        for k, each in enumerate(ranges)
    ]


def flat(operand: mx.array) -> mx.array:
    """An operand as the kernels read it. A tiny one is padded, for speed on CUDA."""
    found = operand.flatten()
    too_few = 4 * SMALLEST_WORDS // found.itemsize - found.size
    return mx.concatenate([found, mx.zeros(too_few, found.dtype)]) if too_few > 0 else found


def named_operands(op: str, argument: str, function: Any, operands: Sequence[Any]) -> Named:
    """The operands of the function that was passed as `argument`."""
    if not callable(function) or not isinstance(function, Hashable):
        raise TypeError(f"[{op}] {argument} must be a function, got {type(function).__name__}.")
    named = {}
    for k, given in enumerate(operands):
        named[f"{argument.removesuffix('_mod')}_operand{k}"] = x = check.real(
            op, "an operand", given
        )
        if not 0 < x.size <= MAX_OPERAND_SIZE:
            raise ValueError(
                f"[{op}] an operand must have 1 to {MAX_OPERAND_SIZE:,} elements, got {x.shape}."
            )
    return named


def score_operands(op: str, score_mod: Any, operands: Any) -> Named:
    if not isinstance(operands, tuple | list):
        raise TypeError(
            f"[{op}] operands must be a tuple of arrays, got {type(operands).__name__}."
        )
    if score_mod is None and operands:
        raise ValueError(f"[{op}] operands are for score_mod. A block mask has its own.")
    return {} if score_mod is None else named_operands(op, "score_mod", score_mod, operands)


def check_arity(op: str, argument: str, function: Callable[..., Any], operands: int) -> None:
    scalars = ("score",) * (argument == "score_mod") + ("b", "h", "i", "j")
    try:
        inspect.signature(function).bind(*range(len(scalars) + operands))
    except TypeError as error:
        wanted = f"{', '.join(scalars)} and {operands} operand{'s' * (operands != 1)}"
        raise TypeError(f"[{op}] {argument} must take {wanted}: {error}.") from None


def traced(
    op: str, argument: str, function: Callable[..., Any], operands: Iterable[tuple[str, Spec]]
) -> ScalarFunction:
    is_score = argument == "score_mod"
    scalars = {"score": mx.float32} | _INDICES if is_score else _INDICES
    kind: Any = mx.floating if is_score else mx.bool_
    try:
        return ScalarFunction(function, argument, scalars, dict(operands), kind)
    except ResultTypeError as error:
        wanted = "a float" if is_score else "a bool"
        raise TypeError(f"[{op}] {argument} must return {wanted}, got {error}.") from None
    except CannotTraceError as error:
        cause = str(error).replace("as an argument", "as an operand")
        raise ValueError(f"[{op}] {argument} has no kernel, as {cause}.") from error.__cause__


def check_buffers(op: str, names: Sequence[str]) -> None:
    """`names` are those of a call's arrays."""
    limit = _FREE_BUFFERS - sum(count for name, count in _BUFFERS_OF.items() if name in names)
    if (count := sum("operand" in name for name in names)) > limit:
        raise ValueError(
            f"[{op}] Metal has buffers for {limit} operands in this call, got {count} between "
            "score_mod and the block mask. Stack some of them into one array."
        )


def checked(
    op: str,
    score_mod: Callable[..., Any] | None,
    block_mask: tuple[Shape, ScalarFunction] | None,
    a: Named,
) -> tuple[ScalarFunction | None, ScalarFunction | None]:
    """The two functions of a call with these arrays."""
    if score_mod is None and block_mask is None:
        return None, None
    check_buffers(op, [*a])
    scores = (*a["q"].shape[:3], a["k"].shape[2])
    shape, mask_mod = block_mask or (scores, None)
    if shape[2:] != scores[2:] or any(shape[k] not in (1, scores[k]) for k in (0, 1)):
        raise ValueError(
            f"[{op}] mask is a block mask of shape {shape}, and the scores have shape {scores}. "
            "Only its first two sizes may be 1 instead."
        )
    if score_mod is None:
        return None, mask_mod
    own = tuple((name, Spec(x.shape, x.dtype)) for name, x in a.items() if "score_operand" in name)
    check_arity(op, "score_mod", score_mod, len(own))
    return cached(traced, op, "score_mod", score_mod, own), mask_mod


def _method(function: ScalarFunction, head: str, results: list[Expression], end: str) -> str:
    body = "".join(f"  {line}\n" for line in (*function.statements(results), end))
    return f"{head} {{\n{body}}}\n"


def _returning(function: ScalarFunction, head: str, result: Expression | None) -> str:
    """A method for `kernels/attention/variants.h`. None stands for a result of 0."""
    head = f"template <typename Args>\nstatic inline {head}"
    if result is None:
        return _method(function, head, [], "return 0.0f;")
    return _method(function, head, [result], f"return {function.text_of(result)};")


def mask_text(function: ScalarFunction) -> str:
    value = _returning(
        function, "bool value(thread const Args& args, Position at)", function.result
    )
    return f"struct MaskFunction {{\n{value}}};\n"


def score_text(function: ScalarFunction, operand: str | None = None) -> str:
    """The struct for a `score_mod`. With `operand`, it also gives the terms of its gradient."""
    given = "thread const Args& args, Position at, float score"
    methods = _returning(function, f"float value({given})", function.result)
    methods += _returning(function, f"float gradient({given}, float cotangent)", function.gradient)
    if operand is not None:
        terms = terms_of(function, operand)
        adds = " ".join(
            f"sums[{k}].add(args, {function.text_of(offset)}, {function.text_of(term)});"
            for k, (offset, term) in enumerate(terms)
        )
        head = "template <typename Args, typename Sum>\n"
        head += f"static inline void add_terms({given}, float cotangent, thread Sum* sums)"
        methods += _method(function, head, [each for pair in terms for each in pair], adds)
    return f"struct ScoreFunction {{\n{methods}}};\n"


def terms_of(function: ScalarFunction, operand: str) -> list[tuple[Expression, Expression]]:
    """The offset and the value of each term that one score adds to an operand's gradient."""
    own = (each for each in function.lookups if each.operand == operand)
    return [(each.offset, each.gradient) for each in own if each.gradient is not None]
