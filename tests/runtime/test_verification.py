"""Verifying a kernel takes little memory, however long the call is."""

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.measure.timing import peak_bytes
from mlx_ops.ops.attention import reference
from mlx_ops.runtime.backends import verified
from mlx_ops.runtime.internals.command_buffers import METAL_BUFFER_ELEMENTS
from mlx_ops.runtime.verification import kernels, record
from tests.ops.attention.checking import qkv


@pytest.fixture
def verifications(monkeypatch):
    """The trace and the oracle of each verification. None of them runs."""
    found = []

    def note(traced, oracle, *_):
        if not all(name.startswith("end_buffer") for name in traced.compiled_names()):
            found.append((traced, oracle))

    monkeypatch.setattr(kernels, "_find_fault", note)
    monkeypatch.setattr(record, "has_passed", lambda *_: False)
    monkeypatch.setattr(record, "add", lambda *_: None)
    kernels.forget()
    yield found
    kernels.forget()


def differentiate(q, k, v):
    attend = verified(mlx_ops.attention)
    mx.vjp(lambda q: attend(q, k, v, scale=0.25, mask="causal", softcap=9.0), [q], [q])


@pytest.mark.parametrize(
    ("batch", "heads", "length", "size"),
    [(1, 4, 65536, 192), (1, 32, 49153, 128), (1, 16, 8192, 256), (8, 8, 4096, 512)],
)
def test_long_attention_has_a_small_example(mac, verifications, batch, heads, length, size):
    q, k = (mx.zeros((batch, n, length, size), mx.bfloat16) for n in (heads, heads // 4))
    differentiate(q, k, k)
    sizes = [
        sum(array.nbytes for step in traced.steps for array in step.outputs)
        for traced, _ in verifications
    ]
    assert len(sizes) == 2
    assert max(sizes) < 2**30


@pytest.mark.parametrize(
    "op",
    [
        lambda x: mlx_ops.softcap(x, 30.0),
        lambda x: mlx_ops.cross_entropy(x, mx.zeros(x.shape[:-1], mx.int32)),
    ],
)
def test_the_kernels_for_billions_of_elements_have_a_small_example(mac, verifications, op):
    """Those kernels have 64-bit offsets, so they are not the ones for a small array."""
    for rows in (16384, 4096):
        mx.grad(lambda x: verified(op)(x).sum())(mx.zeros((1, rows, 151936), mx.bfloat16))
    wide, narrow = (
        [traced.compiled_names() for traced, _ in each]
        for each in (verifications[:2], verifications[2:])
    )
    assert len(wide) == len(narrow) == 2
    assert all(map(set.isdisjoint, wide, narrow))
    assert max(traced.inputs[0].size for traced, _ in verifications) < 2**27


def test_a_recurrence_is_verified_on_a_few_heads(mac, verifications):
    k, v = (mx.zeros((4, 4096, heads, 128), mx.bfloat16) for heads in (16, 128))
    gates, update = mx.ones(v.shape[:3]), verified(mlx_ops.gated_delta_update)
    mx.vjp(lambda v: update(k, k, v, gates, gates)[0], [v], [v])
    assert [traced.inputs[2].shape for traced, _ in verifications] == [(2, 200, 4, 128)] * 2


def test_attentions_oracle_frees_each_block_of_scores_inside_a_vjp(mac, verifications, monkeypatch):
    differentiate(*qkv(64, 64, batch=1))
    _, oracle = verifications[-1]
    arrays, peaks, blocks = qkv(512, 512, batch=1), [], 32
    monkeypatch.setattr(reference, "CPU_TILE_ELEMENTS", 4 * 512 * 512 // blocks)

    @mx.custom_function
    def measuring(x):
        return x

    @measuring.vjp
    def _(x, cotangent, output):
        peaks.append(peak_bytes(oracle, [[*arrays, arrays[0]]]))
        return cotangent

    mx.grad(measuring)(mx.array(0.0))
    all_scores = 4 * 512 * 512 * 4  # bytes, of which the whole graph has twenty times as many
    assert peaks[0] < METAL_BUFFER_ELEMENTS + 4 * all_scores
