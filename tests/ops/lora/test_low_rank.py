"""The update of a LoRA layer."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_ops.ops.lora import low_rank
from mlx_ops.runtime import launch
from mlx_ops.runtime.backends import context_of
from mlx_ops.testing.families.check import LAYOUTS
from mlx_ops.testing.oracle import exact
from tests.helpers import FLOATS, assert_close, assert_sums_close, normal, pull

pytestmark = pytest.mark.kernels

SCALE = 2.5


def update(y, x, a, b):
    assert low_rank.suits(context_of(None), y, x, a, b)
    return low_rank.add_low_rank(context_of(None), y, x, a, b, SCALE)


def arguments(rows=(6,), inputs=24, outputs=24, rank=8, dtype=mx.float32):
    y, x = normal((*rows, outputs), dtype, seed=1), normal((*rows, inputs), dtype)
    return y, x, normal((inputs, rank), std=0.3), normal((rank, outputs), std=0.3)


def truth(g, y, x, a, b):
    """The result and its four gradients."""
    low, to_low, rows = SCALE * x @ a, SCALE * g @ b.T, [tuple(range(x.ndim - 1))] * 2
    return y + low @ b, g, to_low @ a.T, np.tensordot(x, to_low, rows), np.tensordot(low, g, rows)


def check(arrays, g, run=pull):
    given = [exact(array) for array in (g, *arrays)]
    results, sizes = run(update, arrays, g), truth(*map(np.abs, given))
    assert [r.dtype for r in results] == [array.dtype for array in (g, *arrays)]
    for got, want, size in zip(results, truth(*given), sizes, strict=True):
        assert_close(got, want, atol=3e-7 * size)  # `size` is the sum of an element's terms.


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [((1,), 4, 4), ((64,), 512, 8), ((2, 67), 1028, 516), ((65,), 12, 1100), ((300,), 21, 135)],
)
def test_the_result_and_its_gradients(backend, dtype, rows, inputs, outputs):
    arrays = arguments(rows, inputs, outputs, dtype=dtype)
    check(arrays, normal(arrays[0].shape, dtype, seed=2))


@pytest.mark.parametrize("rank", [1, 3, 9, low_rank.LARGEST_RANK])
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


def test_what_the_kernels_do_not_take(backend):
    y, x, a, b = arguments()
    for arrays in [
        arguments(rank=low_rank.LARGEST_RANK + 1),
        arguments(rows=(0,)),
        (y.astype(mx.bfloat16), x, a, b),
        (y, x, a.astype(mx.bfloat16), b),
        (y[:1], x, a, b),
        (y, x, a[:20], b),
    ]:
        assert not low_rank.suits(context_of(None), *arrays)
