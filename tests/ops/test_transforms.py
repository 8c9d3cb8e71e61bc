"""Every op under every transform, against differences of the float64 oracle."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families import FAMILIES, oracle
from mlx_ops.families.check import EXAMPLE_SHAPE
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.attention import reference as _attention
from mlx_ops.ops.linear_losses import launch_configs as tiles
from mlx_ops.runtime import plan
from tests.helpers import assert_close, differences, normal

CASES = {name: example for family in FAMILIES for name, example in family.examples.items()}


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    monkeypatch.setattr(_attention, "TILE_ELEMENTS", 1)
    monkeypatch.setattr(_attention, "MIN_QUERIES", 4)
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 32)
    return CASES[request.param]


def inputs(*leading, seed=0):
    return [normal((*leading, *EXAMPLE_SHAPE), std=1.0, seed=seed + k) for k in (0, 1)]


def scalar(function):
    """A loss that gives each result a different cotangent, which itself depends on the inputs."""
    return lambda x, y: ((function(x, y) + 0.5) ** 2).sum()


def true_gradients(case, x, y, step=1e-6):
    return differences(scalar(case.true), [x, y], step)


def assert_all_close(got, wanted, tolerance=3e-5):
    for have, want in zip(got, wanted, strict=True):
        assert_close(
            have, want, tolerance, tolerance * want.std()
        )  # Each is a sum that may cancel.


def test_grad_and_checkpoint(backend, case):
    wanted = true_gradients(case, *inputs())
    assert_all_close(mx.grad(scalar(case.ours), (0, 1))(*inputs()), wanted)
    assert_all_close(mx.grad(scalar(mx.checkpoint(case.ours)), (0, 1))(*inputs()), wanted)


def test_jvp(backend, case):
    (x, y), (u, v) = inputs(), inputs(seed=2)
    a, b, da, db = map(exact, (x, y, u, v))
    both = (
        case.true(a + 1e-6 * da, b + 1e-6 * db) - case.true(a - 1e-6 * da, b - 1e-6 * db)
    ) / 2e-6
    second = (case.true(a, b + 1e-6 * db) - case.true(a, b - 1e-6 * db)) / 2e-6
    assert_all_close(mx.jvp(case.ours, [x, y], [u, v])[1], [both])
    assert_all_close(mx.jvp(lambda y: case.ours(x, y), [y], [v])[1], [second])


def test_second_derivatives(backend, case):
    (x, y), (u, _) = inputs(), inputs(seed=2)
    above, below = (
        true_gradients(case, exact(x) + step * exact(u), y, 1e-4) for step in (1e-4, -1e-4)
    )
    wanted = [(a - b) / 2e-4 for a, b in zip(above, below, strict=True)]
    gradients = mx.grad(scalar(case.ours), (0, 1))
    assert_all_close(
        mx.grad(lambda x, y: (gradients(x, y)[0] * u).sum(), (0, 1))(x, y), wanted, 1e-4
    )
    assert_all_close(mx.jvp(lambda x: gradients(x, y), [x], [u])[1], wanted, 1e-4)


def test_vmap(backend, case):
    xs, ys = inputs(2, 3)
    want = np.array(
        [
            [case.true(x, y) for x, y in zip(*pair, strict=True)]
            for pair in zip(exact(xs), exact(ys), strict=True)
        ]
    )
    assert_close(mx.vmap(mx.vmap(case.ours))(xs, ys), want, atol=1e-6)
    one_y = np.array([case.true(x, exact(ys[0, 0])) for x in exact(xs[0])])
    assert_close(
        mx.vmap(case.ours, (2, None))(mx.moveaxis(xs[0], 0, 2), ys[0, 0]), one_y, atol=1e-6
    )


def test_vmap_and_grad_in_both_orders(backend, case):
    xs, y = inputs(2)[0], inputs()[1]
    to_x, to_y = map(np.array, zip(*(true_gradients(case, x, y) for x in xs), strict=True))
    assert_all_close(mx.vmap(mx.grad(scalar(case.ours), (0, 1)), (0, None))(xs, y), [to_x, to_y])
    assert_all_close(
        mx.grad(scalar(mx.vmap(case.ours, (0, None))), (0, 1))(xs, y), [to_x, to_y.sum(0)]
    )


@pytest.mark.kernels
def test_a_gradient_through_vmap_is_still_a_kernel(programs):
    mx.eval(mx.grad(lambda x: mx.vmap(mlx_ops.log_softmax)(x)[0, 0, 0])(inputs(3)[0]))
    assert "log_softmax_backward" in [program.name for program in programs]


@pytest.mark.lazy
def test_compile(backend, case):
    """Also shows that no op reads a value: under compile there is none."""
    step = mx.compile(mx.grad(scalar(case.ours), (0, 1)))
    for seed in (0, 5):
        assert_all_close(step(*inputs(seed=seed)), true_gradients(case, *inputs(seed=seed)))
    if backend == "gpu":  # on the CPU each fused chain costs a run of the C++ compiler
        assert_all_close(
            mx.grad(scalar(mx.compile(case.ours)), (0, 1))(*inputs()),
            true_gradients(case, *inputs()),
        )
        xs, ys = inputs(2)
        assert_close(
            mx.compile(mx.vmap(case.ours))(xs, ys)[1],
            case.true(exact(xs[1]), exact(ys[1])),
            atol=1e-6,
        )


@pytest.mark.gpu
def test_a_call_that_has_been_replayed_keeps_its_rules(backend, case, monkeypatch):
    monkeypatch.setattr(plan, "CALLS_BEFORE_REPLAY", 2)
    for _ in range(4):
        assert_close(case.ours(*inputs()), case.true(*map(exact, inputs())), atol=1e-6)
    test_grad_and_checkpoint(backend, case)
    test_jvp(backend, case)
    test_vmap_and_grad_in_both_orders(backend, case)


@pytest.mark.lazy
def test_export_under_the_reference_backend(backend, case, tmp_path):
    path = str(tmp_path / "op.mlxfn")
    with mlx_ops.use_backend("reference"):
        mx.export_function(path, case.ours, *inputs())
    (got,) = mx.import_function(path)(*inputs(seed=5))
    assert_close(got, case.true(*map(exact, inputs(seed=5))), atol=1e-6)


@pytest.mark.lazy
def test_shapeless_compile_under_the_reference_backend(backend):
    def chain(x, targets):
        return mlx_ops.cross_entropy(
            mlx_ops.log_softmax(mlx_ops.softmax(mlx_ops.softcap(x, 2), -1)), targets
        )

    compiled = mx.compile(chain, shapeless=True)
    for shape in [(3, 5), (7, 5)]:
        x, targets = normal(shape), mx.ones(shape[0], mx.int32)
        with mlx_ops.use_backend("reference"):
            got = compiled(x, targets)
        logits = oracle.log_softmax(oracle.softmax(2 * np.tanh(exact(x) / 2)))
        assert_close(got, oracle.cross_entropy(logits, exact(targets))[0])


@pytest.mark.parametrize("name", ["linear_cross_entropy", "entropy", "divergence", "js"])
def test_the_losses_can_be_exported_without_shapes(name, tmp_path):
    head, path = normal((6, 4)), str(tmp_path / "loss.mlxfn")
    loss = {
        "linear_cross_entropy": lambda x, t: mlx_ops.linear_cross_entropy(x, head, t),
        "entropy": lambda x, t: mlx_ops.entropy(x),
        "divergence": lambda x, t: mlx_ops.divergence(x, -x),
        "js": lambda x, t: mlx_ops.divergence(x, -x, kind="js"),
    }[name]
    first, second = ((normal((rows, 4)), mx.arange(rows)) for rows in (3, 5))
    with mx.stream(mx.cpu):
        with mlx_ops.use_backend("reference"):
            mx.export_function(path, loss, *first, shapeless=True)
        assert_close(mx.import_function(path)(*second)[0], loss(*second))
