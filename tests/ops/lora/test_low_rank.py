"""The update of a LoRA layer."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families.check import LAYOUTS
from mlx_ops.families.experts.oracle import activate, slopes
from mlx_ops.families.oracle import exact
from mlx_ops.ops.lora import dora, low_rank
from mlx_ops.ops.matmul import terms
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.runtime import cache, launch
from mlx_ops.runtime.backends import context_of
from tests.helpers import FLOATS, assert_close, assert_sums_close, normal, pull

pytestmark = pytest.mark.kernels

SCALE = 2.5


def update(y, x, a, b):
    context = context_of(None)
    assert low_rank.supports(context, x, a, b)
    return low_rank.project_up(context, y, low_rank.product(context, x, a), b, SCALE)


def arguments(rows=(6,), inputs=24, outputs=24, rank=8, dtype=mx.float32):
    y, x = normal((*rows, outputs), dtype, seed=1), normal((*rows, inputs), dtype)
    return y, x, normal((inputs, rank), std=0.3), normal((rank, outputs), std=0.3)


def truth(g, y, x, a, b):
    """The result and its four gradients."""
    low, to_low, rows = SCALE * x @ a, SCALE * g @ b.T, [tuple(range(x.ndim - 1))] * 2
    return y + low @ b, g, to_low @ a.T, np.tensordot(x, to_low, rows), np.tensordot(low, g, rows)


def assert_product(got, want, size, dtype):
    """`size` is the sum of an element's terms. CUDA's half-type units keep 16 bits of a float."""
    coarse = dtype != mx.float32 and mlx_ops.backend() == "cuda"
    assert_close(got, want, atol=(2**-16 if coarse else 3e-7) * size)


def check(arrays, g, run=pull):
    given = [exact(array) for array in (g, *arrays)]
    results, sizes = run(update, arrays, g), truth(*map(np.abs, given))
    assert [r.dtype for r in results] == [array.dtype for array in (g, *arrays)]
    for got, want, size in zip(results, truth(*given), sizes, strict=True):
        assert_product(got, want, size, g.dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [((1,), 4, 4), ((64,), 512, 8), ((2, 67), 1028, 516), ((65,), 12, 1100), ((300,), 21, 135)],
)
def test_the_result_and_its_gradients(backend, dtype, rows, inputs, outputs):
    arrays = arguments(rows, inputs, outputs, dtype=dtype)
    check(arrays, normal(arrays[0].shape, dtype, seed=2))


@pytest.mark.parametrize("rank", [1, 9, 16, 72, low_rank.LARGEST_RANK])
def test_ranks(backend, rank):
    check(arguments((71,), 520, 36, rank, mx.bfloat16), normal((71, 36), mx.bfloat16))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, dtype):
    view = LAYOUTS[layout](lambda shape: normal(shape, dtype))
    a, b = normal((193,))[1:].reshape(24, 8), normal((195,))[3:].reshape(8, 24)
    check((view, view, a, b), view)


def test_a_grid_that_wraps(backend, monkeypatch):
    monkeypatch.setattr(launch, "GRID_WIDTH", 4)
    monkeypatch.setattr(launch, "GRID_HEIGHT", 2)
    check(arguments((531,)), normal((531, 24)))


def test_an_infinite_row_spoils_no_other(backend):
    y, x, a, b = arguments()
    x[5] = np.inf
    got = update(y, x, a, b)
    assert not mx.isfinite(got[5]).any()
    assert_close(got[:5], update(y[:5], x[:5], a, b))


@pytest.mark.lazy
def test_compile(backend):
    def compiled(function, arrays, g):
        return mx.compile(lambda *all: pull(function, all[1:], all[0]))(g, *arrays)

    check(arguments(), normal((6, 24), seed=2), compiled)


@pytest.mark.lazy
def test_vmap_under_a_gradient(backend):
    def mapped(function, arrays, g):
        return pull(mx.vmap(function, (0, 0, None, None)), arrays, g)

    check(arguments((2, 6)), normal((2, 6, 24), seed=2), mapped)


def test_jvp(backend):
    arrays = y, x, a, b = arguments()
    _, (got,) = mx.jvp(update, list(arrays), list(arrays))
    assert_sums_close(got, exact(y) + 3 * SCALE * exact(x) @ exact(a) @ exact(b))


def test_half_precision_adapters(backend):
    y, x, a, b = arguments((70,), 40, 48, dtype=mx.bfloat16)
    check((y, x, a.astype(mx.bfloat16), b.astype(mx.float16)), y)


def test_floats_that_are_split_in_two_keep_16_bits(backend, monkeypatch):
    """Only CUDA needs that, but this way the emulator checks its memory accesses too."""
    monkeypatch.setattr(terms.Blocking, "_splits", True)
    cache.clear()
    arrays = arguments((71,), 136, 72, 20, mx.bfloat16)
    given = [exact(array) for array in (arrays[0], *arrays)]
    results, sizes = pull(update, arrays, arrays[0]), truth(*map(np.abs, given))
    cache.clear()
    for got, want, size in zip(results, truth(*given), sizes, strict=True):
        assert_close(got, want, atol=2**-16 * size)


def test_projections_of_one_input_read_it_once(backend, programs):
    x, factors = normal((70, 40)), [normal((40, 24), seed=seed) for seed in range(3)]
    cotangents = [normal((70, width), seed=k + 1) for k, width in enumerate((40, 24, 24, 24))]

    def function(x, *factors):
        return low_rank.project_down(context_of(None), x, factors)

    (same, *lows), (dx, *gradients) = mx.vjp(function, [x, *factors], cotangents)
    assert sum(each.name != "lora_sum_partials" for each in programs) == 3
    assert mx.array_equal(same, x)
    for a, g, low, da in zip(factors, cotangents[1:], lows, gradients, strict=True):
        assert_sums_close(low, exact(x) @ exact(a))
        assert_sums_close(da, exact(x).T @ exact(g))
    parts = (exact(g) @ exact(a).T for a, g in zip(factors, cotangents[1:], strict=True))
    assert_sums_close(dx, exact(cotangents[0]) + sum(parts))


@pytest.mark.parametrize(
    ("op", "name", "dtype", "tolerance"),
    [
        (mlx_ops.swiglu, "silu", mx.float32, 1e-5),
        (mlx_ops.geglu, "gelu_approx", mx.bfloat16, 2**-7),
    ],
)
def test_an_activation_that_is_made_again(backend, op, name, dtype, tolerance):
    gate, up, dhidden = (normal((2, 37, 75), dtype, seed=seed) for seed in range(3))
    a, dlow, activation = normal((75, 8)), normal((2, 37, 8)), Activation(name)

    def function(*arrays):
        return low_rank.activate_and_project_down(context_of(None), activation, op, *arrays)

    results, gradients = mx.vjp(function, [gate, up, a], [dhidden, dlow])
    hidden = activate(activation, exact(gate), exact(up))
    total = exact(dhidden) + exact(dlow) @ exact(a).T
    wanted = [hidden, hidden @ exact(a)]
    wanted += [total * slope for slope in slopes(activation, exact(gate), exact(up))]
    wanted += [np.tensordot(hidden, exact(dlow), [(0, 1)] * 2)]
    for got, want in zip(results + gradients, wanted, strict=True):
        assert_sums_close(got, want, tolerance)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_the_norms_of_a_merged_weight(backend, dtype):
    weight, a, b = normal((75, 300), dtype), normal((300, 20), std=0.3), normal((20, 75))
    got = dora.merged_norms(context_of(None), weight, a, b, SCALE)
    assert_close(got, np.linalg.norm(exact(weight) + SCALE * (exact(a) @ exact(b)).T, axis=1))


@pytest.mark.parametrize(("dtype", "outputs"), [(mx.float32, 75), (mx.bfloat16, 136)])
def test_doras_factors_and_their_gradient(backend, dtype, outputs):
    y, g = (normal((2, 37, outputs), dtype, seed=seed) for seed in range(2))
    low, b, factors = normal((2, 37, 8), std=0.3), normal((8, outputs)), normal((outputs,))
    factors[3] = 0

    def function(y, low, b, factors):
        return dora.project_up(context_of(None), y, low, b, SCALE, factors)

    results = pull(function, [y, low, b, factors], g)
    y, g, low, b, factors = map(exact, (y, g, low, b, factors))
    unscaled, dy = y + SCALE * low @ b, g * factors
    wanted = unscaled * factors, dy, SCALE * dy @ b.T, SCALE * np.tensordot(low, dy, [(0, 1)] * 2)
    for got, want in zip(results, (*wanted, (g * unscaled).sum((0, 1))), strict=True):
        assert_sums_close(got, want, 1e-5 if dtype == mx.float32 else 2**-7)


def test_what_the_kernels_do_not_take(backend):
    _, x, a, b = arguments()
    for arrays in [
        arguments(rank=low_rank.LARGEST_RANK + 1)[1:],
        arguments(rows=(0,))[1:],
        (x.astype(mx.int32), a, b),
        (x[0], a, b),
        (x, a[:20], b),
    ]:
        assert not low_rank.supports(context_of(None), *arrays)
