"""What the tests of the linear losses share."""

import io

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from tests.helpers import normal
from tests.ops.losses.test_cross_entropy import labels

ROWS, FEATURES, CLASSES = (2, 12), 64, 320
TRAINING = pytest.mark.parametrize("training", [False, True], ids=["recomputed", "training"])


def problem(dtype=mx.float32):
    """Hidden states, a head, targets and a cotangent."""
    return (
        normal((*ROWS, FEATURES), dtype, 1.0),
        normal((CLASSES, FEATURES), dtype, 0.3),
        labels(ROWS, CLASSES),
        normal(ROWS),
    )


def matmuls(results):
    """How many it would take to evaluate a tree of arrays."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *(array for _, array in tree_flatten(results)))
    return graph.getvalue().count("Matmul")
