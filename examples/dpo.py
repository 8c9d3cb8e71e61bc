"""DPO with LoRA. Without --data, it teaches a model to answer sums with the number alone."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from tqdm import trange

from mlx_ops import lm

LORA: Any = {"num_layers": 8, "lora_parameters": {"rank": 8, "scale": 20.0, "dropout": 0.0}}
SUMS = [
    {"prompt": f"What is {a} + {b}?", "chosen": f"{a + b}", "rejected": f"{a} + {b} = {a + b}"}
    for a in range(2, 6)
    for b in range(11, 15)
]


def scores(model: nn.Module, batch: list[Any]) -> mx.array:
    """The log-probabilities of each pair's chosen and rejected answer, `(pairs, 2)`."""
    logprobs, _ = lm.completion_logprobs(model, *zip(*batch, strict=True))
    return logprobs.sum(1).reshape(-1, 2)


def loss(model: nn.Module, batch: list[Any], reference: mx.array, beta: float) -> Any:
    rewards = beta * (scores(model, batch) - reference)
    margins = rewards[:, 0] - rewards[:, 1]
    return -nn.log_sigmoid(margins).mean(), margins.mean()


def main(arguments: list[str] | None = None) -> list[tuple[float, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="JSON lines with prompt, chosen and rejected")
    parser.add_argument("--start-from", metavar="DIR", help="adapters to go on training")
    parser.add_argument("--adapter-path", type=Path, default=Path("adapters"))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args(arguments)

    model, tokenizer = load(options.model)[:2]
    if mx.default_device().type == mx.cpu:
        model.set_dtype(mx.float32)  # A CPU is slow in the half types.
    model.freeze()
    if options.start_from:
        config = json.loads(Path(options.start_from, "adapter_config.json").read_text())
        load_adapters(model, options.start_from)
    else:
        linear_to_lora_layers(model, (config := LORA)["num_layers"], LORA["lora_parameters"])
    print(lm.patch(model))

    def tokenized(row: dict[str, str]) -> Any:
        chat = [{"role": "user", "content": row["prompt"]}]
        texts = row["chosen"], row["rejected"]
        answers = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        return prompt, [[*answer, tokenizer.eos_token_id] for answer in answers]

    lines = options.data.read_text("utf-8-sig").split("\n") if options.data else []
    rows = [json.loads(line) for line in lines if line.strip()] if options.data else SUMS
    pairs, size = [*map(tokenized, random.Random(0).sample(rows, len(rows)))], options.batch_size
    batches = [pairs[i : i + size] for i in range(0, len(pairs), size)][: options.steps]
    # The reference is the model as it starts, with any adapters, so it is scored before training.
    references = [mx.array(scores(model, batch).tolist()) for batch in batches]

    optimizer, step = optimizers.Adam(options.learning_rate), nn.value_and_grad(model, loss)
    history = []
    for i in (bar := trange(options.steps)):
        n = i % len(batches)
        (value, margin), gradients = step(model, batches[n], references[n], options.beta)
        optimizer.update(model, gradients)
        mx.eval(model.parameters(), optimizer.state, value, margin)
        history.append((value.item(), margin.item()))
        bar.set_postfix(loss=history[-1][0], margin=history[-1][1])

    options.adapter_path.mkdir(parents=True, exist_ok=True)
    (options.adapter_path / "adapter_config.json").write_text(json.dumps(config))
    weights = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(options.adapter_path / "adapters.safetensors", weights)
    print(f"The preference margin went from {history[0][1]:.3f} to {history[-1][1]:.3f}.")
    return history


if __name__ == "__main__":
    main()
