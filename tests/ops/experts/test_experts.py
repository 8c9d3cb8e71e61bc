"""A layer of experts and all its gradients, against a loop over the experts."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from mlx_ops.families.experts import layers, oracle
from mlx_ops.families.experts.layers import SWIGLU, Sizes
from mlx_ops.families.quantized.checks import FORMATS
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.experts import experts, launch_configs
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.weight import Quantization
from mlx_ops.runtime.backends import context_of, verified
from mlx_ops.runtime.tuned import BUILTIN, KERNEL, trying
from mlx_ops.runtime.verification import kernels
from tests.helpers import (
    FLOATS,
    assert_close,
    assert_sums_close,
    assert_unbiased,
    coins,
    normal,
    slow,
)

pytestmark = pytest.mark.kernels

SIZES = Sizes(experts=4, choices=2, width=64, hidden=128)
ADAPTERS = ("lora_a", "lora_b")

# As in stock, a half type is rounded between the products: up to four times on the way to a result.
TOLERANCE = {mx.float32: 2e-5, mx.bfloat16: 4 * 2**-8, mx.float16: 4 * 2**-11}

ACTIVATIONS = {
    "geglu": Activation("gelu_approx"),
    "gpt-oss": Activation("silu", alpha=1.702, gate_limit=1.5, up_limit=1.5, up_offset=1.0),
    "a limit on the result": Activation("silu", limit=1.0, up_limit=1.0),
    "capped": Activation("capped_silu", gate_cap=2.0, up_cap=3.0),
    "relu2": Activation("relu2", gated=False),
    "gelu": Activation("gelu", gated=False),
}


def routed_to(whose):
    choices = dict.fromkeys(launch_configs.KINDS, whose)
    return trying({launch_configs.ROUTE.key(dtype): choices for dtype in FLOATS})


@pytest.fixture(autouse=True)
def our_products(backend):
    mx.random.seed(0)
    with routed_to(KERNEL):
        yield


def run(projections, indices, dtype, activation=SWIGLU, parts=ADAPTERS, scores=True):
    """The results, and the arguments that the oracle takes."""
    x = normal((*indices.shape[:-1], projections[0].weight.shape[1]), dtype, 1.0)
    scores = normal(indices.shape, dtype, 1.0) if scores is True else scores
    shape = (*indices.shape, x.shape[-1]) if scores is None else x.shape
    g = normal(shape, dtype if scores is None else mx.result_type(x, scores), 1.0, seed=1)
    assert experts.supports(context_of(None), x, indices, projections)
    layer = partial(layers.ours, activation=activation)
    arrays = [each.arrays for each in projections]
    found = layers.with_gradients(layer, projections, parts)(g, x, indices, scores, arrays)
    assert (found["out"].dtype, found["x"].dtype) == (g.dtype, dtype)
    given = [None if array is None else exact(array) for array in (g, x, indices, scores)]
    return found, (*given, projections, activation)


def check(projections, indices, dtype=mx.float32, **options):
    found, arguments = run(projections, indices, dtype, **options)
    wanted = oracle.experts(*arguments)
    for key, got in found.items():
        # Each is a sum of terms whose size shows in the other sums: of a token, or of an expert.
        axes = None if key == "scores" else (-1,) if key in ("out", "x") else (1, 2)[: got.ndim - 1]
        typical = np.sqrt(np.mean(wanted[key] ** 2, axes, keepdims=True))
        assert_close(got, wanted[key], TOLERANCE[dtype], 2 * TOLERANCE[dtype] * typical)
        assert_unbiased(got, wanted[key], TOLERANCE[dtype] / 4)
    return found


def trained(projections):
    return [each._replace(trained=frozenset({"weight", "bias"})) for each in projections]


@pytest.mark.parametrize(
    ("dtype", "sizes", "rank"),
    [
        (mx.float32, Sizes(3, 2, 37, 75), 3),
        (mx.bfloat16, Sizes(3, 2, 200, 136), 24),
        slow(mx.float16, SIZES, 8),
    ],
    ids=str,
)
def test_every_gradient(backend, dtype, sizes, rank):
    projections = trained(layers.random_projections(sizes, dtype, rank=rank, bias=True))
    tokens = 220 if backend == "gpu" else 70
    indices = layers.random_choices(tokens, sizes, skew=1.0).reshape(2, tokens // 2, -1)
    found = check(projections, indices, dtype, parts=("weight", "bias", *ADAPTERS))
    assert len(found) == 15


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    activation = ACTIVATIONS[name]
    projections = layers.random_projections(SIZES, mx.float32, gated=activation.gated)
    check(projections, layers.random_choices(40, SIZES), activation=activation)


@pytest.mark.parametrize("name", ["3 bits", slow("8 bits"), slow("mxfp4"), "nvfp4"])
def test_quantized_weights(name):
    sizes = Sizes(3, 2, 192, 64)
    projections = layers.random_projections(sizes, mx.bfloat16, FORMATS[name])
    if name == "nvfp4":
        for each in projections:
            each.arrays["global_scale"] = mx.array([0.5, 1.0, 2.0]) * 6 * 448
    check(projections, layers.random_choices(100, sizes), mx.bfloat16)


@pytest.mark.parametrize("whose", [KERNEL, BUILTIN])
@pytest.mark.parametrize("kind", [slow("plain"), "trained", "quantized"])
def test_on_either_route(programs, whose, kind):
    dtype, quantization = mx.float32, None
    if kind == "quantized":
        dtype, quantization = mx.bfloat16, Quantization(32, 4, "affine")
    projections = layers.random_projections(SIZES, dtype, quantization, 8 * (kind != "plain"))
    projections = trained(projections) if kind == "trained" else projections
    parts = ("weight", *ADAPTERS) if kind == "trained" else ADAPTERS
    with routed_to(whose):
        check(projections, layers.random_choices(70, SIZES), dtype, parts=parts)
    reads_weights = any(
        each.name == "experts_activate"
        and "Other" in each.definitions
        and "PRECISE = 0" in each.definitions
        for each in programs
    )
    assert reads_weights == (whose == KERNEL)


@pytest.mark.parametrize(("whose", "dropping"), [(KERNEL, (0, 1, 2)), (BUILTIN, (1, 2))])
def test_dropout(whose, dropping):
    projections = layers.random_projections(SIZES, mx.float32, rank=8, bias=True)
    for k in dropping:
        projections[k].arrays["kept"] = coins((30, 2, projections[k].weight.shape[1]), seed=k)
    with routed_to(whose):
        check(projections, layers.random_choices(30, SIZES), parts=("bias", *ADAPTERS))


def test_the_definition_agrees_with_the_kernels():
    """The layer is linear in its scores, and a JVP comes from the definition."""
    projections = layers.random_projections(SIZES, mx.float32, rank=8, bias=True)
    projections[1].arrays["kept"] = coins((9, 2, SIZES.width))
    x, indices, scores = normal((9, SIZES.width)), layers.random_choices(9, SIZES), normal((9, 2))
    outputs = mx.jvp(lambda s: layers.ours(x, indices, s, projections), [scores], [scores])
    assert_sums_close(outputs[1][0], outputs[0][0], 1e-4)


def test_frozen_weights_get_their_gradients_all_the_same():
    projections = layers.random_projections(SIZES, mx.float32, rank=8, bias=True)
    check(projections, layers.random_choices(20, SIZES), parts=("weight", "bias"))


@pytest.mark.parametrize("without", [0, 1])
def test_only_some_projections_have_adapters(without):
    projections = layers.random_projections(SIZES, mx.float32, rank=8)
    for name in ADAPTERS:
        del projections[without].arrays[name], projections[2].arrays[name]
    check(projections, layers.random_choices(30, SIZES))


@pytest.mark.parametrize("scores", [None, normal((30, 2))], ids=["none", "float32"])
def test_other_scores(scores):
    projections = layers.random_projections(SIZES, mx.bfloat16, bias=True)
    check(projections, layers.random_choices(30, SIZES), mx.bfloat16, scores=scores)


def test_experts_without_a_token_in_memory_that_held_nan():
    projections = trained(layers.random_projections(SIZES, mx.float32, rank=8))
    mx.eval([mx.full((1 << n,), mx.nan) + 0 for n in range(6, 18) for _ in range(8)])
    found = check(projections, mx.array([[0, 2], [2, 0]] * 9), parts=("weight", *ADAPTERS))
    for key in found.keys() - {"out", "x", "scores"}:
        assert not found[key][1::2].any()


@pytest.mark.parametrize(
    "indices",
    [[[1, 1], [3, 0], [2, 2]], [[3, 3]] * 150, [[0]]],
    ids=["one expert twice", "all to one", "one slot"],
)
def test_hard_routings(indices):
    check(layers.random_projections(SIZES, mx.float32, rank=8), mx.array(indices, mx.uint32))


def test_32802_rows_and_more_experts_than_lanes(backend):
    """The emulator would take a minute over so many rows."""
    sizes = Sizes(40, 7, 8, 8)
    indices = layers.random_choices(4686 if backend == "gpu" else 300, sizes, skew=2.0)
    check(layers.random_projections(sizes, mx.float32), indices)


@pytest.mark.slow  # The emulator itself repeats each launch.
def test_results_repeat_bit_for_bit(backend):
    projections = layers.random_projections(SIZES, mx.float16, rank=8)
    indices = layers.random_choices(300 if backend == "gpu" else 70, SIZES)
    first, second = (run(projections, indices, mx.float16)[0] for _ in range(2))
    assert all(mx.array_equal(first[key], second[key]) for key in first)


def test_an_expert_that_does_not_exist_counts_as_the_last():
    projections = layers.random_projections(SIZES, mx.float32)
    wrong, last = (run(projections, mx.array(i), mx.float32)[0] for i in ([[-1, 9]], [[3, 3]]))
    assert mx.array_equal(wrong["out"], last["out"])


@pytest.mark.parametrize("whose", [KERNEL, BUILTIN])
def test_a_large_activation_with_a_large_score_stays_finite_in_float16(whose):
    """One hidden activation is near 9,000, and the routing factor is 16."""
    projections = layers.random_projections(SIZES, mx.float16)
    indices, scores = layers.random_choices(40, SIZES), mx.full((40, 2), 16, mx.float16)
    gate, up, down = projections
    for each in (gate, up):
        each.arrays["bias"] = mx.zeros((SIZES.experts, SIZES.hidden), mx.float16).at[:, 0].add(95)
    down.arrays["weight"] /= 16
    with routed_to(whose):
        found, arguments = run(projections, indices, mx.float16, parts=(), scores=scores)
    assert_sums_close(found["out"], oracle.experts(*arguments)["out"], 2**-8)


@pytest.mark.verifies
@pytest.mark.parametrize("activation", [Activation("relu"), ACTIVATIONS["gpt-oss"]])
def test_verification_accepts_a_derivative_that_jumps(activation):
    """In bfloat16, rounding puts some of the gates on the other side of a jump."""
    projections = layers.random_projections(Sizes(4, 2, 64, 64), mx.bfloat16, rank=8)
    verified(run)(projections, mx.zeros((16, 2), mx.uint32), mx.bfloat16, activation)
    assert set(kernels._verdicts.values()) == {True}
