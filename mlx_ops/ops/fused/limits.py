"""Refuses a program that Metal could not run well. The limits are the same on every backend."""

from mlx_ops.tracing.expressions import Expression, needed_for
from mlx_ops.tracing.graph import CannotTraceError
from mlx_ops.tracing.program import Program

MAX_BUFFERS = 31
MAX_LIVE_VALUES = 96  # An Apple GPU has 128 registers for a thread, and its tiles need some.
MAX_OPERATIONS = 1000
MAX_REDUCTIONS = 64


def _most_live_values(expressions: list[Expression]) -> int:
    """The most values that have been computed and are still needed, in the order of the text."""
    last_reader = {operand: each for each in expressions for operand in each.operands}
    live, most = set[Expression](), 0
    for each in expressions:
        live -= {operand for operand in each.operands if last_reader[operand] is each}
        live.add(each)
        most = max(most, len(live))
    return most


def check(program: Program, name: str) -> None:
    """`name` is that of the program's pass."""
    results = [each.value for each in program.results if each.shape]
    expressions = needed_for(results)
    kinds = [each.kind for each in expressions]
    # An input takes a buffer for its strides too. The shape, its rank and the numbers take three.
    for amount, limit, what in (
        (2 * kinds.count("input") + len(results) + 3, MAX_BUFFERS, "of Metal's buffers"),
        (kinds.count("formula"), MAX_OPERATIONS, "operations for each element"),
        (kinds.count("reduction"), MAX_REDUCTIONS, "reductions"),
        (_most_live_values(expressions), MAX_LIVE_VALUES, "values in registers at once"),
    ):
        if amount > limit:
            raise CannotTraceError(
                f"its {name} pass needs {amount} {what}, and the limit is {limit}. Split it in two"
            )
