"""Tells whether two graphs start from a common array, which an export does not show."""

import io

import mlx.core as mx

from mlx_ops.runtime.internals.assumptions import assumption
from mlx_ops.runtime.launch import Arrays


def _count(outputs: Arrays) -> int:
    text = io.StringIO()
    mx.export_to_dot(text, *outputs)
    return text.getvalue().count("rank=source")


def share_a_leaf(first: Arrays, second: Arrays) -> bool:
    """It is right only if `leaves_can_be_counted()`."""
    return _count(first + second) < _count(first) + _count(second)


@assumption("a traced function runs as it is written")
def leaves_can_be_counted() -> bool:
    x, y = mx.array(1.0), mx.array(1.0)
    return share_a_leaf([x + 1], [x + 1]) and not share_a_leaf([x + 1], [y + 1])
