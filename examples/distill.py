"""Distillation with LoRA: a small model learns a larger one's predictions on a text."""

import argparse
import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers
from tqdm import trange

from mlx_ops import lm

LORA: Any = {"num_layers": 8, "lora_parameters": {"rank": 8, "scale": 20.0, "dropout": 0.0}}


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "docs/design.md")
    parser.add_argument("--adapter-path", type=Path, default=Path("adapters"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=256, help="in each step")
    parser.add_argument("--kind", choices=["forward_kl", "reverse_kl", "js"], default="forward_kl")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args(arguments)

    mx.random.seed(0)
    (model, tokenizer), teacher = load(options.model)[:2], load(options.teacher)[0]
    if mx.default_device().type == mx.cpu:  # A CPU is slow in the half types.
        model.set_dtype(mx.float32)
        teacher.set_dtype(mx.float32)
    model.freeze()
    linear_to_lora_layers(model, LORA["num_layers"], LORA["lora_parameters"])
    print(lm.patch(model), lm.patch(teacher), sep="\n")

    ids, length = mx.array(tokenizer.encode(options.text.read_text("utf-8-sig"))), options.tokens
    if len(ids) < 2 * length:
        parser.error(f"--text has {len(ids)} tokens, and needs twice as many as --tokens")
    held_out, *batches = ids[: len(ids) // length * length].reshape(-1, 1, length)

    def loss(tokens: mx.array) -> mx.array:
        given: Any = {"kind": options.kind, "temperature": options.temperature}
        return lm.divergence(model, teacher, tokens, **given).mean()

    optimizer, step = optimizers.Adam(options.learning_rate), nn.value_and_grad(model, loss)
    before = float(loss(held_out))
    for i in (bar := trange(options.steps)):
        value, gradients = step(batches[i % len(batches)])
        optimizer.update(model, gradients)
        mx.eval(model.parameters(), optimizer.state, value)
        bar.set_postfix(divergence=value.item())
    after = float(loss(held_out))

    options.adapter_path.mkdir(parents=True, exist_ok=True)
    (options.adapter_path / "adapter_config.json").write_text(json.dumps(LORA))
    weights = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(options.adapter_path / "adapters.safetensors", weights)
    print(f"On held-out text, the divergence went from {before:.3f} to {after:.3f}.")
    return before, after


if __name__ == "__main__":
    main()
