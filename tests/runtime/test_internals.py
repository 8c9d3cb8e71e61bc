"""What `runtime/internals/` assumes of MLX. A failure here means that MLX has changed."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.measure.timing import peak_bytes, release
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.internals import gradients, random_state, transforms
from mlx_ops.runtime.internals.gradients import (
    has_sibling,
    may_be_differentiated,
    watch_cotangent,
    watch_gradients,
)
from mlx_ops.runtime.internals.transforms import (
    is_traced,
    may_be_transformed,
    replay_of,
    without_compile,
)
from mlx_ops.runtime.pacing import Pacer
from tests.helpers import assert_close, normal

CHANGED = "MLX has changed: revise mlx_ops/runtime/internals/, then the bound in pyproject.toml"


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


def test_an_op_with_two_outputs_can_be_told():
    quotient = mx.divmod(mx.ones(3), mx.arange(3.0))[0]
    assert (has_sibling(quotient), has_sibling(quotient.exp())) == (True, False)


def test_a_key_is_taken_as_a_random_op_takes_it():
    mx.random.seed(3)
    want = [mx.random.uniform().item() for _ in range(2)]
    mx.random.seed(3)
    assert [
        mx.random.uniform(key=random_state.take_key()).item(),
        mx.random.uniform().item(),
    ] == want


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
    seen, x = [], mx.array(1.0)
    replay = replay_of(lambda arrays: [-arrays[0]], [x])

    def look(x):
        seen.append((replay(x) is None, may_be_transformed()))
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
    assert seen[:1] + seen[2:] == [first != "with compile disabled", False, True], CHANGED


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if "compile" not in name])
def test_transforms_are_noticed_without_compile(name):
    seen = []

    def look(x):
        seen.append(may_be_transformed())
        return x

    with without_compile():
        look(x := mx.array(1.0)), TRANSFORMS[name](look)(x), look(x)
    assert seen == [False, True, False], CHANGED


@pytest.fixture
def changed(monkeypatch):
    """Makes one of MLX's workings another, and has an assumption about it tried again."""
    tried = []

    def change(assumption, owner, name, value):
        monkeypatch.setattr(owner, name, value)
        tried.append(assumption)
        assumption.cache_clear()
        return pytest.warns(UserWarning, match="MLX .* works differently")

    yield change
    for assumption in tried:
        assumption.cache_clear()


@pytest.mark.kernels
def test_if_transforms_go_unnoticed_every_op_keeps_its_rules(backend, changed):
    x = normal((3, 5))
    with changed(
        transforms._transforms_are_noticed, transforms._Probe, "is_transforming", lambda _: False
    ):
        got = mx.grad(lambda x: mlx_ops.square(x).sum())(x)
    assert_close(got, 2 * x)


def test_if_signals_stop_the_linear_losses_keep_their_gradients(backend, changed):
    def loss(hidden, head):
        results = mlx_ops.linear_logprobs(
            hidden, head, mx.array([1, 3]), return_entropy=True, training=True
        )
        return sum(results).sum()

    arrays = normal((2, 8), std=1.0), normal((5, 8), std=1.0)
    want = mx.grad(loss, (0, 1))(*arrays)
    with changed(gradients._signals_come_first, gradients, "_with_signal", lambda array, _: array):
        got = mx.grad(loss, (0, 1))(*arrays)
    for each, wanted in zip(got, want, strict=True):
        assert_close(each, wanted, atol=1e-6)


def test_if_graphs_cannot_be_read_a_gradient_is_expected(changed):
    with changed(gradients._graphs_can_be_read, mx, "export_to_dot", None):
        assert may_be_differentiated(mx.ones(2))
    assert has_sibling(mx.ones(2))


def test_if_the_random_state_moves_keys_are_still_new(changed):
    with changed(
        random_state._the_next_key_is_known, random_state, "_next_key", lambda: mx.random.key(0)
    ):
        first, second = random_state.take_key(), random_state.take_key()
    assert mx.random.uniform(key=first).item() != mx.random.uniform(key=second).item()
