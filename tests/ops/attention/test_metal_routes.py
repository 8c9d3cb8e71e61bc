"""Whose kernels a Mac would launch."""

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.ops.attention.launch_configs import ROUTES
from mlx_ops.runtime import tuned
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
