"""Fine-tunes a real model with and without the patch. It runs only with --pretrained."""

import json
from pathlib import Path

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.optimizers as optimizers
import mlx_lm
import numpy as np
from mlx_lm.tuner import trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_ops import lm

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
