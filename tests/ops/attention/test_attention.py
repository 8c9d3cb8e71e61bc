"""attention."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.ops.attention import attention as _attention
from mlx_ops.testing import oracle
from mlx_ops.testing.measure import peak_bytes
from mlx_ops.testing.oracle import exact, numpy_options
from tests.helpers import HALVES, assert_close, assert_sums_close, coins, differences, normal, pull


@pytest.fixture(params=["tiled", "whole"])
def tiling(request, monkeypatch):
    if request.param == "tiled":
        monkeypatch.setattr(_attention, "TILE_ELEMENTS", 1)
        monkeypatch.setattr(_attention, "FEW_QUERIES", 3)


def qkv(queries, keys, heads=4, kv_heads=2, features=3, dtype=mx.float32, batch=2):
    shapes = [(heads, queries, features), (kv_heads, keys, features), (kv_heads, keys, features)]
    return [normal((batch, *shape), dtype, 1.0, seed) for seed, shape in enumerate(shapes)]


MASKS = {
    "none": lambda queries, keys: None,
    "causal": lambda queries, keys: "causal",
    "bool": lambda queries, keys: coins((2, 1, queries, keys), 0.4),
    "added": lambda queries, keys: normal((queries, keys), std=1.0),
    "added row": lambda queries, keys: normal((4, 1, keys), std=1.0),
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(("queries", "keys"), [(8, 8), (7, 11), (11, 5), (1, 9)])
def test_values_and_all_gradients(backend, tiling, kind, queries, keys):
    mask = MASKS[kind](queries, keys)
    arrays = [*qkv(queries, keys), normal((4,), std=1.0)] + [mask] * kind.startswith("added")
    options = {"scale": 0.8, "softcap": 2.0}
    fixed = numpy_options({"mask": mask})["mask"]

    def ours(q, k, v, sinks, mask=mask):
        return mlx_ops.attention(q, k, v, sinks=sinks, mask=mask, **options)

    def true(q, k, v, sinks, mask=fixed):
        return oracle.attention(q, k, v, sinks, mask=mask, **options)

    g = exact(cotangent := normal(arrays[0].shape, seed=7))
    got, *gradients = pull(ours, arrays, cotangent)
    assert_sums_close(got, true(*map(exact, arrays)))
    for gradient, want in zip(
        gradients, differences(lambda *a: (true(*a) * g).sum(), arrays), strict=True
    ):
        assert_close(gradient, want, atol=1e-5)  # Its terms are of order 1.


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("softcap", [None, 50.0])
@pytest.mark.parametrize("queries", [1, 70, 150])
def test_half_types_with_and_without_the_builtin(backend, dtype, softcap, queries):
    arrays, g = (
        qkv(queries, 128, features=64, dtype=dtype, batch=1),
        normal((1, 4, queries, 64), dtype, seed=3),
    )
    options = {"scale": 0.125, "mask": "causal", "softcap": softcap}
    got, *gradients = pull(lambda *a: mlx_ops.attention(*a, **options), arrays, g)
    tolerance = 2**-6 if dtype == mx.bfloat16 else 2**-9
    assert got.dtype == dtype
    q, k, v = map(exact, arrays)
    terms = oracle.attention(q, k, np.abs(v), **options)
    assert_close(got, oracle.attention(q, k, v, **options), atol=tolerance / 2 * terms)
    with mx.stream(mx.cpu), mlx_ops.use_backend("reference"):
        wide = [a.astype(mx.float64) for a in (*arrays, g)]
        _, *wanted = pull(lambda *a: mlx_ops.attention(*a, **options), wide[:3], wide[3])
    for gradient, want in zip(gradients, wanted, strict=True):
        assert_close(gradient, want, tolerance, 2 * tolerance * exact(want).std())


@pytest.mark.kernels
@pytest.mark.parametrize("queries", [1, 8, 9, 16, 20])
def test_metal_never_differentiates_a_forced_builtin(backend, monkeypatch, queries):
    """On Metal, MLX raises in the VJP of a call with `force_fused` that it cannot fuse."""
    builtin = mx.fast.scaled_dot_product_attention

    def refuse(*_):
        raise ValueError("no fused backward")

    def as_on_metal(*arrays, force_fused, **options):
        call = mx.custom_function(lambda *arrays: builtin(*arrays, **options))
        call.vjp(refuse)
        return call(*arrays) if force_fused else builtin(*arrays, **options)

    if mlx_ops.backend() == "metal":
        monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", as_on_metal)
    (q, k, v), sinks = qkv(queries, 20, 2, 1, batch=1), normal((2,))
    got, to_q = pull(
        lambda q: mlx_ops.attention(q, k, v, scale=0.5, sinks=sinks), [q], mx.ones_like(q)
    )

    def true(q):
        return oracle.attention(q, *map(exact, (k, v, sinks)), scale=0.5)

    assert_sums_close(got, true(exact(q)))
    assert_close(to_q, differences(lambda q: true(q).sum(), [q])[0], atol=1e-5)


def test_sinks_may_be_a_numpy_array(backend):
    arrays, sinks = qkv(5, 6), np.linspace(-1, 1, 4, dtype=np.float32)
    options = {"scale": 0.8, "softcap": 2.0, "sinks": sinks}
    assert_sums_close(
        mlx_ops.attention(*arrays, **options), oracle.attention(*map(exact, arrays), **options)
    )


def test_a_query_that_sees_nothing(backend, tiling):
    mask = coins((8, 8))
    mask[2] = False
    got, *gradients = pull(
        lambda *a: mlx_ops.attention(*a, scale=1.0, mask=mask), qkv(8, 8), mx.ones((2, 4, 8, 3))
    )
    assert not got[:, :, 2].any()
    assert not gradients[0][:, :, 2].any()
    assert all(mx.isfinite(gradient).all() for gradient in gradients)


def test_float16_scores_do_not_overflow_before_scaling(backend):
    q = mx.full((1, 1, 2, 256), 20.0, mx.float16)
    assert_close(
        mlx_ops.attention(q, q, q, scale=1 / 16, mask=mx.array(True)), np.full(q.shape, 20.0)
    )


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 20, 20), (2, 0, 5), (2, 20, 0)])
@pytest.mark.parametrize("mask", [None, "causal"])
def test_empty(backend, batch, queries, keys, mask):
    q, k, v = qkv(queries, keys, batch=batch)
    assert_close(mlx_ops.attention(q, k, v, scale=1.0, mask=mask), np.zeros(q.shape))


def test_values_of_another_width(backend, tiling):
    q, k, _ = qkv(8, 9, kv_heads=1)
    v = normal((2, 1, 9, 5))
    assert_sums_close(
        mlx_ops.attention(q, k, v, scale=1.0), oracle.attention(*map(exact, (q, k, v)), scale=1.0)
    )


@pytest.mark.kernels
def test_causal_blocks_leave_out_hidden_keys(backend, monkeypatch):
    seen, softmax = [], _attention.softmax
    monkeypatch.setattr(_attention, "_LEAST_CAUSAL_BLOCK", 64)
    monkeypatch.setattr(
        _attention, "softmax", lambda *a, **k: seen.append(a[0].shape[2:]) or softmax(*a, **k)
    )
    mlx_ops.attention(*qkv(256, 256, 1, 1), scale=1.0, softcap=5.0, mask="causal")
    assert seen == [(64, 256), (64, 192), (64, 128), (64, 64)]


@pytest.mark.lazy
def test_no_array_of_all_scores_is_kept(backend, monkeypatch):
    length = 49152 if backend == "gpu" else 2048
    if backend != "gpu":
        monkeypatch.setattr(_attention, "TILE_ELEMENTS", 1 << 14)
    arrays = qkv(length, length, 2, 1, 8, batch=1)
    step = mx.grad(
        lambda *a: mlx_ops.attention(*a, scale=0.3, softcap=9.0).square().sum(), (0, 1, 2)
    )
    assert peak_bytes(step, arrays) < 2 * length * length * 4 / 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": mx.ones((4, 5, 3))}, ValueError, r"must have shape .* q \(4, 5, 3\)"),
        ({"q": mx.ones((2, 3, 5, 3))}, ValueError, "multiple"),
        ({"k": mx.ones((2, 2, 6, 4))}, ValueError, "same batch and features"),
        ({"v": mx.ones((2, 2, 7, 3))}, ValueError, "k and v"),
        ({"mask": mx.ones((5, 5))}, ValueError, r"\(5, 5\) .* \(2, 4, 5, 6\)"),
        ({"mask": "sliding"}, ValueError, "causal"),
        ({"sinks": mx.ones(2)}, ValueError, r"sinks must have shape \(4,\), got \(2,\)"),
        ({"softcap": -1}, ValueError, "softcap"),
        ({"scale": math.inf}, ValueError, "scale"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    with pytest.raises(error, match=rf"^\[attention\] .*{message}"):
        mlx_ops.attention(**dict(zip("qkv", qkv(5, 6), strict=True)) | {"scale": 1.0} | change)
