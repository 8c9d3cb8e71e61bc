"""Calls that `attention` hands to MLX's own fused kernel."""

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.ops.attention import builtin
from mlx_ops.testing.attention_oracle import Attention
from mlx_ops.testing.oracle import exact, numpy_options
from tests.helpers import normal
from tests.ops.attention.checking import assert_sum_close, check, qkv


@pytest.fixture
def handed_over(backend, monkeypatch):
    """The lengths of the calls that MLX's fused kernel accepts.

    In the emulator it accepts all. As on a Mac with few queries, it then refuses the gradient.
    """
    lengths, fused = [], mx.fast.scaled_dot_product_attention

    def refuse(*_):
        raise ValueError("no fused backward")

    def as_on_metal(*arrays, force_fused, sinks, **options):
        def in_float32(*arrays):
            wide = [array.astype(mx.float32) for array in arrays]
            return fused(*wide, sinks=sinks, **options).astype(arrays[0].dtype)

        call = mx.custom_function(in_float32)
        call.vjp(refuse)
        return call(*arrays)

    def recording(q, k, v, **options):
        output = (as_on_metal if backend == "emulator" else fused)(q, k, v, **options)
        lengths.append(q.shape[2])
        return output

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", recording)
    return lengths


@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (9, 70), (128, 128), (70, 150), (70, 30)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": "causal"},
        {"mask": "causal", "sinks": normal((2,), mx.float16)},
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
    assert handed_over
    handed_over.clear()
    mlx_ops.attention(*arrays, scale=0.1, mask="causal", softcap=9.0)
    mlx_ops.attention(*arrays, scale=0.1, mask="causal", sinks=mx.ones(2))
    assert not handed_over


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "keys", "mask", "padded"),
    [(200, 200, "causal", [256]), (200, 328, "causal", [256]), (200, 200, None, [])],
)
def test_ragged_lengths_are_padded_for_cudnn(handed_over, monkeypatch, queries, keys, mask, padded):
    if mlx_ops.backend() != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    monkeypatch.setattr(builtin, "LEAST_PADDED_LENGTH", 200)
    check(qkv(queries, keys, 2, 1, 64, mx.float16, 1), mask=mask)
    assert handed_over == padded


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "lengths"), [(512, []), (513, [640])])
def test_short_windows_train_on_our_kernels(handed_over, window, lengths):
    if mlx_ops.backend() != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    check(qkv(640, 640, 2, 1, 64, mx.float16, 1), mask="causal", window_size=window)
    assert handed_over == lengths


def test_the_window_is_that_of_mlx(backend):
    arrays = qkv(9, 20)
    for mask in (None, "causal"):
        options = {"scale": 0.3, "window_size": 4, "mask": mask}
        theirs = mx.fast.scaled_dot_product_attention(*arrays, **options, stream=mx.cpu)
        assert_sum_close(theirs, Attention(*map(exact, arrays), **options).output, mx.float32)
        check(arrays, **options)
