"""Calls that `attention` hands to MLX's own fused kernel."""

from functools import partial

import mlx.core as mx
import pytest
from scipy.special import softmax

import mlx_ops
from mlx_ops.families.attention.oracle import Attention
from mlx_ops.families.oracle import numpy_options
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.attention import attention, builtin
from tests.helpers import assert_sums_close, normal
from tests.ops.attention.checking import assert_sum_close, check, qkv


@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 70), (8, 70), (9, 70), (128, 128), (70, 150), (70, 30)]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": "causal"},
        {"mask": "causal", "sinks": normal((2,), mx.float16)},
        {"mask": mx.array([False, True]).reshape(2, 1, 1)},
        {"window_size": 12},
        {"window_size": 1},
        {"window_size": 12, "mask": "causal"},
    ],
    ids=lambda options: " ".join(options),
)
def test_results_are_right_whichever_kernel_runs(handed_over, queries, keys, options):
    arrays = qkv(queries, keys, 2, 1, 64, mx.float16, 1)
    check(arrays, **options)
    want = Attention(*map(exact, arrays), scale=0.1, **numpy_options(options))
    got = mlx_ops.attention(*arrays, scale=0.1, force_fused=True, **options)
    assert_sum_close(got, want.output, mx.float16)


@pytest.mark.kernels
def test_a_plain_forward_pass_is_handed_over(handed_over):
    arrays = qkv(128, 128, 2, 1, 64, mx.float16, 1)
    mlx_ops.attention(*arrays, scale=0.1, mask="causal")
    assert 128 in handed_over
    handed_over.clear()
    mlx_ops.attention(*arrays, scale=0.1, mask="causal", softcap=9.0)
    mlx_ops.attention(*arrays, scale=0.1, mask="causal", sinks=mx.ones(2))
    assert 128 not in handed_over


@pytest.mark.gpu
def test_ragged_lengths_train_on_our_kernels(handed_over):
    if mlx_ops.backend() != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    check(qkv(200, 200, 2, 1, 64, mx.float16, 1), mask="causal")
    assert set(handed_over) <= {builtin.CUDNN_MULTIPLE}


@pytest.mark.gpu
def test_a_ragged_call_that_is_only_compiled_is_handed_over(handed_over):
    if mlx_ops.backend() != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    arrays, g = qkv(200, 200, 2, 1, 64, mx.float16, 1), normal((1, 2, 200, 64), mx.float16)
    true = Attention(*map(exact, arrays), scale=0.1, mask="causal")
    attend = mx.compile(lambda *a: mlx_ops.attention(*a, scale=0.1, mask="causal"))
    assert_sum_close(attend(*arrays), true.output, mx.float16)
    assert handed_over[-1] == 200
    for name, got in zip("qkv", mx.vjp(attend, list(arrays), [g])[1], strict=True):
        assert_sum_close(got, true.gradients(exact(g))[name], mx.float16)


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "lengths"), [(512, []), (513, [640])])
def test_short_windows_train_on_our_kernels(handed_over, window, lengths):
    if mlx_ops.backend() != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    check(qkv(640, 640, 2, 1, 64, mx.float16, 1), mask="causal", window_size=window)
    assert sorted(set(handed_over)) == lengths


# Each makes a view of shape (2, heads, 128, 64), at which MLX has kernels for both passes.
LAYOUTS = {
    "as a model has them": lambda make, heads: make((2, 128, heads, 64)).swapaxes(1, 2),
    "transposed": lambda make, heads: make((2, heads, 64, 128)).swapaxes(2, 3),
    "strided": lambda make, heads: make((2, heads, 128, 128))[..., ::2],
    "reversed": lambda make, heads: make((2, heads, 128, 64))[::-1, ::-1, ::-1],
    "rows of odd length": lambda make, heads: make((2, heads, 128, 67))[..., :64],
    "one batch": lambda make, heads: mx.broadcast_to(make((heads, 128, 64)), (2, heads, 128, 64)),
    # cuDNN rounds each query head's share of a gradient. Equal rows make those shares far larger
    # than their terms, so here no head is shared.
    "one row": lambda make, _: mx.broadcast_to(make((2, 4, 1, 64)), (2, 4, 128, 64)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_can_be_handed_over(handed_over, layout, monkeypatch):
    *arrays, cotangent = (
        LAYOUTS[layout](lambda shape, seed=seed: normal(shape, mx.float16, 0.5, seed), heads)
        for seed, heads in enumerate((4, 2, 2, 4))
    )
    for queries in (128, 1):
        q, k, v = arrays[0][:, :, :queries], *arrays[1:]
        want = Attention(*map(exact, (q, k, v)), scale=0.1, mask="causal").output
        assert_sum_close(mlx_ops.attention(q, k, v, scale=0.1, mask="causal"), want, mx.float16)
    for adjacent in (True, False):
        handed_over.clear()
        monkeypatch.setattr(mlx_ops, "attention", partial(attention.in_a_model, training=adjacent))
        check(arrays, cotangent, mask="causal")
        assert handed_over[-1] == 128


def test_the_window_is_that_of_mlx(backend):
    arrays = qkv(9, 20)
    for mask in (None, "causal"):
        options = {"scale": 0.3, "window_size": 4, "mask": mask}
        theirs = mx.fast.scaled_dot_product_attention(*arrays, **options, stream=mx.cpu)
        assert_sum_close(theirs, Attention(*map(exact, arrays), **options).output, mx.float32)
        check(arrays, **options)


def test_it_can_take_the_place_of_mlxs_own(backend, monkeypatch):
    """MLX takes a scale that is an array, and adds a mask of integers."""
    q, k, v = (normal((1, 2, 20, 64), std=1.0, seed=seed) for seed in range(3))
    mask = normal((20, 20)).astype(mx.int32)
    scores = exact(q) @ exact(k).swapaxes(2, 3) / 8
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", mlx_ops.attention)
    for given, added in ((mask, exact(mask)), (None, 0)):
        got = mx.fast.scaled_dot_product_attention(q, k, v, scale=1 / mx.sqrt(64), mask=given)
        assert_sums_close(got, softmax(scores + added, -1) @ exact(v), 1e-4)
