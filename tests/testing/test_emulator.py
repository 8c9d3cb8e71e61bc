"""Plants faults in small kernels, and sees each caught."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_ops.testing.emulator import CompileError, KernelFault

SUM = """
threadgroup float slots[2];
const uint i = thread_position_in_threadgroup.x;
float total = x[i];
for (ushort apart = 1; apart < 32; apart *= 2) total += simd_shuffle_xor(total, apart);
if (i % 32 == 0) slots[i / 32] = total;
threadgroup_barrier(mem_flags::mem_threadgroup);
out[i] = slots[0] + slots[1];
"""
EACH = "const uint i = thread_position_in_grid.x;\n"


@pytest.fixture
def run(emulator):
    def run(body, x=None, dtype=mx.float32, group=64, template=(), **definition):
        x = mx.arange(64.0) if x is None else x
        kernel = emulator.metal_kernel(
            name="planted", input_names=["x"], output_names=["out"], source=body, **definition
        )
        launch = {"grid": (x.size, 1, 1), "threadgroup": (group, 1, 1), "template": list(template)}
        return kernel(inputs=[x], output_shapes=[x.shape], output_dtypes=[dtype], **launch)[0]

    return run


def test_a_sound_reduction_runs(run):
    assert run(SUM).tolist() == [2016] * 64


def test_templates_and_partial_threadgroups(run):
    body = EACH + "out[i] = T(x[i] * N + threads_per_threadgroup.x);"
    result = run(
        body, mx.arange(10.0), mx.bfloat16, group=8, template=[("T", mx.bfloat16), ("N", 2)]
    )
    assert result.tolist() == [8, 10, 12, 14, 16, 18, 20, 22, 18, 20]


def test_strides_arrive_as_they_are(run):
    body = EACH + "out[i] = x[long(i) * x_strides[0]] + 100 * x_strides[0];"
    result = run(body, mx.arange(20.0)[::-2], ensure_row_contiguous=False)
    assert result.tolist() == list(np.arange(20)[::-2] - 200)


def test_a_zero_dimensional_input_is_a_reference(run):
    assert run("out[0] = x + 1;", mx.array(2.0)).item() == 3
    with pytest.raises(CompileError, match="subscripted value"):
        run("out[0] = x[0];", mx.array(2.0))


def test_fast_tanh_overflows(run):
    x = mx.full((8,), 46.0)
    assert mx.isnan(run(EACH + "out[i] = tanh(x[i]);", x)).all()
    assert run(EACH + "out[i] = precise::tanh(x[i]);", x).tolist() == [1] * 8


RUN_FAULTS = {
    "missing barrier": (
        SUM.replace("threadgroup_barrier(mem_flags::mem_threadgroup);", ""),
        "missing barrier",
    ),
    "unwritten slot behind max": (
        "threadgroup float slots[2];\n" + EACH + "out[i] = fmax(x[i], slots[1]);",
        "uninitialised",
    ),
    "unwritten output": (EACH + "if (i > 0) out[i] = x[i];", "part of out is uninitialised"),
    "racing writes": (EACH + "out[i] = 0; out[0] = x[i];", "order of threads"),
    "read overrun": (EACH + "out[i] = x[i + 1];", "out of bounds of x"),
    "write overrun": (EACH + "out[i + 1] = x[i];", "out of bounds of out"),
    "threadgroup overrun": (
        SUM.replace("slots[i / 32]", "slots[i / 16]"),
        "out of bounds|overflow",
    ),
    "misaligned load": (
        EACH + "float4 v = *(device const float4*)(x + 1); out[i] = v.x;",
        "misaligned",
    ),
    "signed overflow": (EACH + "out[i] = int(i) * 0x7fffffff;", "signed integer overflow"),
    "divergent barrier": (
        SUM.replace("threadgroup_barrier", "if (i < 32) threadgroup_barrier"),
        "barrier",
    ),
    "divergent shuffle": (EACH + "out[i] = i % 2 ? simd_shuffle_xor(x[i], 1) : 0;", "shuffle"),
    "too much threadgroup memory": (SUM.replace("slots[2]", "slots[8193]"), "32 KB"),
}


@pytest.mark.parametrize("fault", RUN_FAULTS)
def test_fault_is_caught_running(run, fault):
    body, report = RUN_FAULTS[fault]
    with pytest.raises(KernelFault, match=report):
        run(body)


def test_an_offset_input_keeps_its_misalignment(run):
    body = EACH + "float4 v = *(device const float4*)x; out[i] = v.y;"
    assert run(body, mx.arange(65.0)[:-1])[0].item() == 1
    with pytest.raises(KernelFault, match="misaligned"):
        run(body, mx.arange(65.0)[1:])


def test_constant_does_not_cast_to_device(run):
    body = EACH + "out[i] = ((device const float*)x)[i];"
    assert run(body, mx.ones(8)).tolist() == [1] * 8
    with pytest.raises(CompileError, match="address space"):
        run(body, mx.ones(7))


def test_bfloat_needs_a_cast(run):
    assert run(EACH + "out[i] = bfloat(x[i]);", dtype=mx.bfloat16)[63].item() == 63
    with pytest.raises(CompileError, match="implicit conversion to bfloat"):
        run(EACH + "out[i] = x[i];", dtype=mx.bfloat16)


def test_the_source_must_be_ascii(run):
    with pytest.raises(CompileError, match="ASCII"):
        run(EACH + "// \N{GREEK SMALL LETTER PI}\nout[i] = 0;")


def test_threadgroup_memory_may_hold_vectors(run):
    body = EACH + "threadgroup float4 t[64]; t[i] = x[i];"
    body += "threadgroup_barrier(mem_flags::mem_threadgroup); out[i] = t[63 - i].z;"
    assert run(body).tolist() == [*range(63, -1, -1)]


def test_a_kernel_with_too_many_locals_gets_the_blame_itself(run):
    with pytest.raises(KernelFault, match="in planted, a thread has more than 256 KB of local"):
        run(EACH + "float big[75000]; big[i] = x[i]; out[i] = big[i];")
    assert run(SUM).tolist() == [2016] * 64
