"""The groups of layers in a memory plan's leanest settings."""

from itertools import accumulate

import pytest

pytest.importorskip("mlx_lm")

from mlx_ops.lm.memory.ladder import ladder
from mlx_ops.lm.memory.layers import Layer


def leanest_groups(can_repeat, frozen=0):
    """Each group's last layer, and its size."""
    layers = [Layer(str(k), each, (), 1, 0, k >= frozen) for k, each in enumerate(can_repeat)]
    levers, _ = ladder(layers, 8192, 8192)[-1]
    return {int(each.path): each.grouped for each in levers if each.grouped}


@pytest.mark.parametrize(("count", "most"), [(1, 1), (3, 2), (4, 3), (16, 6), (28, 7), (36, 8)])
def test_the_backward_pass_holds_the_inputs_of_few_layers(count, most):
    groups = leanest_groups([True] * (2 + count), frozen=2)
    sizes = [*groups.values()]
    assert [*groups] == [1 + end for end in accumulate(sizes)]
    held = [earlier + size for earlier, size in enumerate([*sizes, count - sum(sizes)])]
    assert max(held) == most


def test_a_group_ends_before_a_layer_that_cannot_run_again():
    assert leanest_groups([True, True, True, False] * 4) == {2: 3, 6: 3, 10: 3}
