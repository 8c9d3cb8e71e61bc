"""Fine-tunes a real model with and without the patch. It runs only with --pretrained."""

import json
import pydoc_data.topics
from pathlib import Path

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import mlx_lm
import numpy as np
from mlx.utils import tree_map
from mlx_lm.tuner import trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_ops
from mlx_ops import lm
from mlx_ops.runtime.internals.transforms import without_compile

STEPS, LAYERS, LORA = 36, 4, {"rank": 8, "scale": 20.0, "dropout": 0.0}
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()


class Losses(list, trainer.TrainingCallback):
    def on_train_loss_report(self, report):
        self.append(report["train_loss"])


def fine_tuned(name, folder, patched):
    model, tokenizer = mlx_lm.load(name)
    model.set_dtype(mx.float32)
    model.freeze()
    mx.random.seed(0), np.random.seed(0)
    linear_to_lora_layers(model, LAYERS, LORA)
    data = [(tokenizer.encode(line), 2) for line in TEXT.splitlines() if len(line) > 30]
    ours = {"loss": lm.loss} if patched else {}
    assert not patched or lm.patch(model)
    folder.mkdir()
    config = {"num_layers": LAYERS, "lora_parameters": LORA}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    args = trainer.TrainingArgs(
        2, STEPS, steps_per_report=1, adapter_file=folder / "adapters.safetensors"
    )
    losses = Losses()
    trainer.train(model, optimizers.Adam(1e-4), data, None, args, training_callback=losses, **ours)
    return model, losses, mx.array([data[0][0]])


def test_the_loss_curves_agree_and_stock_mlx_lm_loads_the_adapters(request, tmp_path, monkeypatch):
    if not (name := request.config.getoption("pretrained")):
        pytest.skip("needs --pretrained=HuggingFaceTB/SmolLM2-135M-Instruct, or another model")
    if mx.default_device().type == mx.cpu:
        mx.disable_compile()  # Compiling the step would take far longer than running it.
        request.addfinalizer(mx.enable_compile)
    monkeypatch.setattr("mlx_ops.lm.layers.adapters.MIN_ROWS", 1)  # These batches are short.
    _, want, _ = fine_tuned(name, tmp_path / "stock", patched=False)
    model, got, tokens = fine_tuned(name, tmp_path / "ours", patched=True)
    print(f"from {got[0]:.4f} to {got[-1]:.4f}, within {np.abs(np.subtract(got, want)).max():.1e}")
    assert len(got) == STEPS
    assert np.mean(got[-6:]) < 0.7 * np.mean(got[:6])
    np.testing.assert_allclose(got, want, rtol=2e-3)

    loaded, _ = mlx_lm.load(name, adapter_path=str(tmp_path / "ours"))
    loaded.set_dtype(mx.float32)
    np.testing.assert_allclose(loaded(tokens), model(tokens), atol=2e-3)


def test_bfloat16_weights_learn_as_far_as_float32_ones(request):
    """The last four layers take 100 steps of 96 tokens, at mlx-lm's default rate."""
    if (name := request.config.getoption("pretrained")) is None:
        pytest.skip("needs --pretrained")
    model, tokenizer = mlx_lm.load(name)
    model.set_dtype(mx.float32)
    text = "".join(pydoc_data.topics.topics.values())[:120_000]  # Python's own manual
    rows = np.array(tokenizer.encode(text)[: 108 * 97]).reshape(108, 1, 97)
    rows = mx.array(np.random.default_rng(0).permutation(rows))
    states = model.model.embed_tokens(rows[:, 0, :-1])
    for layer in model.layers[:-4]:  # The frozen layers run only once.
        mx.eval(states := layer(states, "causal"))
    layers = nn.Sequential(*model.layers[-4:])

    def loss(weights, places):
        """A CPU is slow in bfloat16, so only the weights and their gradients have that type."""
        x = states[places]
        for layer in layers.update(tree_map(lambda w: w.astype(mx.float32), weights)).layers:
            x = layer(x, "causal")
        logits = model.model.embed_tokens.as_linear(model.model.norm(x))
        return nn.losses.cross_entropy(logits, rows[places, 0, 1:]).mean()

    def fall(optimizer, dtype):
        weights = tree_map(lambda w: w.astype(dtype), start)
        for step in range(100):
            weights = optimizer.apply_gradients(
                mx.grad(loss)(weights, slice(step, step + 1)), weights
            )
            mx.eval(weights, optimizer.state)
        found = (loss(start, slice(100, None)) - loss(weights, slice(100, None))).item()
        print(type(optimizer).__module__, getattr(optimizer, "state_bits", ""), dtype, found)
        return found

    start = layers.parameters()
    with without_compile():
        want = fall(optimizers.Adam(1e-5), mx.float32)
        assert fall(optimizers.Adam(1e-5), mx.bfloat16) < 0.5 * want
        for bits in (None, 8):
            assert fall(mlx_ops.optimizers.Adam(1e-5, state_bits=bits), mx.bfloat16) >= 0.95 * want
