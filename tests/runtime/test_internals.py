"""What `runtime/internals.py` assumes of MLX. A failure here means that MLX has changed."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.measure.timing import peak_bytes, release
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.internals import (
    Pacer,
    Trace,
    is_traced,
    may_be_differentiated,
    may_be_transformed,
    next_random_key,
    outputs_of_op,
    watch_cotangent,
    watch_gradients,
    with_contiguous_cotangent,
)

CHANGED = "MLX has changed: revise mlx_ops/runtime/internals.py, then the bound in pyproject.toml"


def test_mlx_is_a_release_that_was_checked():
    assert version("mlx").startswith("0.32."), CHANGED


@pytest.mark.parametrize(
    ("argnums", "events"),
    [(0, ["vjp"]), (1, ["wanted", "vjp"]), ((0, 1), ["wanted", "vjp"])],
    ids=["the other", "the watched", "both"],
)
@pytest.mark.parametrize("transform", [lambda f: f, mx.checkpoint], ids=["plain", "checkpoint"])
def test_a_wanted_gradient_is_signalled_before_the_vjp(argnums, events, transform):
    seen = []
    product = mx.custom_function(lambda a, b: a * b)
    product.vjp(lambda inputs, g, _: seen.append("vjp") or (g * inputs[1], g * inputs[0]))

    def loss(a, b):
        return watch_gradients(
            lambda both: [product(*both)], [a, b], [1], lambda _: seen.append("wanted")
        )[0]

    mx.eval(mx.grad(transform(loss), argnums)(mx.array(2.0), mx.array(3.0)))
    if transform is mx.checkpoint:  # It asks for the gradients of all its inputs.
        events = ["wanted", "vjp"]
    assert seen == events, CHANGED


@pytest.mark.parametrize("transform", [lambda f: f, mx.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("inner", [lambda f: f, mx.checkpoint], ids=["kept", "recomputed"])
def test_the_arguments_of_a_gradient_can_be_told_from_other_arrays(transform, inner):
    seen, constant = set(), mx.array([3.0])

    def step(x, other):
        def loss(x):
            arrays = (x, x.T * 2, mx.stop_gradient(x), other, constant)
            seen.add(tuple(map(may_be_differentiated, arrays)))
            return x.sum()

        return mx.grad(inner(loss))(x)

    transform(step)(mx.array([1.0]), mx.array([2.0]))
    assert seen == {(True, True, False, False, False)}, CHANGED


def test_only_a_result_that_is_used_signals_its_cotangent():
    seen = []

    def loss(x):
        seen.append((is_traced(x * 2), is_traced(mx.array(1.0))))
        used, _ = (watch_cotangent(x, partial(seen.append, name)) for name in ("used", "unused"))
        return used

    mx.grad(loss)(mx.array(1.0))
    assert seen == [(True, False), "used"], CHANGED


def test_a_cotangent_can_be_made_contiguous():
    x = mx.arange(6.0).reshape(2, 3)
    with mx.stream(mx.cpu):
        for function in (with_contiguous_cotangent, mx.vmap(with_contiguous_cotangent)):
            (gradient,) = mx.vjp(function, [x.T], [x.T])[1]
            assert (gradient.tolist(), memoryview(gradient).c_contiguous) == (x.T.tolist(), True)
            assert mx.jvp(function, [x], [x])[1][0].tolist() == x.tolist()


def test_the_outputs_of_an_op_can_be_counted():
    result = mx.divmod(mx.ones(3), mx.arange(3.0))[0].exp()
    assert [outputs_of_op(result, op) for op in ("DivMod", "Exp", "Log")] == [2, 1, 0]


def test_the_next_random_key_is_known():
    key = next_random_key()
    assert mx.random.uniform().item() == mx.random.uniform(key=key).item(), CHANGED


@pytest.mark.gpu
def test_paced_tiles_are_freed_in_turn(backend):
    side, count, allowance = 4096, 64, 512 << 20
    a = mx.random.normal((side, 1024), mx.bfloat16)

    def tiles(allowance):
        pacer, sums = Pacer(context_of(None), allowance), []
        for _ in range(count):
            tile = pacer.wait(a) @ a.T
            sums.append(tile.sum())
            pacer.finish(sums[-1:], tile, tile.nbytes)
        return sums

    def peak(allowance):
        release()
        return max(peak_bytes(tiles, [allowance]) for _ in range(3))

    # It takes two of the pacer's kernels to end a buffer with tiles this small.
    assert peak(allowance) < 2.25 * allowance, CHANGED
    if mlx_ops.backend() == "cuda":
        assert peak(math.inf) > peak(allowance), f"pacing is no longer needed. {CHANGED}"


def test_a_trace_is_made_again_for_each_default_stream_and_type():
    trace, x = Trace(lambda x: x[::-1]), mx.arange(2.0)
    with mx.stream(mx.new_stream(mx.cpu)):
        assert trace.replay(x) is None, CHANGED
    for each in (x, x.astype(mx.int32)):
        assert trace.replay(each) is None, CHANGED
        assert trace.replay(each).tolist() == [1, 0], CHANGED


TRANSFORMS = {
    "grad": mx.grad,
    "jvp": lambda f: lambda x: mx.jvp(f, [x], [x]),
    "vmap": lambda f: lambda x: mx.vmap(f)(x[None]),
    "compile": mx.compile,
    "grad of compile": lambda f: mx.grad(mx.compile(f)),
    # The inner transform makes its value look like a constant, which it is not to the outer one.
    "after an inner grad": lambda f: mx.grad(lambda x: f(mx.value_and_grad(mx.square)(x)[0])),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_nothing_is_replayed_or_left_without_rules_inside_a_transform(transform):
    trace, seen, x = Trace(mx.negative), [], mx.array(1.0)

    def look(x):
        seen.append((trace.replay(x) is None, may_be_transformed()))
        return x

    look(x), look(x), transform(look)(x), look(x)
    assert seen[1:] == [(False, False), (True, True), (False, False)], CHANGED


@pytest.mark.parametrize("first", ["with compile disabled", "inside a gradient", "in a VJP"])
def test_transforms_are_noticed_however_a_thread_began(first):
    seen, x = [], mx.array(1.0)

    def look(x, *_):
        seen.append(may_be_transformed())
        return x

    def run():
        if first == "with compile disabled":
            mx.disable_compile()
            look(x)
            mx.enable_compile()
        elif first == "inside a gradient":
            mx.grad(look)(x)
        else:
            identity = mx.custom_function(lambda x: x)
            identity.vjp(look)
            mx.grad(identity)(x)
        look(x), look(x), mx.grad(look)(x)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()
    assert seen[:1] + seen[2:] == [True, False, True], CHANGED
