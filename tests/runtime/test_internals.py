"""What `runtime/internals.py` assumes of MLX. A failure here means that MLX has changed."""

import math
from importlib.metadata import version

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.internals import Pacer, watch_gradients
from mlx_ops.testing.measure import peak_bytes, release

CHANGED = "MLX has changed: revise mlx_ops/runtime/internals.py, then the bound in pyproject.toml"


def test_mlx_is_a_release_that_was_checked():
    assert version("mlx").startswith("0.32."), CHANGED


@pytest.mark.parametrize(
    ("argnums", "events"),
    [(0, ["vjp"]), (1, ["wanted", "vjp"]), ((0, 1), ["wanted", "vjp"])],
    ids=["the other", "the watched", "both"],
)
@pytest.mark.parametrize("transform", [lambda f: f, mx.checkpoint], ids=["plain", "checkpoint"])
def test_a_wanted_gradient_is_signalled_before_the_vjp(argnums, events, transform):
    seen = []
    product = mx.custom_function(lambda a, b: a * b)
    product.vjp(lambda inputs, g, _: seen.append("vjp") or (g * inputs[1], g * inputs[0]))

    def loss(a, b):
        return watch_gradients([b], lambda b: product(a, b[0]), lambda: seen.append("wanted"))

    mx.eval(mx.grad(transform(loss), argnums)(mx.array(2.0), mx.array(3.0)))
    if transform is mx.checkpoint:  # It asks for the gradients of all its inputs.
        events = ["wanted", "vjp"]
    assert seen == events, CHANGED


@pytest.mark.gpu
def test_paced_tiles_are_freed_in_turn(backend):
    side, count, allowance = 4096, 64, 512 << 20
    a = mx.random.normal((side, 1024), mx.bfloat16)

    def tiles(allowance):
        pacer, sums = Pacer(context_of(None), allowance), []
        for _ in range(count):
            tile = pacer.wait(a) @ a.T
            sums.append(tile.sum())
            pacer.finish(sums[-1:], tile, tile.nbytes)
        return sums

    def peak(allowance):
        release()
        return max(peak_bytes(tiles, [allowance]) for _ in range(3))

    assert peak(allowance) < 1.5 * allowance, CHANGED
    if mlx_ops.backend() == "cuda":
        assert peak(math.inf) > 1.5 * allowance, f"pacing is no longer needed. {CHANGED}"
