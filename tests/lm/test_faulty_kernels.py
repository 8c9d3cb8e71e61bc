"""A kernel that is wrong, or that does not compile, costs a patched model only speed."""

import re
import warnings
from contextlib import nullcontext
from unittest.mock import patch

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

import mlx_ops
from mlx_ops import lm
from mlx_ops.families.experts import layers
from mlx_ops.lm.layers.table import PARTS
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.runtime import cache, launch
from mlx_ops.runtime.backends import verified
from mlx_ops.runtime.internals.transforms import without_compile
from mlx_ops.runtime.verification import kernels, record
from tests.helpers import assert_sums_close, normal, pull
from tests.lm.architectures import tiny, tokens
from tests.lm.steps import our_step, stock_step, with_adapters
from tests.lm.survey import assert_same_step

pytestmark = pytest.mark.kernels

MODELS = {
    "qwen3": {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1},
    "gemma3_text": {},
    "qwen3_moe": {},
    "qwen3_5": {"linear_num_key_heads": 1},
}
# Without --exhaustive, only these kernels are spoiled.
SAMPLE = {
    "qwen3": ["lora_weight_gradient", "cross_entropy_step"],
    "gemma3_text": ["attention_keys_and_values", "geglu"],
    "qwen3_moe": ["sort_slots"],
    "qwen3_5": ["convolution_input_gradient"],
}


def wrong(results):
    """Each result has an eighth of its elements wrong, at its end."""

    def spoiled(x):
        flat = x.flatten()
        other = flat * -2 + 1 if mx.issubdtype(x.dtype, mx.floating) else flat * 0
        return mx.where(mx.arange(x.size) >= x.size * 7 // 8, other, flat).reshape(x.shape)

    return [*map(spoiled, results)]


def refused(results):
    raise RuntimeError("[metal::Device] Unable to build metal library from source")


def out_of_memory(results):
    raise RuntimeError("[metal::malloc] Resource limit exceeded")


@pytest.fixture
def spoil(programs, monkeypatch):
    """Gives the kernels of some names a fault. All others count as verified."""
    bind, faults = launch.Launcher.bound, {}

    def bound(launcher, *arguments):
        run = bind(launcher, *arguments)
        return lambda *arrays: faults.get(launcher.kernel.name, list)(run(*arrays))

    def choose(names, fault, forget=True):
        faults.clear(), faults.update(dict.fromkeys(names.split(), fault))
        if forget:
            cache.clear(), kernels.forget()

    monkeypatch.setattr(launch.Launcher, "bound", bound)
    monkeypatch.setattr(record, "has_passed", lambda _, key: not any(n in key for n in faults))
    monkeypatch.setattr(record, "add", lambda *_: None)
    return choose


@pytest.mark.parametrize("family", MODELS)
def test_a_packed_step_has_stocks_gradients_whichever_kernel_is_spoiled(
    backend, programs, spoil, family, request
):
    want = stock_step(model := with_adapters(family, **MODELS[family]))
    lm.patch(model, verify=False)
    assert_same_step(our_step(model), want, 1e-3)
    launched = sorted({each.name for each in programs})
    assert set(SAMPLE[family]) <= set(launched)
    for name in launched if request.config.getoption("exhaustive") else SAMPLE[family]:
        for fault in (wrong, refused):
            spoil(name, fault)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                got = our_step(model)
            assert_same_step(got, want, 1e-3)
            assert len(caught) == 1, (name, fault, [str(each.message) for each in caught])
            # Wrong routing makes the next kernel break one of the emulator's rules.
            named, cause = re.split(" is wrong | cannot run ", str(caught[0].message))
            assert name in named.split() or (name == "sort_slots" and "emulate_metal" in cause)
            assert "The fault is ours" in cause


def test_the_oracle_of_relu_experts_does_not_adopt_wrongly_saved_gates(backend, spoil):
    projections = layers.random_projections(layers.Sizes(4, 2, 64, 64), mx.float32)
    x, indices, scores = normal((16, 64)), mx.zeros((16, 2), mx.uint32), mx.ones((16, 2))
    spoil("experts_activate", lambda results: [results[0], *wrong(results[1:])])
    layer = verified(lambda x: layers.ours(x, indices, scores, projections, Activation("relu")))
    with pytest.warns(UserWarning, match="experts_activate or experts_activation_gradient"):
        mx.vjp(layer, [x], [x])


def test_patch_blames_the_kernel_and_keeps_the_part(backend, spoil):
    spoil("swiglu", wrong)
    with pytest.warns(UserWarning, match="our kernel swiglu is wrong on this device") as caught:
        assert "swiglu (x2)" in lm.patch(tiny("llama")).changed
    assert len(caught) == 1


def test_a_lack_of_memory_decides_nothing(backend, programs, spoil):
    model, batch = tiny("llama"), (tokens(1, 9), [[0, 9]])
    spoil("cross_entropy", out_of_memory)
    with pytest.raises(RuntimeError, match="malloc"):
        lm.loss(model, *batch)
    spoil("cross_entropy", list, forget=False)
    lm.loss(model, *batch), programs.clear(), lm.loss(model, *batch)
    assert [each.name for each in programs] == ["cross_entropy"]


def test_an_op_that_is_called_by_name_still_raises(backend, spoil):
    spoil("swiglu", refused)
    with pytest.warns(UserWarning, match=r"swiglu cannot run on this device \(.*Unable to build"):
        lm.patch(tiny("llama"))
    with pytest.raises(RuntimeError, match="Unable to build"):
        mlx_ops.swiglu(normal((1, 20, 64)), normal((1, 20, 64)))


@pytest.mark.parametrize("fault", [wrong, refused])
def test_the_loss_of_an_unpatched_model_is_verified_inside_a_compiled_step(backend, spoil, fault):
    """Both ways to the loss are spoiled, so the step has no kernel for the emulator to trace."""
    model = nn.Sequential(nn.Embedding(96, 16), nn.Linear(16, 96).freeze())
    step = nn.value_and_grad(model, lambda row: lm.loss(model, row, mx.array([[0, 9]]))[0])
    want = dict(tree_flatten(step(tokens(1, 9))))
    spoil("cross_entropy cross_entropy_step", fault)
    mx.enable_compile()
    with pytest.warns(UserWarning, match="our kernel .*cross_entropy"):
        got = mx.compile(step, model.state, model.state)(tokens(1, 9))
    # On a CPU, evaluating the compiled step would start a C++ compiler for each fused chain.
    with without_compile():
        got = dict(tree_flatten(got if backend == "gpu" else step(tokens(1, 9))))
    for name, each in want.items():
        assert_sums_close(got[name], each, 1e-4)


@pytest.mark.parametrize("function", ["logprobs", "divergence", "completion_logprobs"])
def test_skip_leaves_out_the_loss_kernels(backend, programs, function):
    model, row = tiny("llama"), tokens(1, 9)
    arguments = {
        "logprobs": [row],
        "divergence": [tiny("qwen2"), row],
        "completion_logprobs": [[[3, 5]], [[[7, 8, 9]]]],
    }[function]

    def run():
        programs.clear()
        loss = nn.value_and_grad(model, lambda: getattr(lm, function)(model, *arguments)[0].sum())
        return loss()[0], loss()[1]["lm_head"]["weight"], len(programs)

    *want, launches = run()
    assert "no kernel of ours" in lm.patch(model, skip=[*PARTS, "loss"])
    *got, none = run()
    assert (launches > 0, none) == (True, 0)
    for pair in zip(got, want, strict=True):
        assert_sums_close(*pair, 1e-4)
    lm.unpatch(model)
    assert run()[2] == launches


@pytest.mark.verifies
@pytest.mark.usefixtures("tuning_folder")
def test_a_pass_is_remembered_for_this_system_and_a_failure_is_not(backend, programs, monkeypatch):
    def launches_of_a_new_process():
        cache.clear(), kernels.forget(), programs.clear()
        lm.logprobs(tiny("llama"), tokens(1, 9))
        return len(programs)

    with (
        patch.object(kernels, "_error", lambda *_: 1.0),
        pytest.warns(UserWarning, match="is wrong"),
    ):
        assert launches_of_a_new_process() == 1
    assert [launches_of_a_new_process() for _ in range(2)] == [2, 1]
    for target in ("platform.version", f"{record.__name__}.MLX_VERSION"):
        monkeypatch.setattr(target, (lambda: "another") if "platform" in target else "another")
        assert [launches_of_a_new_process() for _ in range(2)] == [2, 1]


@pytest.mark.verifies
@pytest.mark.parametrize("name", [None, "attention_forward", "attention_keys_and_values"])
def test_a_module_of_mlx_under_a_block_mask(backend, spoil, name):
    model, x = nn.MultiHeadAttention(64, 2), normal((3, 90, 64), std=1.0)
    documents = mx.arange(270).reshape(3, 90) // 50
    mask = mlx_ops.block_mask(
        lambda b, h, i, j, ids: (j <= i) & (ids[b, i] == ids[b, j]), (3, 1, 90, 90), documents
    )
    want = pull(lambda x: model(x, x, x, mask.to_array()), [x], x)
    mlx_ops.patch(model, verify=False)
    if name is not None:
        spoil(name, wrong)
    with pytest.warns(UserWarning, match=f"our kernel.* {name} ") if name else nullcontext():
        got = pull(lambda x: model(x, x, x, mask), [x], x)
    assert set(kernels._verdicts.values()) >= {name is None}
    for ours, stock in zip(got, want, strict=True):
        assert_sums_close(ours, stock, 1e-4)
