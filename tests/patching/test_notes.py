"""Arrays that carry a note for the next layer."""

import operator

import mlx.core as mx
import numpy as np
import pytest

from mlx_ops.patching.notes import Noted, note_on


def test_a_note_stays_with_its_array_alone():
    noted = Noted(mx.array([1.0, 2.0]), "made by a test")
    assert note_on(noted, str) == "made by a test"
    assert [note_on(each, str) for each in (noted + 0, noted[:], None)] == [None] * 3
    assert note_on(noted, int) is None


@pytest.mark.parametrize(
    "change", [operator.iadd, operator.imul, operator.ipow, lambda x, y: x.__setitem__(0, y)]
)
def test_a_change_in_place_drops_the_note_and_spares_the_original(change):
    original, plain = mx.array([2.0, 4.0]), mx.array([2.0, 4.0])
    noted = Noted(original, "made by a test")
    change(noted, 3), change(plain, 3)
    assert note_on(noted, str) is None
    assert (noted.tolist(), original.tolist()) == (plain.tolist(), [2, 4])


def test_a_gradient_flows_through_a_noted_array():
    assert mx.grad(lambda x: (Noted(3 * x, None) * x).sum())(mx.array(2.0)).item() == 12


def test_a_noted_array_shares_its_memory():
    mx.eval(original := mx.ones((1, 64, 64)))
    mx.eval(noted := Noted(original, None))
    assert np.shares_memory(np.array(noted, copy=False), np.array(original, copy=False))
