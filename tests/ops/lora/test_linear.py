"""Linear layers with adapters."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families.check import LAYOUTS
from mlx_ops.families.experts.oracle import activate, slopes
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.lora import decode, linear, products
from mlx_ops.ops.lora.layer import ONLY_UPDATE, Layer
from mlx_ops.ops.matmul import factors
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.weight import Quantization
from mlx_ops.runtime import cache, launch
from tests.helpers import assert_close, assert_sums_close, normal, pull, slow

pytestmark = pytest.mark.kernels

SCALE = 2.5


def update(y, x, a, b):
    return linear.adapted({"x": x}, [(Layer(ONLY_UPDATE, SCALE), [y, a, b])])[0]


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


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, slow(mx.float16)])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [((1,), 4, 4), ((64,), 512, 8), ((2, 67), 1028, 516), ((65,), 12, 1100), ((300,), 21, 135)],
)
def test_the_result_and_its_gradients(backend, dtype, rows, inputs, outputs):
    arrays = arguments(rows, inputs, outputs, dtype=dtype)
    check(arrays, normal(arrays[0].shape, dtype, seed=2))


@pytest.mark.parametrize("rank", [1, 9, 16, slow(72), linear.MAX_RANK])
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
    monkeypatch.setattr(factors.Blocking, "_splits", True)
    arrays = arguments((71,), 136, 72, 20, mx.bfloat16)
    given = [exact(array) for array in (arrays[0], *arrays)]
    results, sizes = pull(update, arrays, arrays[0]), truth(*map(np.abs, given))
    for got, want, size in zip(results, truth(*given), sizes, strict=True):
        assert_close(got, want, atol=2**-16 * size)


def test_partial_sums_take_one_launch_unless_they_are_many(backend, programs, monkeypatch):
    arrays, g = arguments((600,), 1024, 512), normal((600, 512))
    monkeypatch.setattr(products, "gpu_cores", lambda: 64)
    for most, sums in ((products.MAX_LOADED_PARTIALS, 1), (8, 3)):
        monkeypatch.setattr(products, "MAX_LOADED_PARTIALS", most)
        cache.clear(), programs.clear()
        check(arrays, g)
        assert [each.name for each in programs].count("lora_sum_partials") == sums
        assert len(programs) == 6 + sums


def layer_arrays(inputs, outputs, dtype, seed=0, rank=8, bias=False, dora=False):
    a = {"weight": normal((outputs, inputs), dtype, 0.2, seed)}
    a |= {
        "lora_a": normal((inputs, rank), std=0.1, seed=seed),
        "lora_b": normal((rank, outputs), std=0.1, seed=seed),
    }
    return (
        a
        | ({"bias": normal((outputs,), dtype)} if bias else {})
        | ({"m": normal((outputs,))} if dora else {})
    )


def true_layer(a, x, dropped, g):
    """A layer's result, its gradients by name, and those of `x` and `dropped`."""
    a, rows = {name: exact(each) for name, each in a.items()}, [tuple(range(x.ndim - 1))] * 2
    low = SCALE * dropped @ a["lora_a"]
    y, found = x @ a["weight"].T + a.get("bias", 0) + low @ a["lora_b"], {}
    if "m" in a:
        norms = np.linalg.norm(a["weight"] + SCALE * (a["lora_a"] @ a["lora_b"]).T, axis=1)
        inverses = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
        found["m"] = (g * y).sum(rows[0]) * inverses
        y, g = y * a["m"] * inverses, g * a["m"] * inverses
    dlow = SCALE * g @ a["lora_b"].T
    found |= {"weight": np.tensordot(g, x, rows), "bias": g.sum(rows[0])}
    found |= {"lora_a": np.tensordot(dropped, dlow, rows), "lora_b": np.tensordot(low, g, rows)}
    return y, [found[name] for name in a], g @ a["weight"], dlow @ a["lora_a"].T


def check_layers(inputs, layers, tolerance, activation=None):
    def function(*arrays):
        rest = iter(arrays)
        given = {name: next(rest) for name in inputs}
        return linear.adapted(
            given, [(Layer((*a,), SCALE), [next(rest) for _ in a]) for a in layers], activation
        )

    like = next(iter(inputs.values()))
    cotangents = [
        normal((*like.shape[:-1], len(a["weight"])), like.dtype, seed=k + 7)
        for k, a in enumerate(layers)
    ]
    results, gradients = mx.vjp(
        function, [x for each in (inputs, *layers) for x in each.values()], cotangents
    )
    given = [*map(exact, inputs.values())]
    x = activate(Activation(activation), *given) if activation else given[0]
    dropped = given[1] if "dropped" in inputs else x
    found = [true_layer(a, x, dropped, exact(g)) for a, g in zip(layers, cotangents, strict=True)]
    outputs, of_layers, dx, ddropped = zip(*found, strict=True)
    of_inputs = [sum(dx), sum(ddropped)] if "dropped" in inputs else [sum(dx) + sum(ddropped)]
    if activation:
        of_inputs = [of_inputs[0] * slope for slope in slopes(Activation(activation), *given)]
    wanted = [*outputs, *of_inputs, *(each for layer in of_layers for each in layer)]
    for got, want in zip(results + gradients, wanted, strict=True):
        assert_sums_close(got, want, tolerance)


def test_layers_of_one_input_share_their_passes(backend, programs):
    layers = [layer_arrays(600, n, mx.float32, k, bias=k == 1) for k, n in enumerate((520, 24, 40))]
    check_layers({"x": normal((2, 35, 600))}, layers, 1e-5)
    kinds = [each.name.removeprefix("lora_") for each in programs]
    assert [
        *map(kinds.count, ("project_down", "project_up", "weight_gradient", "sum_partials"))
    ] == [2, 4, 4, 1]


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("silu", mx.float32, 1e-5), ("gelu_approx", mx.bfloat16, 2**-5)],
)
def test_an_activation_that_is_made_again(backend, name, dtype, tolerance):
    inputs = {
        half: normal((2, 37, 75), dtype, 1.0, seed) for seed, half in enumerate(("gate", "up"))
    }
    check_layers(inputs, [layer_arrays(75, 24, dtype)], tolerance, name)


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_whose_input_has_had_dropout(backend, dora):
    inputs = {name: normal((70, 40), seed=seed) for seed, name in enumerate(("x", "dropped"))}
    check_layers(inputs, [layer_arrays(40, 24, mx.float32, dora=dora)], 1e-5)


@pytest.mark.parametrize(
    ("dtype", "outputs", "tolerance"), [(mx.float32, 75, 1e-5), (mx.bfloat16, 136, 2**-5)]
)
def test_dora_with_a_magnitude_of_zero_and_a_row_of_zeros(backend, dtype, outputs, tolerance):
    a = layer_arrays(300, outputs, dtype, rank=20, dora=True)
    a["m"][3], a["weight"][5], a["lora_b"][:, 5] = 0, 0, 0
    with np.errstate(invalid="raise"):
        check_layers({"x": normal((2, 37, 300), dtype)}, [a], tolerance)


@pytest.mark.parametrize("dequantizes", [False, True])
def test_a_quantized_base(backend, dequantizes):
    if mlx_ops.backend() == "cuda" and not dequantizes:
        pytest.skip("MLX takes minutes to compile its product")
    a, x, g = layer_arrays(64, 32, mx.float32), normal((70, 64)), normal((70, 32))
    codes = mx.quantize(a["weight"], 32, 4)
    layer = Layer(
        ("weight", "scales", "biases", "lora_a", "lora_b"),
        SCALE,
        Quantization(32, 4, "affine"),
        dequantizes,
    )
    got = pull(
        lambda x, *own: linear.adapted({"x": x}, [(layer, [*codes, *own])])[0],
        [x, a["lora_a"], a["lora_b"]],
        g,
    )
    y, (_, *own), dx, more = true_layer(
        a | {"weight": mx.dequantize(*codes, 32, 4)}, exact(x), exact(x), exact(g)
    )
    for each, want in zip(got, (y, dx + more, *own), strict=True):
        assert_sums_close(each, want)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "rank", "dtype", "launches"),
    [
        ((1, 1), 2048, 1030, 8, mx.bfloat16, 1),
        ((3,), 1025, 5, 4, mx.float32, 1),
        ((2, 2), 7, 2100, 12, mx.float16, 1),
        ((1,), 70, 24, 128, mx.bfloat16, 1),
        ((1,), 600, 24, 6, mx.bfloat16, 2),
    ],
)
def test_decoding(backend, programs, rows, inputs, outputs, rank, dtype, launches):
    y, x, a, b = arguments(rows, inputs, outputs, rank, dtype)
    for down in (a, a.astype(dtype)):
        given = [exact(array) for array in (y, y, x, down, b)]
        (got,) = decode.update(x, y, down, b, SCALE)
        assert_product(got, truth(*given)[0], truth(*map(np.abs, given))[0], dtype)
    assert len(programs) == 2 * launches


def test_what_the_kernels_do_not_take(backend):
    y, x, a, b = arguments()
    for own, *arrays in [
        arguments(rank=linear.MAX_RANK + 1),
        arguments(rows=(0,)),
        (y, x.astype(mx.int32), a, b),
        (y[0], x[0], a, b),
        (y, x, a[:20], b),
        (y.astype(mx.float16), x, a, b),
    ]:
        assert decode.update(arrays[0], own, *arrays[1:], SCALE) == []
