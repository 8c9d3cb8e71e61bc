"""Plans, their bound passes and their cache."""

import gc

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.ops.attention import arguments, flash
from mlx_ops.runtime import cache
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import ONE_THREAD, launch
from mlx_ops.runtime.passes import BoundPass, apply
from mlx_ops.runtime.program import Kernel
from tests.helpers import normal

LESS = Kernel("less", (), "", "y[0] = 2 * a[0] - b[0];")


def less(a, b):
    return launch(context_of(None), LESS, {"a": a, "b": b}, {"y": ((1,), a.dtype)}, ONE_THREAD)["y"]


@pytest.mark.kernels
def test_a_pass_is_bound_once_and_takes_the_new_arrays(backend, programs):
    bound = []

    @BoundPass
    def twice(arrays):
        bound.append(less(*arrays[::-1]).shape)  # No result needs this launch.
        return [arrays[1], less(apply(mx.negative, less(*arrays)), arrays[1])]

    one, five = mx.array([1.0]), mx.array([5.0])
    got = [twice(arrays) for arrays in ([one, one], [five, one], [one, five])]
    assert [[a.item() for a in each] for each in got] == [[1, -3], [1, -19], [5, 1]]
    assert (bound, len(programs)) == ([(1,)], 6)


def test_mlx_refuses_a_placeholder():
    with pytest.raises(ValueError, match="Placeholder"):
        BoundPass(lambda arrays: [mx.negative(arrays[0])])([mx.ones(1)])


@pytest.mark.kernels
def test_a_call_that_finds_its_plan_is_neither_checked_nor_routed(backend, monkeypatch):
    def gradient(q):
        return mx.grad(lambda q: mlx_ops.attention(q, q, q, scale=0.5, softcap=5.0).sum())(q)

    want = gradient(q := normal((1, 2, 9, 16)))
    monkeypatch.setattr(arguments, "checked", None)
    monkeypatch.setattr(flash.Launches, "run", None)
    assert mx.array_equal(gradient(q), want)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 10)
    for length in range(1, 30):
        assert mlx_ops.softmax(mx.zeros(length), -1).shape == (length,)
        assert len(cache._entries) <= 10


@pytest.mark.lazy
def test_a_plan_keeps_no_array(backend):
    def run(x):
        outputs = (
            mlx_ops.attention(x, x, x, scale=1.0, mask=x[0, 0, :, :1] > 0),
            mlx_ops.softmax(x, -1),
        )
        return mlx_ops.swiglu(*outputs).sum()

    def held_after(length):
        for _ in range(6):
            mx.eval(run(x := normal((1, 64, length, 64))), mx.grad(run)(x))
        del x
        mx.synchronize(), gc.collect()
        return mx.get_active_memory()

    before = held_after(16)
    assert held_after(17) < before + 64 * 1024
