"""The patcher with a table of its own, and no model library."""

import pickle

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_ops.patching import forward
from mlx_ops.patching.patcher import Patcher, parts_in, unpatch
from mlx_ops.patching.table import Function, Layer, Parts, Run, Table
from tests.patching import library

X = mx.array([1.0, 2.0])
CALLS = []


def counted(stock, x):
    CALLS.append(x)
    return stock(x)


class WrongOnLargeInputs(nn.Module):
    def __call__(self, x):
        return x + 2 if forward.routed_size(x.size) > 1000 else super().__call__(x)


TABLE = Table(
    name="test",
    parts=("function", "layer"),
    functions=(Function("function", "activation", f"{library.__name__}.activation", counted),),
    layers=(Layer("layer", "unrelated", f"{library.__name__}.Unrelated", WrongOnLargeInputs),),
    example=lambda model: model(X),
    runs=(Run(lambda model: model(X)),),
    prepare=lambda module: module,
)


def patch(model, part="function"):
    return Patcher(model, TABLE).patch(Parts([part]), verify=True)


def run(model):
    """The result, and how often our function ran."""
    CALLS.clear()
    return model(X).tolist(), len(CALLS)


@pytest.mark.parametrize("kind", ["Direct", "ThroughHelper", "ThroughModule", "ThroughBase"])
def test_a_function_is_replaced_however_a_module_reaches_it(kind):
    model, other = (nn.Sequential(getattr(library, kind)(), library.Unrelated()) for _ in range(2))
    assert patch(model).changes == {"activation": 1}
    assert type(model.layers[1]) is library.Unrelated
    assert run(model) == run(pickle.loads(pickle.dumps(model))) == ([3, 5], 1)
    assert run(other) == ([3, 5], 0)
    unpatch(model)
    assert run(model) == ([3, 5], 0)


def test_a_patched_module_sees_later_changes_to_its_globals(monkeypatch):
    patch(model := library.Direct())
    monkeypatch.setattr(library, "OFFSET", 10.0)
    assert run(model) == ([12, 14], 1)
    monkeypatch.setattr(library, "activation", lambda x: 3 * x)
    assert run(model)[0] == [13, 16]


def test_verification_reaches_the_code_for_large_inputs():
    model = nn.Sequential(library.Unrelated())
    with pytest.warns(UserWarning, match=r"\[test\] layer stays stock, as it changes"):
        assert not patch(model, "layer").changes
    assert not parts_in(model)


def test_modules_of_one_class_may_hold_a_name_in_different_ways():
    patch(model := nn.Sequential(*(library.Direct() for _ in range(3))))
    first, second, third = model.layers
    first.extra = X
    assert first.extra is X
    second.extra = None
    assert (second.extra, hasattr(third, "extra"), "extra" in second) == (None, False, False)
    with pytest.raises(KeyError):
        third["extra"]
    first.extra, second.extra = 1.5, X
    assert (first.extra, first.parameters(), [*second.parameters()]) == (1.5, {}, ["extra"])
    del first.extra, second.extra
    assert not any(hasattr(each, "extra") for each in model.layers)
