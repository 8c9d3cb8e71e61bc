"""linear_cross_entropy."""

import io
import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_ops
from mlx_ops.ops.losses import linear_cross_entropy as module
from mlx_ops.testing import oracle
from mlx_ops.testing.measure import peak_bytes
from mlx_ops.testing.oracle import exact
from tests.helpers import assert_close, assert_sums_close, normal, pull
from tests.ops.losses.test_cross_entropy import CHOICES, labels

ROWS, FEATURES, CLASSES = (2, 12), 64, 320


@pytest.fixture(params=["one tile", "one row of tiles", "a grid of tiles"])
def tiling(request, monkeypatch):
    if request.param != "one tile":
        monkeypatch.setattr(module, "TILE_ROWS", 24 if request.param == "one row of tiles" else 8)
        monkeypatch.setattr(module, "TILE_ELEMENTS", module.TILE_ROWS * 128)


def expected(hidden, weight, targets, g, bias=0, sizes=False, **options):
    """The loss, and the gradients of hidden, weight and bias; or the `sizes` of their terms."""
    hidden, weight = exact(hidden).reshape(-1, FEATURES), exact(weight)
    loss, slope = oracle.cross_entropy(hidden @ weight.T + bias, exact(targets).ravel(), **options)
    slope = slope * exact(g).reshape(-1, 1)
    if sizes:
        slope, weight, hidden = map(np.abs, (slope, weight, hidden))
    return loss.reshape(ROWS), (slope @ weight).reshape(*ROWS, -1), slope.T @ hidden, slope.sum(0)


def problem(dtype=mx.float32):
    return (
        normal((*ROWS, FEATURES), dtype, 1.0),
        normal((CLASSES, FEATURES), dtype, 0.3),
        labels(ROWS, CLASSES),
        normal(ROWS),
    )


@pytest.mark.parametrize("options", [{}, CHOICES], ids=["plain", "all options"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(mx.float32, 1e-5), (mx.bfloat16, 2**-4)], ids=str
)
def test_an_array_head(backend, tiling, options, dtype, tolerance):
    """In bfloat16 a logit over 8 is rounded by up to 2^-5, and its probability moves as much."""
    hidden, weight, targets, g = problem(dtype)
    wanted = expected(hidden, weight, targets, g, **options)
    got = pull(
        lambda h, w: mlx_ops.linear_cross_entropy(h, w, targets, **options), [hidden, weight], g
    )
    assert [a.dtype for a in got] == [mx.float32, dtype, dtype]
    frozen = pull(
        lambda h: mlx_ops.linear_cross_entropy(h, weight, targets, **options), [hidden], g
    )
    only_head = pull(
        lambda w: mlx_ops.linear_cross_entropy(hidden, w, targets, **options), [weight], g
    )
    sizes = expected(hidden, weight, targets, g, sizes=True, **options)
    for have, k in zip((*got, frozen[1], only_head[1]), (0, 1, 2, 1, 2), strict=True):
        assert_close(have, wanted[k], atol=tolerance * sizes[k])


@pytest.mark.parametrize("kind", ["Linear", "Embedding"])
@pytest.mark.parametrize("mode", [None, "affine", "mxfp4"])
def test_module_heads(backend, tiling, kind, mode):
    if mode == "mxfp4" and mlx_ops.backend() == "cuda":
        pytest.skip("MLX takes minutes to compile its own matmuls for a second mode")
    hidden, weight, targets, g = problem()
    head = nn.Linear(FEATURES, CLASSES) if kind == "Linear" else nn.Embedding(CLASSES, FEATURES)
    head.weight = weight
    if mode:
        head = head.to_quantized(group_size=32, bits=4, mode=mode)
        weight = mx.dequantize(head.weight, head.scales, head.get("biases"), 32, 4, mode).astype(
            mx.float32
        )
    wanted = expected(
        hidden, weight, targets, g, exact(head.bias) if "bias" in head else 0, softcap=4.0
    )

    def loss(hidden, parameters):
        head.update(parameters)
        return mlx_ops.linear_cross_entropy(hidden, head, targets, g, reduction="sum", softcap=4.0)

    total, (to_hidden, to_head) = mx.value_and_grad(loss, (0, 1))(
        hidden, head.trainable_parameters()
    )
    tolerance = 1e-3 if mode else 1e-5  # MLX's quantized matmuls are not exact in float32
    assert_close(total, (wanted[0] * exact(g)).sum(), tolerance)
    assert_sums_close(to_hidden, wanted[1], tolerance)
    assert ("weight" in to_head) == (mode is None)
    for name, gradient in to_head.items():
        assert_sums_close(gradient, wanted[2 if name == "weight" else 3])


def check_many_tiles(monkeypatch, rows, classes, tile_rows):
    """Every tile adds a little to a gradient, which a half type would soon not notice."""
    monkeypatch.setattr(module, "TILE_ROWS", tile_rows)
    monkeypatch.setattr(module, "TILE_ELEMENTS", 64)
    hidden, weight = mx.full((rows, 2), 2**-4, mx.bfloat16), mx.full((classes, 2), 1.5, mx.bfloat16)
    weight[-1] = 0
    targets, g = mx.full((rows,), classes - 1), mx.ones(rows)
    _, *got = pull(lambda h, w: mlx_ops.linear_cross_entropy(h, w, targets), [hidden, weight], g)
    _, slope = oracle.cross_entropy(exact(hidden) @ exact(weight).T, exact(targets))
    assert_close(got[0], slope @ exact(weight), 2**-6)
    assert_close(got[1], slope.T @ exact(hidden), 2**-6)


MANY_TILES = {"classes": (8, 3200, 8), "rows": (3200, 8, 8)}


@pytest.mark.parametrize("along", MANY_TILES)
def test_many_tiles_add_up_in_float32(backend, monkeypatch, along):
    check_many_tiles(monkeypatch, *MANY_TILES[along])


def test_hidden_states_of_width_zero(backend, tiling):
    targets = labels(ROWS, CLASSES)
    loss, to_hidden, to_head = pull(
        lambda h, w: mlx_ops.linear_cross_entropy(h, w, targets),
        [mx.zeros((*ROWS, 0)), mx.zeros((CLASSES, 0))],
        mx.ones(ROWS),
    )
    assert_close(loss, np.full(ROWS, math.log(CLASSES)))
    assert (to_hidden.shape, to_head.shape) == ((*ROWS, 0), (CLASSES, 0))


def test_ignored_and_invalid_rows(backend, tiling):
    hidden, weight, targets, _ = problem()
    targets[0, 5] = -100
    assert mx.isnan(mlx_ops.linear_cross_entropy(hidden, weight, targets)).flatten().tolist() == [
        i == 5 for i in range(24)
    ]

    wanted = expected(hidden, weight, targets, mx.full(ROWS, 1 / 23), ignore_index=-100)
    hidden[0, 5] = math.nan

    def mean(hidden, weight):
        return mlx_ops.linear_cross_entropy(
            hidden, weight, targets, reduction="mean", ignore_index=-100
        )

    loss, gradients = mx.value_and_grad(mean, (0, 1))(hidden, weight)
    for have, want in zip((loss, *gradients), (wanted[0].sum() / 23, *wanted[1:3]), strict=True):
        assert_sums_close(have, want)
    assert_sums_close(mx.grad(mean)(hidden, weight), wanted[1])


@pytest.mark.lazy
@pytest.mark.parametrize(("argnums", "products"), [(0, 3), ((0, 1), 4)], ids=["frozen", "trained"])
def test_matmuls_for_each_tile(backend, monkeypatch, argnums, products):
    monkeypatch.setattr(module, "TILE_ELEMENTS", 24 * 128)
    hidden, weight, targets, _ = problem()
    step = mx.value_and_grad(
        lambda h, w: mlx_ops.linear_cross_entropy(h, w, targets).sum(), argnums
    )
    graph = io.StringIO()
    mx.export_to_dot(graph, *(a for _, a in nn.utils.tree_flatten(step(hidden, weight))))
    assert graph.getvalue().count("Matmul") == 3 * products


@pytest.mark.lazy
@pytest.mark.parametrize("argnums", [0, (0, 1)], ids=["frozen", "trained"])
@pytest.mark.parametrize("compiled", [False, True])
def test_tiles_are_freed_in_turn(backend, monkeypatch, argnums, compiled):
    rows, classes = (8192, 1 << 18) if backend == "gpu" else (1024, 1 << 13)
    if backend != "gpu":
        monkeypatch.setattr(module, "TILE_ELEMENTS", 1 << 17)
    targets = labels((rows,), classes)

    def loss(hidden, weight):
        for _ in range(40):  # a model in between, so that the two gradients are wanted far apart
            hidden = hidden @ mx.eye(8)
        return mlx_ops.linear_cross_entropy(hidden, weight, targets, reduction="sum")

    step = mx.value_and_grad(loss, argnums)
    inputs = [normal((rows, 8)), normal((classes, 8))]
    assert peak_bytes(mx.compile(step) if compiled else step, inputs) < rows * classes * 4 / 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"head": mx.ones((5, 4))},
            ValueError,
            r"\(2, 3\) does not match a head of shape \(5, 4\)",
        ),
        ({"head": mx.ones(3)}, ValueError, r"\(V, D\)"),
        ({"head": mx.ones((5, 3), mx.uint32)}, TypeError, "floats"),
        ({"head": nn.ReLU()}, TypeError, "got ReLU"),
        ({"targets": mx.zeros((2, 5))}, ValueError, r"targets must have shape \(2,\)"),
        ({"weights": mx.array([1j, 1])}, TypeError, "weights must be real"),
        ({"reduction": None}, ValueError, "reduction"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    arguments = {
        "hidden": mx.ones((2, 3)),
        "head": mx.ones((5, 3)),
        "targets": mx.array(np.zeros(2, np.int32)),
    }
    with pytest.raises(error, match=rf"^\[linear_cross_entropy\] .*{message}"):
        mlx_ops.linear_cross_entropy(**arguments | change)
