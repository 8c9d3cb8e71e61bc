"""emulate_metal, and the features that it has for other people's kernels."""

import shutil
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.measure.accuracy import exact
from mlx_ops.runtime.internals.transforms import compile_is_enabled
from mlx_ops.testing import CompileError, KernelFault, emulate_metal
from mlx_ops.testing.emulator import Emulator, compiler
from tests.helpers import assert_close, normal, pull

pytestmark = pytest.mark.usefixtures("emulator")

X = np.random.default_rng(0).integers(1, 50, 64).astype(np.int32)
GROUPS, LANE = X.reshape(2, 32), np.arange(32)


def run(body, x=X, dtype=None, size=None, group=64, init_value=None, **definition):
    x = mx.array(x)
    with emulate_metal():
        source = "const uint i = thread_position_in_grid.x;\n" + body
        return mx.fast.metal_kernel("theirs", ["x"], ["out"], source, **definition)(
            inputs=[x],
            output_shapes=[(size or x.size,)],
            output_dtypes=[dtype or x.dtype],
            grid=(x.size, 1, 1),
            threadgroup=(group, 1, 1),
            init_value=init_value,
        )[0]


def spread(values):
    return np.repeat(values, 32).reshape(2, 32)


SIMD = {
    "simd_sum(v)": spread(GROUPS.sum(1)),
    "simd_min(v)": spread(GROUPS.min(1)),
    "simd_max(v)": spread(GROUPS.max(1)),
    "simd_xor(v)": spread(np.bitwise_xor.reduce(GROUPS, 1)),
    "simd_product(v > 45 ? 2 : 1)": spread(2 ** (GROUPS > 45).sum(1)),
    "simd_prefix_inclusive_sum(v)": GROUPS.cumsum(1),
    "simd_prefix_exclusive_sum(v)": GROUPS.cumsum(1) - GROUPS,
    "simd_broadcast(v, 5)": spread(GROUPS[:, 5]),
    "simd_broadcast_first(v)": spread(GROUPS[:, 0]),
    "simd_shuffle_down(v, 3)": GROUPS[:, np.where(LANE < 29, LANE + 3, LANE)],
    "simd_shuffle_up(v, 3)": GROUPS[:, np.where(LANE >= 3, LANE - 3, LANE)],
    "simd_shuffle_rotate_up(v, 3)": np.roll(GROUPS, 3, 1),
    "simd_shuffle_and_fill_down(v, -v, 3)": np.c_[GROUPS[:, 3:], -GROUPS[:, :3]],
    "simd_shuffle_and_fill_up(v, -v, 3)": np.c_[-GROUPS[:, -3:], GROUPS[:, :-3]],
    "popcount(ulong(simd_ballot(v > 25)))": spread((GROUPS > 25).sum(1)),
    "simd_any(i == 3) + 2 * simd_all(i > 3) + 4 * simd_is_first()": spread([1, 2])
    + 4 * (LANE == 0),
    "simd_shuffle_xor(half(v), 1) + float(simd_sum(bfloat(1.0f)))": GROUPS[:, LANE ^ 1] + 32,
    "simd_sum(int2(v, 1)).y + threads_per_simdgroup * simdgroups_per_threadgroup": spread([96, 96]),
}


def test_the_simd_group_functions():
    lines = [f"out[{k} * 64 + i] = int({call});" for k, call in enumerate(SIMD)]
    got = np.array(run("const int v = x[i];\n" + "\n".join(lines), size=64 * len(SIMD)))
    for (call, want), have in zip(SIMD.items(), got.reshape(-1, 2, 32), strict=True):
        assert have.tolist() == want.tolist(), call


def test_lanes_that_have_returned_are_left_out():
    got = run("if (i >= 40) return;\nout[i] = simd_sum(x[i]);", init_value=-1)
    assert got.tolist() == [X[:32].sum()] * 32 + [X[32:40].sum()] * 8 + [-1] * 24


def test_atomics_in_both_kinds_of_memory():
    body = """
    threadgroup atomic_uint count;
    if (thread_index_in_threadgroup == 0) atomic_store_explicit(&count, 0, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const uint slot = atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);
    atomic_store_explicit(&out[2 + slot], x[i], memory_order_relaxed);
    atomic_fetch_max_explicit(&out[0], x[i], memory_order_relaxed);
    int seen = 0;
    while (!atomic_compare_exchange_weak_explicit(
        &out[1], &seen, seen + x[i], memory_order_relaxed, memory_order_relaxed)) {}
    """
    largest, total, *slots = run(body, size=66, init_value=7, atomic_outputs=True).tolist()
    assert (largest, total, sorted(slots)) == (X.max(), X.sum() + 7, sorted(X))


def test_matrices_are_loaded_multiplied_and_stored():
    body = """
    simdgroup_float8x8 a, b, c(2.0f);
    simdgroup_load(a, x, 16);
    simdgroup_load(b, x, 16, ulong2(8, 0), true);
    simdgroup_multiply_accumulate(c, a, b, c);
    simdgroup_store(c, out + i / 32 * 64, 8);
    """
    x = normal((8, 16))
    want = exact(x)[:, :8] @ exact(x)[:, 8:].T + 2 * np.eye(8)
    assert_close(run(body, x, size=256, group=32).reshape(4, 8, 8), [want] * 4, atol=1e-5)


def test_vectors_half_types_and_a_thousand_threads():
    body = """
    const float4 v = float4(half2(x[i], 1), 2, metal::exp(half(0)));
    out[i] = dot(max(v, 1.5f), float4(1)) + float(metal::sqrt(bfloat(4.0f)));
    """
    assert run(body, np.arange(1024, dtype=np.float32), group=1024)[::1023].tolist() == [8.5, 1030]


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (
            "out[i] = quad_sum(x[i]);",
            CompileError,
            r"(?s)feature that the emulator lacks.*quad_sum",
        ),
        ("out[i] = i % 2 ? simd_sum(x[i]) : simd_max(x[i]);", KernelFault, "divergent branches"),
        ("out[i] = int(metal::ldexp(bfloat(1.0f), 2));", KernelFault, "lacks a function.*ldexp"),
        (
            "if (i < 9) out[i] = simd_shuffle(x[i], 20); else out[i] = 0;",
            KernelFault,
            "inactive lane",
        ),
        ("out[i] = x[int(i) - 1];", KernelFault, "out of bounds of x"),
        (
            "threadgroup int s[64]; s[i] = 0; threadgroup_barrier(mem_flags::mem_threadgroup);"
            "s[i] = x[i]; out[i] = s[63 - i];",
            KernelFault,
            "a barrier is missing",
        ),
    ],
    ids=["function", "divergence", "builtin", "inactive lane", "bounds", "barrier"],
)
def test_an_error_names_the_kernel_and_the_fault(body, error, message):
    with pytest.raises(error, match=message) as caught:
        run(body)
    assert "theirs" in str(caught.value)


def test_a_kernel_has_no_gradient_of_its_own():
    with emulate_metal():
        kernel = mx.fast.metal_kernel("twice", ["x", "k"], ["out"], "out[0] = k * x[0];")
        launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "output_dtypes": [mx.float32]}

        def twice(x):
            return kernel(inputs=[x, 2], output_shapes=[(1,)], **launch)[0].sum()

        with pytest.raises(ValueError, match="no VJP"):
            mx.grad(twice)(mx.ones(1))
    assert twice(mx.ones(1)).item() == 2


def test_it_runs_our_ops_and_puts_everything_back():
    before = mx.fast.metal_kernel
    with emulate_metal(), mlx_ops.use_backend("metal"):
        assert (mlx_ops.backend(), compile_is_enabled()) == ("metal", False)
        assert_close(mlx_ops.softmax(mx.zeros(40)), [1 / 40] * 40)
    assert (mx.fast.metal_kernel, compile_is_enabled()) == (before, True)
    with pytest.raises(ValueError, match="not available"), mlx_ops.use_backend("metal"):
        pass


def test_without_a_compiler_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(RuntimeError, match=r"apt install g\+\+"):
        Emulator(tmp_path)
    monkeypatch.setattr(compiler, "find_spec", lambda _: None)
    with pytest.raises(RuntimeError, match=r"mlx_ops\[emulator\]"):
        Emulator(tmp_path)


def test_our_attention_has_a_gradient_at_a_head_size_that_leaves_scratch_unwritten(emulator):
    q, k, v, g = (normal((1, 1, 20, 320), std=0.3, seed=seed) for seed in range(4))
    attend = partial(mlx_ops.attention, scale=0.1, mask="causal", softcap=5.0)
    with mlx_ops.use_backend("reference"):
        wanted = pull(attend, [q, k, v], g)
    with emulate_metal(), mlx_ops.use_backend("metal"):
        for got, want in zip(pull(attend, [q, k, v], g), wanted, strict=True):
            assert_close(got, want, 1e-4, 1e-6)
