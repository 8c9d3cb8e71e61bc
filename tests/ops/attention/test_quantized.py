"""quantized_attention."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families.attention.oracle import Attention
from mlx_ops.families.oracle import numpy_options
from mlx_ops.measure.accuracy import exact
from mlx_ops.measure.timing import peak_bytes
from mlx_ops.ops.attention import launch_configs
from tests.helpers import FLOATS, assert_close, assert_sums_close, coins, normal
from tests.ops.attention.checking import assert_sum_close, qkv


def codes_of(triple, bits):
    """The integers in the words of a triple, read bit by bit."""
    stream = np.unpackbits(np.array(mx.contiguous(triple[0])).view(np.uint8), -1, bitorder="little")
    return stream.reshape(*stream.shape[:3], -1, bits) @ (1 << np.arange(bits))


def dequantized(triple, bits, group_size):
    """The cache's values in float64, after rounding to its type."""
    scales, biases = (np.repeat(exact(array), group_size, -1) for array in triple[1:])
    values = mx.array((codes_of(triple, bits) * scales + biases).astype(np.float32))
    return exact(values.astype(triple[1].dtype))


def cached(array, bits, group_size):
    """The triple of all but the last 5 positions, as views into a longer cache."""
    return [part[:, :, :-5] for part in mx.quantize(array, group_size, bits)]


def check(arrays, bits=4, group_size=32, view=lambda part: part, **options):
    q, *cache = arrays
    k, v = ([view(part) for part in cached(array, bits, group_size)] for array in cache)
    options = {"scale": q.shape[3] ** -0.5} | options
    got = mlx_ops.quantized_attention(q, k, v, bits=bits, group_size=group_size, **options)
    plain = [dequantized(triple, bits, group_size) for triple in (k, v)]
    assert got.dtype == q.dtype
    assert_sum_close(got, Attention(exact(q), *plain, **numpy_options(options)).output, q.dtype)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_the_oracle_reads_codes_as_mlx_does(bits):
    triple = mx.quantize(normal((1, 1, 3, 128)), 64, bits)
    assert_close(mx.dequantize(*triple, 64, bits), dequantized(triple, bits, 64), atol=1e-5)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(("group_size", "queries"), [(32, 1), (64, 40), (128, 2)])
def test_bits_and_groups(backend, bits, group_size, queries):
    check(qkv(queries, 80, 2, 1, 128, mx.float16, 1), bits, group_size, mask="causal")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(96, 32), (160, 256), (288, 64)])
def test_types_and_head_sizes(backend, dtype, size, value_size):
    check(qkv(3, 50, 4, 2, size, dtype, 2, value_size))


@pytest.mark.parametrize(("queries", "keys"), [(1, 2400), (70, 150)])
@pytest.mark.parametrize("kind", ["causal", "bool", "added"])
def test_every_option_at_once(backend, queries, keys, kind):
    masks = {"bool": coins((queries, keys)), "added": normal((2, 1, keys), std=1.0)}
    arrays = qkv(queries, keys + 5, 2, 1, 32, mx.float16, 1)
    options = {"softcap": 2.0, "sinks": normal((2,)), "window_size": keys - 60}
    check(arrays, mask=masks.get(kind, kind), **options)


@pytest.mark.kernels
@pytest.mark.parametrize(("bits", "value_size"), [(4, 32), (3, 160), (8, 32)])
def test_two_stages(backend, programs, monkeypatch, bits, value_size):
    """Metal's own tilings have one, so this is how the emulator sees the staggered loads."""
    monkeypatch.setattr(launch_configs, "default_tiling", lambda *_: launch_configs.Tiling(8, 16))
    check(qkv(70, 130, 2, 1, 32, mx.float16, 1, value_size), bits, mask="causal", window_size=50)
    assert all("STAGES = 2" in program.definitions for program in programs)


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "size"), [(4, 128), (8, 128), (4, 256)])
def test_many_tiles_and_blocks(backend, bits, size):
    check(qkv(300, 900, 4, 2, size, mx.bfloat16, 1), bits, 64, mask="causal")


@pytest.mark.parametrize(
    "view",
    [
        lambda part: mx.contiguous(part.swapaxes(2, 3)).swapaxes(2, 3),
        lambda part: mx.concatenate([part[..., :1], part], -1)[..., 1:],
        lambda part: part[::-1, ::-1, ::-1],
    ],
    ids=["transposed", "odd offset", "reversed"],
)
def test_layouts(backend, view):
    check(qkv(3, 50, size=64, dtype=mx.float16), view=view)


@pytest.mark.parametrize("keys", [0, 1])
def test_a_cache_that_is_empty_or_nearly(backend, keys):
    q, k, v = qkv(1, 5 + keys, 1, 1, 32, batch=1)
    k, v = cached(k, 4, 32), cached(v, 4, 32)
    got = mlx_ops.quantized_attention(q, k, v, scale=1.0, bits=4, group_size=32)
    assert_close(got, dequantized(v, 4, 32) if keys else np.zeros(q.shape), atol=1e-6)


def test_gradients_and_vmap(backend):
    (q, k, v), sinks, g = qkv(5, 25, size=32), normal((4,)), normal((2, 4, 5, 32), seed=7)
    k, v = cached(k, 8, 32), cached(v, 8, 32)

    def ours(q, sinks, k_scales, v_biases):
        triples = [k[0], k_scales, k[2]], [*v[:2], v_biases]
        return mlx_ops.quantized_attention(q, *triples, scale=0.2, group_size=32, sinks=sinks)

    to_q, to_sinks, to_scales, to_biases = mx.vjp(ours, [q, sinks, k[1], v[2]], [g])[1]
    plain = [dequantized(triple, 8, 32) for triple in (k, v)]
    true = Attention(exact(q), *plain, scale=0.2, sinks=exact(sinks))
    wanted = true.gradients(exact(g))
    assert_sum_close(to_q, wanted["q"], mx.float32)
    assert_sum_close(to_sinks, wanted["sinks"], mx.float32)
    assert_sums_close(to_scales[..., 0], (wanted["k"].value * codes_of(k, 8)).sum(-1), 1e-4)
    assert_sums_close(to_biases[..., 0], wanted["v"].value.sum(-1))
    mapped = mx.vmap(lambda q: ours(q, sinks, k[1], v[2]))(mx.stack([-q, q]))
    assert_sum_close(mapped[1], true.output, mx.float32)


@pytest.mark.kernels
def test_a_growing_cache_compiles_nothing(backend, programs):
    def step(keys):
        check(qkv(1, keys, 2, 1, 32, mx.float16, 1))
        return set(programs)

    assert step(600) == step(601) == step(900)


@pytest.mark.parametrize("keys", [40, 600])
def test_steps_of_the_same_shapes_keep_their_own_arrays_and_options(backend, keys):
    q, k, v = qkv(1, keys, 2, 1, 32, mx.float16, 1)
    for options in ({}, {"scale": 0.5}, {"softcap": 0.5}, {"window_size": 9}):
        check([q, k, v], **options), check([-q, v, k], **options)
    mixed = q.astype(mx.float32), cached(k, 4, 32), cached(v, 4, 32)
    results = [mlx_ops.quantized_attention(*mixed, scale=0.1, bits=4, group_size=32) for _ in "12"]
    assert results[1].dtype == mx.float32
    assert mx.array_equal(*results)


@pytest.mark.gpu
def test_the_cache_is_read_in_place(backend):
    q, k, v = (mx.random.normal((1, 4, n, 128), mx.float16) for n in (512, 65541, 65541))
    k, v = cached(k, 4, 64), cached(v, 4, 64)

    def call(q, k, v):
        return mlx_ops.quantized_attention(q, k, v, scale=0.1, bits=4, mask="causal")

    assert peak_bytes(call, [q[:, :, :1], k, v]) < k[1].nbytes
    assert peak_bytes(call, [q, k, v]) < 2 * k[0].nbytes


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 8}, ValueError, r"k does not match bits=8: 8 words hold the 64 [a-z ]*\.$"),
        ({"group_size": 32}, ValueError, "k does not match group_size=32: 1 scales"),
        ({"bits": 2, "group_size": 32}, ValueError, "bits=2.*nor group_size=32"),
        ({"v": mx.quantize(mx.ones((1, 1, 6, 64)), 64, 8)}, ValueError, "v does not match bits=4"),
        ({"bits": 7}, ValueError, "bits must be one of"),
        ({"group_size": 16}, ValueError, "group_size must be one of"),
        ({"k": mx.ones((1, 1, 6, 64))}, TypeError, "k must be the codes, scales and biases"),
        ({"k": [mx.ones((1, 1, 6, 8))] * 3}, TypeError, "k must be .* got types"),
        ({"k": [mx.ones((1, 1, 6, 8))] * 2 + [None]}, TypeError, "None for the biases"),
        ({"v": mx.quantize(mx.ones((6, 64)))}, ValueError, "v must be .* four axes"),
        ({"v": mx.quantize(mx.ones((1, 1, 7, 64)))}, ValueError, "same batch, heads and length"),
        ({"q": mx.array(1.0)}, ValueError, "must have shape"),
        ({"window_size": 0}, ValueError, "window_size"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    triple = mx.quantize(mx.ones((1, 1, 6, 64)), 64, 4)
    usual = {"q": mx.ones((1, 2, 1, 64)), "k": triple, "v": triple, "scale": 1.0, "bits": 4}
    with pytest.raises(error, match=rf"^\[quantized_attention\] .*{message}"):
        mlx_ops.quantized_attention(**usual | change)
