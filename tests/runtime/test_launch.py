"""The launcher."""

import mlx.core as mx
import pytest

from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.launch import ONE_THREAD, Settings, launch
from mlx_ops.runtime.program import Kernel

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


def test_arrays_and_settings_with_a_prefix_make_a_struct(backend):
    body = "y[0] = args.left.x[0] * args.left.rate + ops::to_float(args.left.bias[0]) + args.rate;"
    kernel = Kernel("nested", (), "", body, optional=("left_bias",), structs=("left",))
    settings, one = Settings(rate=1.0, left_rate=3.0), {"y": ((1,), mx.float32)}
    assert run(kernel, {"left_x": mx.array([2.0])}, one, settings) == {"y": [7]}
