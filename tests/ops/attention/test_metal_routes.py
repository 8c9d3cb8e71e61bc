"""Whose kernels a Mac would launch."""

from functools import partial

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.ops.attention.launch_configs import ROUTES
from mlx_ops.runtime import tuned
from tests.helpers import assert_close, normal, pull
from tests.metal import FAILS, FUSED, UNFUSED
from tests.ops.attention import routes
from tests.ops.attention.routes import CALLS, launches

# Our kernels for each head size. The wider a head, the less of it fits in registers at once.
OURS = {
    32: ["forward", "queries", "keys_and_values"],
    128: ["forward", "queries", "keys", "values"],
    256: [f"sliced_{name}" for name in ("forward", "scores", "queries", "keys", "values")],
}


def ours(call):
    return [f"attention_{name}" for name in OURS[CALLS[call][1]]]


def test_the_docs_show_the_routes(mac):
    assert routes.PAGE.read_text("utf-8") == routes.page(mac), "run python -m " + routes.__name__


def test_the_stand_in_fails_late_as_mlx_does(mac):
    q = mx.zeros((1, 1, 8, 64))
    attend = mx.fast.scaled_dot_product_attention
    (output,), _ = mx.vjp(lambda q: attend(q, q, q, scale=1.0, force_fused=True), [q], [q])
    assert mac.launches([output]) == [FAILS]


@pytest.mark.parametrize("call", CALLS)
def test_a_gradient_runs_one_forward_pass_and_never_holds_the_scores(mac, call):
    found = launches(mac, call, gradient=True)
    plain = call.startswith(("Causal", "Head size", "The same"))
    assert found == [FUSED, f"{FUSED}, backward"] if plain else found[1:] == ours(call)[1:]


@pytest.mark.parametrize("queries", [1, 64])
def test_a_call_that_is_only_compiled_is_inference(mac, queries):
    q, k = mx.zeros((1, 1, queries, 64)), mx.zeros((1, 1, 64, 64))
    found = []

    def attend(q):
        output = mlx_ops.attention(q, k, k, scale=1.0, mask=mx.arange(64) > 3)
        found.extend(mac.launches([output]))
        return output

    mx.compile(attend)(q)
    assert found == [FUSED]


@pytest.mark.parametrize(
    ("kind", "call", "default"),
    [
        ("plain", "Causal, or no mask", FUSED),
        ("plain", "Head size 192 or 256", UNFUSED),
        ("windowed", "A window", FUSED),
        ("masked", "A mask array", FUSED),
        ("training", "Causal, or no mask", FUSED),
    ],
)
def test_tuning_can_overrule_each_route(mac, kind, call, default):
    size, gradient = CALLS[call][1], kind == "training"
    assert launches(mac, call, gradient)[0] == default
    with tuned.trying({ROUTES[kind].key(mx.bfloat16): {f"{size} {size}": tuned.KERNEL}}):
        assert launches(mac, call, gradient) == ours(call)[: None if gradient else 1]


def trained_by(mac, length=1024, size=128, **options):
    """Who makes the gradient of causal attention with four heads."""
    q = mx.zeros((1, 4, length, size), mx.bfloat16)
    attend = partial(mlx_ops.attention, scale=0.1, mask="causal", **options)
    return mac.launches(pull(attend, [q, q, q], q))[-1].partition("_")[0]


@pytest.mark.parametrize(
    "call", [{"window_size": 128}, {"sinks": mx.zeros(4, mx.bfloat16)}, {"size": 512}], ids=str
)
@pytest.mark.parametrize("is_m5", [False, True])
def test_an_m5_trains_unfused_while_the_scores_are_small(mac, call, is_m5):
    mac.is_m5, whose = is_m5, ["attention", f"{UNFUSED}, backward"]
    assert trained_by(mac, **call) == whose[is_m5]
    for more in ({"length": 4096}, {"length": 8}, {"force_fused": True}, {"softcap": 9.0}):
        assert trained_by(mac, **call, **more) == whose[0]
    assert trained_by(mac) == f"{FUSED}, backward"
    bucket, other = f"{call.get('size', 128)} " * 2, (tuned.BUILTIN, tuned.KERNEL)[is_m5]
    with tuned.trying({ROUTES["unfused"].key(mx.bfloat16): {bucket.strip(): other}}):
        assert trained_by(mac, **call) == whose[not is_m5]


@pytest.mark.parametrize("mask", ["causal", mx.tri(20, 20, -1, mx.bool_)], ids=["causal", "array"])
def test_the_unfused_route_gives_our_values(mac, mask):
    arrays, g = [normal((1, 2, 20, 16), seed=seed) for seed in range(3)], normal((1, 2, 20, 16))
    options = {"window_size": 7, "sinks": normal((2,))} if isinstance(mask, str) else {}
    attend, mac.is_m5 = partial(mlx_ops.attention, scale=0.1, mask=mask, **options), True
    with mlx_ops.use_backend("reference"):
        wanted = pull(attend, arrays, g)
    for got, want in zip(pull(attend, arrays, g), wanted, strict=True):
        assert_close(got, want, 1e-4, 1e-4)
