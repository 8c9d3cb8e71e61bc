"""The peaks of a graph whose memory can be counted by hand."""

import mlx.core as mx
import pytest

from mlx_ops.runtime.prediction.nodes import CONSTANT, KERNEL, Node
from mlx_ops.runtime.prediction.peaks import peaks


@pytest.mark.parametrize(
    ("device", "size", "ops"),
    [("cuda", 1 << 20, 100), ("cuda", 1 << 28, 4), ("metal", 1 << 10, 50), ("metal", 17 << 20, 3)],
)
def test_a_chain_of_kernels_keeps_the_inputs_of_the_command_buffers_in_flight(device, size, ops):
    """A command buffer has so many `ops`, by the limit on their number or on their elements."""
    outputs = [((size,), mx.uint8)]
    node = Node(CONSTANT, [], outputs)
    for _ in range(20 * ops):
        node = Node(KERNEL, [(node, 0)], outputs)
    found = peaks([(node, 0)], device)
    assert [each / size for each in found[:4]] == [12 * ops + 1, 2 * ops + 1, 2, 1]
