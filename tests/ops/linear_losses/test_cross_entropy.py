"""linear_cross_entropy."""

import math
import warnings
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.linear_losses import launch_configs as tiles
from tests.helpers import assert_close, assert_sums_close, normal, pull, slow
from tests.ops.linear_losses.linear import CLASSES, FEATURES, ROWS, TRAINING, matmuls, problem
from tests.ops.losses.test_cross_entropy import CHOICES, labels


def expected(hidden, weight, targets, g, bias=0, extra=0, sizes=False, **options):
    """The loss, and the gradients of hidden, weight and bias; or the `sizes` of their terms."""
    hidden, weight = exact(hidden).reshape(-1, FEATURES), exact(weight) + extra
    loss, slope = oracle.cross_entropy(hidden @ weight.T + bias, exact(targets).ravel(), **options)
    slope = slope * exact(g).reshape(-1, 1)
    if sizes:
        slope, weight, hidden = map(np.abs, (slope, weight, hidden))
    return loss.reshape(ROWS), (slope @ weight).reshape(*ROWS, -1), slope.T @ hidden, slope.sum(0)


@TRAINING
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": -0.7, "softcap": 4.0, "ignore_index": 2}, CHOICES],
    ids=["plain", "scaled", "smoothed"],
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(mx.float32, 1e-5), (mx.bfloat16, 2**-4)], ids=str
)
def test_an_array_head(backend, tiling, options, dtype, tolerance, training):
    """In bfloat16 a logit over 8 is rounded by up to 2^-5, and its probability moves as much."""
    hidden, weight, targets, g = problem(dtype)
    wanted = expected(hidden, weight, targets, g, **options)
    op = partial(mlx_ops.linear_cross_entropy, targets=targets, training=training, **options)
    got = pull(op, [hidden, weight], g)
    assert [a.dtype for a in got] == [mx.float32, dtype, dtype]
    frozen = pull(lambda h: op(h, weight), [hidden], g)
    only_head = pull(lambda w: op(hidden, w), [weight], g)
    summed = pull(partial(op, weights=g / 3, reduction="sum"), [hidden, weight], mx.array(3.0))
    sizes = expected(hidden, weight, targets, g, sizes=True, **options)
    for have, k in zip(
        (*got, *frozen, only_head[1], *summed[1:]), (0, 1, 2, 0, 1, 2, 1, 2), strict=True
    ):
        assert_close(have, wanted[k], atol=tolerance * sizes[k])


@TRAINING
@pytest.mark.parametrize("rows", [1, 14, 70])
def test_few_rows_of_a_quantized_head(backend, rows, training):
    head, hidden = nn.Linear(64, 1024, bias=False).to_quantized(64, 4), normal((rows, 64), std=1.0)
    weight, targets = mx.dequantize(head.weight, head.scales, head.biases), mx.arange(rows) * 9
    options = {"reduction": "sum", "softcap": 4.0, "training": training}
    got = mx.grad(mlx_ops.linear_cross_entropy)(hidden, head, targets, **options)
    _, slope = oracle.cross_entropy(exact(hidden) @ exact(weight).T, exact(targets), softcap=4.0)
    assert_sums_close(got, slope @ exact(weight), 2e-3)


@TRAINING
@pytest.mark.parametrize("kind", ["Linear", "Embedding"])
@pytest.mark.parametrize("mode", [None, "affine", "mxfp4"])
def test_module_heads(backend, tiling, kind, mode, training):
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
        return mlx_ops.linear_cross_entropy(
            hidden, head, targets, g, reduction="sum", softcap=4.0, training=training
        )

    total, (to_hidden, to_head) = mx.value_and_grad(loss, (0, 1))(
        hidden, head.trainable_parameters()
    )
    tolerance = 1e-3 if mode else 1e-5  # MLX's quantized matmuls are not exact in float32
    assert_close(total, (wanted[0] * exact(g)).sum(), tolerance)
    assert_sums_close(to_hidden, wanted[1], tolerance)
    assert ("weight" in to_head) == (mode is None)
    for name, gradient in to_head.items():
        assert_sums_close(gradient, wanted[2 if name == "weight" else 3])


@TRAINING
@pytest.mark.parametrize("kind", ["Linear", "Embedding"])
@pytest.mark.parametrize("base", ["dense", "quantized"])
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_lora_heads(backend, tiling, kind, base, reduction, training):
    lora = pytest.importorskip("mlx_lm.tuner.lora")
    hidden, weight, targets, g = problem()
    layer = (
        nn.Linear(FEATURES, CLASSES, False) if kind == "Linear" else nn.Embedding(CLASSES, FEATURES)
    )
    layer.weight = weight
    if base == "quantized":
        layer = layer.to_quantized(group_size=32, bits=4)
        weight = mx.dequantize(layer.weight, layer.scales, layer.biases, 32, 4)
    head = getattr(lora, f"LoRA{kind}").from_base(layer.freeze(), r=4, scale=2.0)
    head.lora_b = normal(head.lora_b.shape, std=0.1)
    # The head is weight + 2 * up @ down.
    up, down = exact(head.lora_a), exact(head.lora_b)
    up, down = (down.T, up.T) if kind == "Linear" else (up, down)
    _, to_hidden, to_weight, _ = expected(hidden, weight, targets, g, extra=2 * up @ down)
    to_up, to_down = 2 * to_weight @ down.T, 2 * up.T @ to_weight

    def loss(hidden, parameters):
        head.update(parameters)
        return mlx_ops.linear_cross_entropy(
            hidden, head, targets, g, 0.0, reduction, training=training
        ).sum()

    got, of_head = mx.grad(loss, (0, 1))(hidden, head.trainable_parameters())
    wanted = (to_down.T, to_up.T) if kind == "Linear" else (to_up, to_down)
    for have, want in zip(
        (got, of_head["lora_a"], of_head["lora_b"]), (to_hidden, *wanted), strict=True
    ):
        assert_sums_close(have, want, 1e-3 if base == "quantized" else 1e-4)


@TRAINING
@pytest.mark.parametrize("trained", [False, True])
def test_float16_gradients_do_not_underflow(backend, training, trained):
    """The small probabilities matter, since the rows of this head do not cancel."""
    hidden, targets = normal((8, 32), mx.float16, 1.0), labels((8,), 32000)
    weight = (0.1 + normal((32000, 32), std=0.05)).astype(mx.float16)

    def loss(hidden, weight=weight):
        return mlx_ops.linear_cross_entropy(
            hidden, weight, targets, reduction="sum", training=training
        )

    _, *got = pull(loss, [hidden, weight][: 1 + trained], mx.array(1 / 4096))
    slope = oracle.cross_entropy(exact(hidden) @ exact(weight).T, exact(targets))[1] / 4096
    assert_sums_close(got[0], slope @ exact(weight), 2**-8)
    if trained:
        assert_sums_close(got[1], slope.T @ exact(hidden), 2**-8)


@TRAINING
def test_a_float16_head_that_many_rows_push_one_way(backend, training):
    """The sum over the rows is far beyond float16, though their mean is not."""
    hidden, weight = mx.full((512, 2), 400, mx.float16), mx.zeros((4, 2), mx.float16)
    op = partial(mlx_ops.linear_cross_entropy, reduction="mean", training=training)
    got = mx.grad(op, 1)(hidden, weight, mx.zeros(512, mx.int32))
    assert_close(got, np.repeat([[-300], [100], [100], [100]], 2, 1))


@TRAINING
def test_a_confident_row_keeps_its_small_gradient(backend, tiling, training):
    hidden, weight, targets, g = problem(mx.bfloat16)
    hidden = 2 * weight[targets]
    op = partial(mlx_ops.linear_cross_entropy, head=weight, targets=targets, training=training)
    _, want, *_ = expected(hidden, weight, targets, g)
    assert np.median(np.abs(want)) < 2**-8
    assert_sums_close(pull(op, [hidden], g)[1], want, 2**-3)


@TRAINING
def test_the_loss_may_be_read_while_its_gradient_is_taken(backend, tiling, training):
    hidden, weight, targets, _ = problem()

    def loss(hidden, weight):
        total = mlx_ops.linear_cross_entropy(
            hidden * 1, weight * 1, targets, reduction="sum", training=training
        )
        assert total.item() > 0
        return total

    wanted = expected(hidden, weight, targets, mx.ones(ROWS))
    for have, want in zip(mx.grad(loss, (0, 1))(hidden, weight), wanted[1:3], strict=True):
        assert_sums_close(have, want)


def check_many_tiles(monkeypatch, rows, classes, tile_rows, training=False):
    """Every tile adds a little to a gradient, which a half type would soon not notice."""
    monkeypatch.setattr(tiles, "TILE_ROWS", tile_rows)
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 64)
    hidden, weight = mx.full((rows, 2), 2**-4, mx.bfloat16), mx.full((classes, 2), 1.5, mx.bfloat16)
    weight[-1] = 0
    targets = mx.full((rows,), classes - 1)
    op = partial(mlx_ops.linear_cross_entropy, reduction="sum", training=training)
    got = mx.grad(op, (0, 1))(hidden, weight, targets)
    _, slope = oracle.cross_entropy(exact(hidden) @ exact(weight).T, exact(targets))
    assert_close(got[0], slope @ exact(weight), 2**-6)
    assert_close(got[1], slope.T @ exact(hidden), 2**-6)


MANY_TILES = {"classes": (8, 2400, 8), "rows": (2400, 8, 8)}


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("along", "training"),
    [("classes", True), ("rows", False), slow("classes", False), slow("rows", True)],
)
def test_many_tiles_add_up_in_float32(backend, monkeypatch, along, training):
    check_many_tiles(monkeypatch, *MANY_TILES[along], training)


def test_hidden_states_of_width_zero(backend, tiling):
    targets = labels(ROWS, CLASSES)
    loss, to_hidden, to_head = pull(
        lambda h, w: mlx_ops.linear_cross_entropy(h, w, targets),
        [mx.zeros((*ROWS, 0)), mx.zeros((CLASSES, 0))],
        mx.ones(ROWS),
    )
    assert_close(loss, np.full(ROWS, math.log(CLASSES)))
    assert (to_hidden.shape, to_head.shape) == ((*ROWS, 0), (CLASSES, 0))


@TRAINING
def test_ignored_and_invalid_rows(backend, tiling, training):
    hidden, weight, targets, _ = problem()
    targets[0, 5] = -100
    assert mx.isnan(mlx_ops.linear_cross_entropy(hidden, weight, targets)).flatten().tolist() == [
        i == 5 for i in range(24)
    ]

    wanted = expected(hidden, weight, targets, mx.full(ROWS, 1 / 23), ignore_index=-100)
    hidden[0, 5] = math.nan

    def mean(hidden, weight):
        return mlx_ops.linear_cross_entropy(
            hidden, weight, targets, reduction="mean", ignore_index=-100, training=training
        )

    loss, gradients = mx.value_and_grad(mean, (0, 1))(hidden, weight)
    for have, want in zip((loss, *gradients), (wanted[0].sum() / 23, *wanted[1:3]), strict=True):
        assert_sums_close(have, want)
    assert_sums_close(mx.grad(lambda h: mean(h, weight))(hidden), wanted[1])


@pytest.mark.lazy
@pytest.mark.parametrize(
    ("training", "head", "reduction", "products"),
    [
        (False, "frozen", "mean", 3),
        (False, "trained", "mean", 4),
        (True, "frozen", "none", 2),
        (True, "frozen", "mean", 2),
        (True, "trained", "mean", 3),
        (True, "trained", "none", 4),
    ],
)
def test_matmuls_for_each_tile(backend, training, head, reduction, products):
    hidden, _, targets, _ = problem()
    layer = nn.Embedding(CLASSES, FEATURES)
    layer.freeze() if head == "frozen" else layer.unfreeze()

    def loss(parameters, hidden, layer):
        layer.update(parameters)
        return mlx_ops.linear_cross_entropy(
            hidden, layer, targets, reduction=reduction, training=training
        ).sum()

    assert (
        matmuls(mx.value_and_grad(loss, (0, 1))(layer.trainable_parameters(), hidden, layer))
        == products
    )


@pytest.mark.kernels
def test_a_frozen_head_gets_a_backward_pass_only_if_its_gradient_is_asked_for(backend, programs):
    hidden, weight, targets, _ = problem()
    (layer := nn.Embedding(CLASSES, FEATURES).freeze()).weight = weight
    op = partial(mlx_ops.linear_cross_entropy, reduction="sum", training=True)
    mx.grad(op)(hidden, layer, targets)
    assert "cross_entropy_backward" not in {each.name for each in programs}
    got = mx.grad(op, 1)(hidden, layer, targets)["weight"]
    assert "cross_entropy_backward" in {each.name for each in programs}
    assert_sums_close(got, expected(hidden, weight, targets, mx.ones(ROWS))[2])


@pytest.mark.lazy
def test_a_head_gradient_that_was_made_in_vain_is_reported(backend):
    hidden, weight, targets, _ = problem()
    op = partial(mlx_ops.linear_cross_entropy, reduction="sum", training=True)
    with pytest.warns(UserWarning, match="mx.stop_gradient"):
        got = mx.grad(op)(hidden, weight, targets)
    assert_sums_close(got, expected(hidden, weight, targets, mx.ones(ROWS))[1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mx.grad(lambda h, w: op(h, mx.stop_gradient(w), targets))(hidden, weight)
        mx.grad(mx.checkpoint(lambda h: op(h, weight, targets)))(hidden)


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
        ({"scale": math.inf}, ValueError, "scale"),
        ({"group": 2}, TypeError, "group"),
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
