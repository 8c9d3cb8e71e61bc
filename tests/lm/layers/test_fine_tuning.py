"""Adapters, quantized layers and experts in patched models, against the same models as stock."""

import copy
import importlib
import io
import pickle

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models import switch_layers
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.lora import LoRASwitchLinear
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_ops import lm
from mlx_ops.lm.layers.expert_activations import identify
from mlx_ops.lm.layers.table import TABLE
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.quantized import launch_configs as quantized
from mlx_ops.patching.copies import rebuilt
from mlx_ops.patching.layers import quantized as quantized_layers
from mlx_ops.patching.subclasses import replacements_in
from mlx_ops.runtime.internals.transforms import without_compile
from mlx_ops.runtime.tuned import KERNEL, trying
from tests.helpers import assert_close, assert_sums_close, normal, pull, slow
from tests.lm.architectures import tiny, tokens
from tests.lm.survey import assert_same_step, training_step


@pytest.fixture(autouse=True)
def small_calls_are_ours(monkeypatch):
    monkeypatch.setattr("mlx_ops.patching.forward.MIN_ELEMENTS", 1)
    monkeypatch.setattr("mlx_ops.runtime.pacing.MIN_PACED_ELEMENTS", 1)
    monkeypatch.setattr("mlx_ops.lm.layers.adapters.MIN_ROWS", 8)
    monkeypatch.setattr("mlx_ops.lm.layers.experts.MIN_SLOTS", 8)
    monkeypatch.setattr(quantized, "MIN_ROWS", 8)
    monkeypatch.setitem(quantized.BUCKETS, "from 256 rows", 8)


def adapted(family, dora=False, bits=0, **lora):
    model = tiny(family)
    if bits:
        nn.quantize(model, group_size=32, bits=bits)
    options = {"rank": 8, "scale": 2.0, "dropout": 0.0} | lora
    linear_to_lora_layers(model.freeze(), 2, options, dora)
    model.update(tree_map(lambda w: w + normal(w.shape, std=0.1), model.trainable_parameters()))
    return model


def stock_step(model):
    """On CUDA, MLX's own products with small quantized weights can be wrong."""
    with mx.stream(mx.cpu):
        return training_step(model, default_loss)


def names(programs):
    return [each.name for each in programs]


@pytest.mark.kernels
def test_the_frozen_norms_of_heads_are_ours_in_training(backend, programs, monkeypatch):
    monkeypatch.setattr("mlx_ops.patching.forward.MIN_ELEMENTS", 1)
    model = tiny("qwen3", head_dim=64, hidden_size=64)
    model.layers[0].self_attn.freeze()
    model.layers[1].self_attn.k_norm.freeze()
    want = stock_step(model)
    assert "head norms (x4)" in lm.patch(model).changed
    programs.clear()
    model(tokens(2, 12))
    assert "head_norm" not in names(programs)
    assert_same_step(training_step(model, lm.loss), want, 1e-3)
    assert names(programs).count("head_norm_backward") == 3


@pytest.mark.kernels
def test_a_frozen_norm_of_whole_tokens_is_ours_in_training(backend, programs):
    (layer := nn.RMSNorm(512).freeze()).weight = normal((512,))
    x, g = (normal((2, 3, 512), seed=seed) for seed in (1, 2))
    wanted = pull(layer, [x], g)
    assert lm.patch(layer, verify=False).changed == ("RMS norms",)
    for got, want in zip(pull(layer, [x], g), wanted, strict=True):
        assert_sums_close(got, want)
    assert names(programs) == ["head_norm", "head_norm_backward"]


@pytest.mark.kernels
@pytest.mark.parametrize(("dora", "bits"), [(False, 0), (True, 0), (True, 4)])
def test_projections_share_their_passes(backend, programs, dora, bits):
    want = stock_step(model := adapted("llama", dora, bits))
    assert f"{'DoRA' if dora else 'LoRA'} (x14)" in lm.patch(model).changed
    programs.clear()
    model(tokens(2, 12))
    assert names(programs).count("lora_project_down") == 2 * 4
    assert names(programs).count("lora_norms") == 14 * dora
    assert_same_step(training_step(model, lm.loss), want, 1e-3)
    assert names(programs).count("lora_activation_gradient") == 2


@pytest.mark.kernels
@pytest.mark.parametrize("bits", [0, 4])
def test_an_adapter_takes_one_launch_in_decoding(backend, programs, bits):
    model, token = adapted("llama", bits=bits).eval(), tokens(2, 1)
    with mx.stream(mx.cpu):
        mx.eval(want := model(token, cache=make_prompt_cache(model)))
    lm.patch(model, verify=False)
    programs.clear()
    assert_close(model(token, cache=make_prompt_cache(model)), exact(want), 1e-3, 1e-3)
    assert [name for name in names(programs) if name.startswith("lora")] == ["lora_decode"] * 14


@pytest.mark.kernels
@pytest.mark.parametrize("changed", ["input", "hidden"])
def test_an_array_that_is_changed_in_place_is_noticed(backend, changed):
    from mlx_lm.models.activations import swiglu

    class Changing(nn.Module):
        def __call__(self, x):
            gate = self.gate_proj(x)
            x *= 2 if changed == "input" else 1
            hidden = swiglu(gate, self.up_proj(x))
            hidden *= 2 if changed == "hidden" else 1
            return self.down_proj(hidden)

    model = adapted("llama")
    object.__setattr__(model.layers[0].mlp, "__class__", Changing)
    want = stock_step(model)
    assert "stays stock" not in lm.patch(model, verify=False)
    assert_same_step(training_step(model, lm.loss), want, 1e-3)


@pytest.mark.kernels
def test_quantized_layers_follow_the_route(backend, programs):
    want = stock_step(model := adapted("qwen2", bits=4))
    on_cuda = mx.cuda.is_available() and backend == "gpu"
    report = lm.patch(copy.deepcopy(model), verify=False)
    assert ("quantized layers (x15)" in report.changed) == on_cuda
    with trying({quantized.ROUTE.key(mx.float32): dict.fromkeys(quantized.BUCKETS, KERNEL)}):
        assert "quantized layers (x15)" in lm.patch(model).changed
        programs.clear()
        assert_same_step(training_step(model, default_loss), want, 1e-3)
        assert names(programs).count("dequantize") == 2 * 15
        assert_same_step(training_step(model, lm.loss), want, 1e-3)


@pytest.mark.parametrize(
    ("family", "bits"),
    [
        slow("qwen3_moe", 0),
        ("gpt_oss", 0),
        ("phixtral", 0),
        ("qwen3_moe", 4),
    ],
)
def test_experts_and_their_router_learn_as_in_stock(backend, programs, family, bits):
    want, kernels = stock_step(model := adapted(family, bits=bits)), backend != "reference"
    assert ("experts (x2)" in lm.patch(model).changed) == kernels
    programs.clear()
    assert_same_step(training_step(model, lm.loss), want, 1e-3)
    # Each of two layers builds its experts' results, and then their weighted sum in their place.
    assert names(programs).count("experts_activate") == 4 * kernels
    clone = pickle.loads(pickle.dumps(model))
    assert [replacements_in(type(m)) for m in clone.modules()] == [
        replacements_in(type(m)) for m in model.modules()
    ]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("longcat_flash", {}),
        ("gemma4_text", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}),
    ],
)
def test_models_that_sum_their_experts_in_another_way(backend, programs, family, changes):
    want = (model := tiny(family, **changes))(tokens(2, 12))
    assert "stays stock" not in lm.patch(model)
    programs.clear()
    assert_sums_close(model(tokens(2, 12)), want, 2e-4)
    assert "experts_activate" in names(programs)


@pytest.mark.lazy
@pytest.mark.parametrize(("family", "bits"), [("gpt_oss", 0), ("qwen3_moe", 4)])
def test_experts_decode_as_in_stock_with_fewer_launches(backend, family, bits):
    model, found = tiny(family), []
    if bits:
        nn.quantize(model, group_size=32, bits=bits)
    mx.eval(model.parameters())
    lm.patch(patched := copy.deepcopy(model), verify=False)
    with mx.stream(mx.cpu if bits else mx.default_device()):  # CUDA takes minutes to compile these.
        patched(tokens(2, 1))  # A thread's first call counts as one under a transform.
        for each in (model, patched):
            mx.export_to_dot(graph := io.StringIO(), logits := each(tokens(2, 1)))
            found.append((logits, graph.getvalue().count("Arange")))
    assert_sums_close(found[1][0], found[0][0])
    assert found[0][1] - found[1][1] == 2 * 3


def test_experts_whose_formula_has_changed_stay_stock(backend, monkeypatch):
    stock = switch_layers.SwitchGLU.__call__
    monkeypatch.setattr(switch_layers.SwitchGLU, "__call__", lambda *args: 2 * stock(*args))
    with pytest.warns(UserWarning, match="experts stays stock, as it changes"):
        lm.patch(tiny("qwen3_moe"))


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_verification_on_cuda_gets_stocks_results_by_dequantizing(monkeypatch, mode):
    nn.quantize(model := tiny("gpt_oss"), 32, 4, mode=mode)
    monkeypatch.setattr(quantized_layers, "backend", lambda: "cuda")
    with mx.stream(mx.cpu), without_compile():
        want = [model(tokens(1, length)) for length in (3, 40)]
        monkeypatch.delattr(mx, "quantized_matmul"), monkeypatch.delattr(mx, "gather_qmm")
        other = rebuilt(model, lambda _, module: TABLE.prepare(module))
        for each in want:
            assert_sums_close(
                other(tokens(*each.shape[:2])), each, 1e-4 if mode == "affine" else 0.1
            )


@pytest.mark.kernels
def test_unfrozen_experts_under_gradient_checkpointing(backend, monkeypatch):
    want, layer = stock_step(model := tiny("mixtral")), model.layers[0]
    monkeypatch.setattr(type(layer), "__call__", type(layer).__call__)  # to put it back afterwards
    lm.patch(model)
    grad_checkpoint(layer)
    assert_same_step(training_step(model, lm.loss), want, 1e-3)


@pytest.mark.kernels
def test_experts_with_dropout_under_gradient_checkpointing(backend, programs, monkeypatch):
    def step():
        mx.random.seed(0)
        return training_step(model, lm.loss)

    lm.patch(model := adapted("qwen3_moe", dropout=0.3, keys=["mlp.switch_mlp.down_proj"]))
    want, layer = step(), model.layers[0]
    assert "experts_dropped" in names(programs)
    monkeypatch.setattr(type(layer), "__call__", type(layer).__call__)  # to put it back afterwards
    grad_checkpoint(layer)
    assert_same_step(step(), want)


@pytest.mark.kernels
def test_dropout_leaves_the_mean_of_the_experts_update_alone(backend):
    layer = switch_layers.SwitchGLU(16, 24, 2)
    layer.down_proj = LoRASwitchLinear.from_base(layer.down_proj, dropout=0.3)
    layer.down_proj.lora_b = normal((2, 16, 8))
    x, indices = mx.repeat(normal((1, 16)), 2000, 0), mx.ones((2000, 1), mx.int32)
    lm.patch(layer, verify=False)
    mx.random.seed(0)
    dropped, want = layer(x, indices), layer.eval()(x, indices)[0]
    assert mx.all(dropped.std(0) > 0)
    assert_close(dropped.mean(0), want, atol=4 * exact(dropped.std(0)) / 2000**0.5)


USES = {
    "the weighted sum": lambda y, s: (y * s).sum(axis=-2).astype(y.dtype),
    "changed in place": lambda y, s: (y.__imul__(2) * s).sum(-2),
    "scores first": lambda y, s: (s * y).sum(-2),
    "a function of MLX": lambda y, s: mx.sum(y * s, axis=1),
    "another axis": lambda y, s: (y * s).sum(axis=0, keepdims=True),
    "twice": lambda y, s: (y * s * s).sum(-2),
    "no scores": lambda y, s: (1 + y[:, :1] - y / 2).sum(-2) + y.astype(mx.float32).sum(-2),
}


@pytest.mark.kernels
@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_experts_results_is_right(backend, programs, use):
    class Block(nn.Module):
        def __call__(self, x, indices, scores):
            y = self.experts(x, indices)
            x *= 0
            return USES[use](y, scores[..., None]) + x.sum()

    block, indices = Block(), mx.array([[0, 1], [2, 0], [1, 1]] * 3)
    block.experts = switch_layers.SwitchGLU(16, 24, 3)
    want = block(normal((9, 16)), indices, normal((9, 2)))
    lm.patch(block, verify=False)
    programs.clear()
    assert_sums_close(block(normal((9, 16)), indices, normal((9, 2))), want, 1e-4)
    assert "experts_activate" in names(programs)


@pytest.mark.parametrize("use", USES)
def test_the_experts_run_once_and_only_a_weighted_sum_takes_the_scores(mac, use):
    lm.patch(experts := switch_layers.SwitchGLU(16, 24, 3), verify=False)
    results = experts(normal((9, 16)), mx.array([[0, 1], [2, 0], [1, 1]] * 3))
    launches = mac.launches_and_sizes([USES[use](results, normal((9, 2, 1)))])
    (inputs,) = (inputs for name, inputs in launches if name == "experts_activate")
    assert ("scores" in inputs) == (use == "the weighted sum")


def module(path, *arguments):
    name, _, cls = path.partition(".")
    return getattr(importlib.import_module(f"mlx_lm.models.{name}"), cls)(*arguments)


@pytest.mark.parametrize(
    ("given", "found"),
    [
        (module("switch_layers.SwiGLU"), Activation("silu")),
        (module("muse_spark.PreciseSwiGLU"), Activation("silu")),
        (module("gemma4_text.GeGLU"), Activation("gelu_approx")),
        (
            module("activations.SwigluOAI"),
            Activation("silu", alpha=1.702, gate_limit=7, up_limit=7, up_offset=1),
        ),
        (
            module("deepseek_v41.DeepseekV41SwiGLU", 10),
            Activation("silu", gate_limit=10, up_limit=10),
        ),
        (module("deepseek_v41.DeepseekV41SwiGLU", 0), Activation("silu")),
        (module("step3p5.ClampedSwiGLU", 7.0), Activation("silu", limit=7, up_limit=7)),
        (module("kimi_k3.SiTU", 4.0), Activation("capped_silu", gate_cap=4)),
        (module("kimi_k3.SiTU", 4.0, 25.0), Activation("capped_silu", gate_cap=4, up_cap=25)),
        (nn.GELU("precise"), Activation("gelu_approx", gated=False)),
        (nn.GELU(), Activation("gelu", gated=False)),
        (nn.ReLU2(), Activation("relu2", gated=False)),
        (nn.silu, Activation("silu", gated=False)),
    ],
)
def test_every_activation_of_mlx_lm_is_recognised(given, found):
    assert identify(given, found.gated) == found


@pytest.mark.parametrize("activation", [nn.Mish(), nn.GELU("fast"), nn.PReLU()])
def test_experts_with_another_activation_stay_stock(activation):
    layer = switch_layers.SwitchMLP(16, 24, 3, activation)
    assert "1 layers of experts stay stock" in lm.patch(layer, verify=False)
    assert type(layer) is switch_layers.SwitchMLP


@pytest.mark.kernels
def test_a_wrong_adapter_of_an_expert_is_found_before_it_has_learned(backend, monkeypatch):
    linear_to_lora_layers(model := tiny("qwen3_moe"), 2, {"rank": 2, "scale": 2.0, "dropout": 0.0})
    monkeypatch.setattr("mlx_ops.ops.experts.layer.Layer.scale", lambda *_: 1.0)
    want = model(tokens(1, 12))
    with pytest.warns(UserWarning, match="experts stays stock, as it changes"):
        lm.patch(model)
    assert_close(model(tokens(1, 12)), want, 1e-3, 1e-4)
