"""mlx-lm's own Metal kernels in the emulator, against its own fallbacks.

Their authors ran them on Apple GPUs, so this shows that the emulator behaves as Metal does.
"""

import importlib.util

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx_lm.utils
from mlx_lm.tuner import losses

from mlx_ops.measure.accuracy import exact
from mlx_ops.testing import emulate_metal
from tests.helpers import assert_close, assert_sums_close, coins, normal, pull


@pytest.fixture
def on_metal(emulator, monkeypatch):
    """Imports a fresh copy of one of mlx-lm's modules, as a Mac would."""

    def load(name):
        spec = importlib.util.find_spec(f"mlx_lm.{name}")
        module = importlib.util.module_from_spec(spec)
        with monkeypatch.context() as patch:
            patch.setattr(mx.metal, "is_available", lambda: True)
            patch.setattr(mlx_lm.utils, "can_run_metal", lambda: True)
            spec.loader.exec_module(module)
        return module

    with emulate_metal(), mx.stream(mx.cpu):
        yield load


def assert_all_close(got, want, tolerance=1e-4):
    for have, wanted in zip(got, want, strict=True):
        assert_sums_close(have, wanted, tolerance)


@pytest.mark.parametrize("name", ["kl_div_loss", "js_div_loss"])
def test_the_distillation_losses(on_metal, name):
    student, teacher, g = (
        normal((2, 5000), std=1.0),
        normal((2, 5000), std=1.0, seed=1),
        normal((2,)),
    )
    # They write their sums over their maxes, with no barrier after the maxes are read.
    with pytest.warns(UserWarning, match="a barrier is missing"):
        got = pull(lambda x: getattr(on_metal("tuner.losses"), name)(x, teacher), [student], g)
    want = pull(lambda x: getattr(losses, name)(x, teacher), [student], g)
    assert_all_close(got, want, 1e-3)


def test_the_state_space_update(on_metal):
    ssm = on_metal("models.ssm")
    shapes = [
        (2, 1, 4, 8),
        (4,),
        (2, 1, 2, 32),
        (2, 1, 2, 32),
        (4,),
        (2, 1, 4),
        (4,),
        (2, 4, 8, 32),
    ]
    arguments = [normal(shape, std=1.0, seed=i) for i, shape in enumerate(shapes)] + [
        (0.001, 100.0)
    ]
    assert_all_close(ssm.ssm_update_kernel(*arguments), ssm.ssm_attn(*arguments))


@pytest.mark.parametrize(
    ("size", "gates", "masked", "dtype"),
    [
        (32, (), False, mx.float32),
        (32, (32,), True, mx.float32),
        (128, (), False, mx.float32),  # which has a kernel of its own
        (64, (), False, mx.bfloat16),
    ],
    ids=["scalar gates", "vector gates, masked", "packed", "bfloat16"],
)
def test_the_gated_delta_rule(on_metal, size, gates, masked, dtype):
    delta = on_metal("models.gated_delta")
    q, k = (normal((2, 3, 1, size), dtype, size**-0.5, seed) for seed in (0, 1))
    g, beta = (mx.sigmoid(normal((2, 3, 2, *more))) for more in (gates, ()))
    mask = coins((2, 3)) if masked else None
    arguments = [q, k, normal((2, 3, 2, 8), dtype), g, beta, normal((2, 2, 8, size)), mask]
    got, want = (list(f(*arguments)) for f in (delta.gated_delta_kernel, delta.gated_delta_ops))
    if masked:  # The two differ in the outputs that nothing reads.
        got[0], want[0] = (y * mask[..., None, None] for y in (got[0], want[0]))
    assert_all_close(got, want, 1e-4 if dtype == mx.float32 else 2**-7)


def test_rwkv7(on_metal):
    rwkv = on_metal("models.rwkv7")
    arrays, state = (
        [normal((1, 3, 2, 32), std=0.3, seed=i) for i in range(6)],
        normal((1, 2, 32, 32)),
    )
    got, outputs = rwkv.wkv7_kernel(*arrays, state), []
    for t in range(3):
        output, state = rwkv._wkv7_step_ops(*(array[:, t] for array in arrays), state)
        outputs.append(output.squeeze(-1))
    assert_all_close(got, [mx.stack(outputs, 1), state])


def test_the_matmul_of_bitnet(on_metal):
    """It has no fallback, so this unpacks its weights: four rows of 2-bit codes in each byte."""
    layer = on_metal("models.bitlinear_layers").BitLinear(128, 16, bias=False)
    codes = mx.abs(normal((4, 4, 128))).astype(mx.uint8) % 3
    layer.weight = sum(codes[i] << 2 * i for i in range(4)).astype(mx.uint8)
    x = normal((2, 128))
    assert_close(layer(x), exact(x) @ (exact(codes).reshape(16, 128) - 1.0).T, atol=1e-4)
