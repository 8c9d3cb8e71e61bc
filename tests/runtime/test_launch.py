"""The launcher."""

import mlx.core as mx
import pytest

from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import ONE_THREAD, Settings, launch
from mlx_ops.runtime.program import Kernel
from mlx_ops.runtime.replay import replayed

pytestmark = pytest.mark.kernels


def run(kernel, inputs, outputs, settings=None):
    results = launch(context_of(None), kernel, inputs, outputs, ONE_THREAD, settings)
    return {name: array.tolist() for name, array in results.items()}


def test_settings_arrive_by_name(backend):
    settings = Settings(rate=0.5, big=-(2**40), flag=True, last=-2.0)
    body = "y[0] = x[0] * args.rate; y[1] = args.big; y[2] = args.flag; y[3] = args.last;"
    got = run(
        Kernel("settings", (), "", body),
        {"x": mx.array([6.0])},
        {"y": ((4,), mx.float32)},
        settings,
    )
    assert got == {"y": [3, -(2**40), 1, -2]}


def test_arrays_go_by_name_in_any_order_and_type_or_may_be_left_out(backend):
    body = """
    ops::store_one(args.difference, float(args.a[0]) - ops::to_float(args.b[0]));
    ops::store_one(args.length, args.a_shape.from_end(0));
    """
    kernel = Kernel("named", (), "", body, shapes=("a", "b"), optional=("b", "length"))
    a, b, one = mx.array([5.0, 0.0, 0.0]), mx.array([2.0]), ((1,), mx.float32)
    both = {"difference": [3], "length": [3]}
    assert run(kernel, {"a": a, "b": b}, {"difference": one, "length": one}) == both
    assert run(kernel, {"b": b, "a": a}, {"length": ((1,), mx.float16), "difference": one}) == both
    assert run(kernel, {"a": a.astype(mx.int32)}, {"difference": one}) == {"difference": [5]}


def test_a_replay_plans_once_for_each_shape_and_takes_the_new_arrays(backend):
    kernel, planned = Kernel("less", (), "", "y[0] = 2 * a[0] - b[0];"), []

    def less(a, b):
        return launch(
            context_of(None), kernel, {"a": a, "b": b}, {"y": ((1,), a.dtype)}, ONE_THREAD
        )

    @replayed
    def twice(arrays):
        planned.append(arrays[0].shape)
        return [arrays[1], less(less(*arrays)["y"], arrays[1])["y"]]

    one, five, long = mx.array([1.0]), mx.array([5.0]), mx.array([3.0, 0.0])
    got = [twice(arrays) for arrays in ([one, one], [five, one], [one, five], [long, one])]
    assert [[a.item() for a in each] for each in got] == [[1, 1], [1, 17], [5, -11], [1, 9]]
    assert planned == [(1,), (2,)]
