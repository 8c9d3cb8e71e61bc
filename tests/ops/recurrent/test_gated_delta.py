"""The gated delta rule and Mamba-2's scan, against a loop over the tokens in float64."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families.recurrent import oracle
from mlx_ops.families.recurrent.layers import Sizes, cotangents, scanned, with_gradients
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.recurrent import launch_configs as configs
from mlx_ops.ops.recurrent import reference
from mlx_ops.runtime import matrix
from mlx_ops.runtime.tuned import BUILTIN, KERNEL, trying
from tests.helpers import assert_close, assert_unbiased, coins, differences, slow

NAMES = ("output", "state", "dq", "dk", "dv", "dgamma", "dbeta", "dstate")

# In bfloat16 the kernels round the operands of several products in a row.
TOLERANCE = {mx.float32: 2e-5, mx.float16: 2**-10, mx.bfloat16: 2**-5}

BOTH_DECAYS = pytest.mark.parametrize("by_channel", [False, True], ids=["head", "channel"])


def made(length, by_channel=False, dtype=mx.float32, batch=1, heads=(1, 1), sizes=(16, 8)):
    mx.random.seed(0)
    return Sizes(batch, length, heads, sizes, by_channel).inputs(dtype)


def check(inputs, layer=mlx_ops.gated_delta_update, ids=None, slack=1, **options):
    """Compares both results and all gradients. `ids` are the segments, or -1 under a mask."""
    given = cotangents(inputs, (2, 5))
    got = with_gradients(layer, **options)(*given, *inputs)
    ids = options.get("segments") if ids is None else ids
    ids, delta = None if ids is None else np.array(ids), options.get("delta", True)
    wanted = oracle.recurrence([*map(exact, inputs)], [*map(exact, given)], ids, delta)
    tolerance = slack * TOLERANCE[inputs[0].dtype]
    for name, have, want, like in zip(NAMES, got, wanted, [*given, *inputs], strict=True):
        assert have.dtype == like.dtype, name
        # Each element is a sum whose terms cancel, and their size shows in the whole array.
        assert_close(have, want, tolerance, tolerance * np.sqrt(np.mean(want**2)) * 2)
        assert_unbiased(have, want, tolerance / 8)
    return got


@pytest.mark.parametrize("by_channel", [False, True])
def test_the_oracles_gradients_are_those_of_its_loop(by_channel):
    inputs = [*map(exact, made(5, by_channel, heads=(1, 2), sizes=(3, 2)))]
    given, ids = [inputs[2] + 1, inputs[5] - 1], np.array([0, 0, -1, 1, 1])

    def loss(*arrays):
        return sum(map(np.vdot, oracle.recurrence([*arrays], None, ids), given))

    got = oracle.recurrence(inputs, given, ids)[2:]
    for have, want in zip(got, differences(loss, inputs), strict=True):
        np.testing.assert_allclose(have, want, atol=1e-7)


@BOTH_DECAYS
@pytest.mark.parametrize("dtype", [mx.float32, slow(mx.float16), mx.bfloat16])
def test_grouped_heads_over_ragged_chunks(backend, dtype, by_channel):
    check(made(70, by_channel, dtype, heads=(1, 2)))


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65])
def test_lengths_around_a_chunk(backend, length):
    check(made(length, batch=2))


@pytest.mark.parametrize(("sizes", "by_channel"), [((72, 66), False), ((70, 9), True)])
def test_heads_of_several_slices(backend, sizes, by_channel):
    check(made(9, by_channel, sizes=sizes, heads=(1, 1)))


@pytest.mark.gpu
@pytest.mark.skipif(not mx.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("by_channel", [False, True])
def test_the_units_of_cards_before_hopper(backend, monkeypatch, by_channel):
    monkeypatch.setattr(matrix, "units_for", lambda *_: matrix.MMA)
    check(made(150, by_channel, mx.bfloat16, heads=(1, 2), sizes=(128, 128)))


@pytest.mark.gpu
def test_wide_heads_in_float32(backend):
    check(made(150, heads=(1, 2), sizes=(80, 192)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "heads", "by_channel"),
    [
        ((32, 32), (2, 2), False),
        ((96, 192), (1, 3), False),
        ((128, 128), (2, 4), False),
        ((128, 128), (24, 72), False),
        ((256, 256), (1, 1), False),
        ((128, 128), (2, 2), True),
        ((256, 64), (1, 2), True),
    ],
)
def test_the_head_sizes_of_real_models(backend, sizes, heads, by_channel):
    batch, length = (1, 70) if heads[1] > 8 else (2, 333)
    check(made(length, by_channel, mx.bfloat16, batch, heads, sizes))


@pytest.mark.parametrize("dtype", [mx.bfloat16, slow(mx.float32)])
def test_the_scan_of_mamba_2(backend, dtype):
    segments = mx.array([[0] * 20 + [-1] * 2 + [1] * 48])
    check(made(70, False, dtype, heads=(1, 2)), scanned, delta=False, segments=segments)


@BOTH_DECAYS
@pytest.mark.parametrize("tiny", [1e-12, 0.0])
def test_a_decay_that_is_tiny_or_zero(backend, by_channel, tiny):
    inputs = made(80, by_channel)
    inputs[3] = mx.where(coins(inputs[3].shape, 0.2), tiny, inputs[3])
    inputs[4] = mx.where(coins(inputs[4].shape, 0.2, seed=1), tiny, inputs[4])
    check(inputs)


@pytest.mark.parametrize("beta", [1.0, 2.0])
def test_identical_keys_that_never_decay(backend, beta):
    q, k, v, gamma, rates, state = made(130)
    k = mx.broadcast_to(k[:, :1], k.shape)
    check([q, k, v, mx.ones_like(gamma), mx.full(rates.shape, beta), state], slack=10)


@BOTH_DECAYS
def test_documents_with_padding_that_holds_nan(backend, by_channel):
    ids = [[7] * 5 + [3] * 14 + [-1] * 3 + [3] * 42 + [7] * 4, [-1] * 65 + [0, 0, -2]]
    inputs, real = made(68, by_channel, batch=2), mx.array(ids) >= 0
    for k in range(5):
        inputs[k] = mx.where(mx.expand_dims(real, [*range(2, inputs[k].ndim)]), inputs[k], mx.nan)
    got = check(inputs, segments=mx.array(ids))
    assert not got[0][0, 19:22].any()


def test_a_mask_with_and_without_documents(backend):
    inputs, mask = made(19, batch=2), coins((2, 19)) & (mx.arange(19) != 5)
    mask[1] = False
    check(inputs, ids=mx.where(mask, 0, -1), mask=mask)
    segments = mx.array([0] * 5 + [1] * 14)
    check(
        [x[:1] for x in inputs],
        ids=mx.where(mask[:1], segments, -1),
        mask=mask[:1],
        segments=segments,
    )


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32])
def test_views(backend, dtype):
    q, k, v, gamma, beta, state = made(20, False, dtype, heads=(1, 2))
    joined = mx.concatenate([q[..., :1], q, k], 3)
    v, gamma, state = (mx.contiguous(x.T).T for x in (v, gamma, state))
    check([joined[..., 1:17], joined[:, ::-1, :, 17:], v, gamma, beta[:, ::-1], state])


def test_the_reference_over_several_spans(monkeypatch):
    monkeypatch.setattr(reference, "SPAN_TOKENS", 128)
    with mx.stream(mx.cpu):
        check(made(300, True))


def test_the_reference_trains_in_linear_memory():
    def peak(length):
        with mx.stream(mx.cpu):
            mx.eval(inputs := made(length))
            mx.reset_peak_memory()
            before = mx.get_active_memory()
            mx.eval(with_gradients(mlx_ops.gated_delta_update)(inputs[2], inputs[5], *inputs))
            return mx.get_peak_memory() - before

    assert peak(10240) < 11 * peak(1024)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {2: lambda v: v.astype(mx.bfloat16)},
        {3: lambda gamma: gamma[..., :1], 4: lambda beta: beta[:, :1].astype(mx.bfloat16)},
        {0: lambda q: (q * 9).astype(mx.int32), 1: lambda k: (k * 2).astype(mx.int32)},
        {5: lambda _: None},
    ],
)
def test_it_takes_what_mlx_takes(backend, changes):
    inputs = [changes.get(k, lambda x: x)(x) for k, x in enumerate(made(3, heads=(1, 2)))]
    got = mlx_ops.gated_delta_update(*inputs, None, mx.default_device())
    inputs[4] = mx.broadcast_to(inputs[4], (1, 3, 2))
    for have, want in zip(got, mx.fast.gated_delta_update(*inputs, stream=mx.cpu), strict=True):
        assert have.dtype == want.dtype
        assert_close(have, want, 1e-4, 1e-5)


def test_no_tokens_leave_the_state_alone(backend):
    inputs = made(3)
    output, state = mlx_ops.gated_delta_update(*(x[:, :0] for x in inputs[:5]), inputs[5])
    assert output.shape == (1, 0, 1, 8)
    assert mx.array_equal(state, inputs[5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"q": (1, 3, 16)}, r"q must have shape \(B, T, heads, size\)"),
        ({"k": (1, 3, 2, 8)}, "q and k must have one shape"),
        ({"v": (1, 4, 4, 8)}, "v must have the B and T of k"),
        ({"v": (1, 3, 3, 8)}, "the heads of v must be a multiple of those of k, got 3 and 2"),
        ({"gamma": (1, 3)}, r"gamma must have shape \(B, T, Hv\) or \(B, T, Hv, Dk\)"),
        ({"gamma": (1, 3, 4, 8)}, "gamma of shape .* does not broadcast"),
        ({"beta": (1, 3, 2)}, "beta of shape .* does not broadcast"),
        ({"initial_state": (1, 4, 16, 8)}, r"initial_state must have shape .*\(1, 4, 8, 16\)"),
        ({"mask": (3,)}, r"mask must have shape \(B, T\)"),
        ({"segments": (2, 3)}, r"segments must have shape \(3,\) or \(1, 3\)"),
    ],
)
def test_bad_shapes(backend, options, message):
    names = "q", "k", "v", "gamma", "beta"
    arguments = dict(zip(names, made(3, heads=(2, 4)), strict=False))
    arguments |= {name: mx.zeros(shape, mx.int32) for name, shape in options.items()}
    with pytest.raises(ValueError, match=rf"\[gated_delta_update\] {message}"):
        mlx_ops.gated_delta_update(**arguments)


def test_on_an_m5_mlx_trains_the_calls_that_it_fuses(mac, monkeypatch):
    calls, stock = [], mx.fast.gated_delta_update
    monkeypatch.setattr(mx.fast, "gated_delta_update", lambda *a: calls.append(1) or stock(*a))

    def goes_to_mlx(heads=(16, 32), sizes=(128, 128), by_channel=False, **options):
        calls.clear()
        inputs = made(17, by_channel, mx.bfloat16, 1, heads, sizes)
        with_gradients(mlx_ops.gated_delta_update, **options)(inputs[2], inputs[5], *inputs)
        return bool(calls)

    assert not goes_to_mlx()
    with trying({configs.ROUTE.key(mx.bfloat16): {"training": BUILTIN}}):
        assert goes_to_mlx()
    mac.is_m5 = True
    assert goes_to_mlx()
    assert not goes_to_mlx(heads=(8, 8))
    assert not goes_to_mlx(sizes=(128, 64))
    assert not goes_to_mlx(by_channel=True)
    assert not goes_to_mlx(segments=mx.zeros(17, mx.int32))
    with trying({configs.ROUTE.key(mx.bfloat16): {"training": KERNEL}}):
        assert not goes_to_mlx()
