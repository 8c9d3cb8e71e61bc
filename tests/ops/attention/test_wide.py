"""Heads that are taken in slices, calls that are launched in parts, and Metal's limits."""

import itertools
import math

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.ops.attention import launch_configs as configs
from mlx_ops.ops.attention import slicing
from mlx_ops.ops.attention.launches import Launches
from mlx_ops.runtime import matrix
from mlx_ops.runtime.matrix import SIMDGROUP_MATRIX
from tests.helpers import FLOATS, coins, normal, slow
from tests.ops.attention import test_quantized, test_unseen
from tests.ops.attention.checking import check, documents, qkv
from tests.ops.attention.test_attention import MASKS

pytestmark = [pytest.mark.usefixtures("own_kernels"), pytest.mark.kernels]


def every_option(kind, queries, dtype=mx.float16, size=16):
    ids = [documents(50, 3, 80, queries - 94, ids=[4, -1, 2, 4]), documents(100, queries - 61)]
    check(
        qkv(queries, queries + 39, size=size, dtype=dtype),
        mask=MASKS[kind](queries, queries + 39, dtype),
        softcap=2.0,
        sinks=normal((4,), std=1.0),
        window_size=45,
        segments=mx.stack(ids).astype(mx.int32),
        return_logsumexp=True,
    )


@pytest.mark.parametrize(
    ("size", "value_size", "dtype"),
    [
        (512, 512, mx.bfloat16),
        (576, 512, mx.float16),
        (320, 264, mx.float32),
        (257, 3, mx.bfloat16),
    ],
)
def test_wide_heads(backend, programs, size, value_size, dtype):
    length = 300 if backend == "gpu" else 19
    check(qkv(length, length + 3, 2, 1, size, dtype, 1, value_size), mask="causal")
    assert "attention_sliced_scores" in [each.name for each in programs]


@pytest.mark.parametrize("kind", [slow("causal"), "added"])
def test_every_option_in_slices(backend, sliced, kind):
    every_option(kind, 301 if backend == "gpu" else 101)


@pytest.mark.parametrize(("queries", "keys"), [(75, 9), slow(140, 140), (2, 1100)])
@pytest.mark.parametrize("mask", [None, "causal"])
def test_lengths_in_slices(backend, sliced, queries, keys, mask):
    check(qkv(queries, keys, 2, 1, dtype=mx.float16, batch=1), mask=mask)


@pytest.mark.parametrize("case", [slow("padding"), "a bool mask", "an earlier document"])
def test_nan_that_is_not_seen_in_slices(backend, sliced, case):
    test_unseen.test_results_and_gradients(None, case)


@pytest.mark.parametrize(("queries", "bits", "size"), [(1, 4, 512), (40, 8, 320)])
def test_a_wide_quantized_cache(backend, queries, bits, size):
    arrays = qkv(queries, 600 if backend == "gpu" else 50, 2, 1, size, mx.float16, 1)
    test_quantized.check(arrays, bits, 64, mask=coins((queries, arrays[1].shape[2] - 5)))


@pytest.mark.gpu
@pytest.mark.skipif(not mx.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_the_units_of_cards_before_hopper(backend, monkeypatch):
    monkeypatch.setattr(matrix, "units_for", lambda *_: matrix.MMA)
    check(qkv(150, 153, 2, 1, 512, mx.bfloat16, 1), mask="causal")


@pytest.mark.parametrize("kind", ["causal", slow("bool")])
def test_every_option_in_regions(backend, in_regions, programs, kind):
    every_option(kind, 101)
    names = [each.name for each in programs]
    assert (names.count("attention_queries"), names.count("attention_keys_and_values")) == (3, 3)


@pytest.mark.parametrize("size", [128, 512])
def test_no_launch_on_a_mac_grows_with_the_length(mac, monkeypatch, size):
    scores, run = [], Launches.run

    def noting(launches, kernel, a, part, *others, **options):
        scores.append(math.prod(part.lengths))
        return run(launches, kernel, a, part, *others, **options)

    monkeypatch.setattr(Launches, "run", noting)
    q = mx.zeros((1, 8, 65536, size), mx.bfloat16)
    mx.vjp(lambda q: mlx_ops.attention(q, q, q, scale=1.0, softcap=9.0), [q], [q])
    assert max(scores) * 8 * 2 * size <= configs.MAX_PRODUCTS["metal"]


def test_metals_fragments_fit_its_registers_at_every_width():
    units, widths = SIMDGROUP_MATRIX, (*matrix.WIDTHS, 320, 512, 576)
    for key, value, dtype in itertools.product(widths, widths[:-1], FLOATS):
        sizes = key, value
        whole = [*configs.backward_passes(units, sizes, dtype.size)]
        whole += [
            k
            for k in (*configs.FORWARD, "mask")
            if configs.takes_whole_heads(units, (k,), sizes, dtype.size)
        ]
        for kernel in whole:
            tiling = configs.default_tiling(units, kernel, sizes, dtype.size)
            assert configs.live_words(kernel, tiling, sizes, dtype.size) < 96
        for kernel in (*slicing.FORWARD, "sliced_scores", *slicing.PRODUCTS):
            config = slicing.slicing_for(units, kernel)
            assert slicing.live_words(kernel, config, sizes) < 96
            assert slicing.memory_words(units, kernel, config, sizes, dtype) <= units.memory_words


def test_the_count_of_fragments():
    """A lane holds a quarter of a row: dk and dv, k and v in halves, and two blocks of scores."""
    tiling = configs.Tiling(4, 32, 1)
    assert configs.live_words("keys_and_values", tiling, (128, 128), 2) == 2 * 32 + 2 * 16 + 2 * 8
    assert configs.live_words("forward", tiling, (192, 128), 4) == 32 + 48 + 8
