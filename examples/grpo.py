"""GRPO with LoRA. The reward is for naming the right capital, and for being brief."""

import argparse
import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from tqdm import trange

from mlx_ops import lm

LORA: Any = {"num_layers": 8, "lora_parameters": {"rank": 8, "scale": 20.0, "dropout": 0.0}}
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima"}


def sample(model: Any, prompt: list[int], count: int, length: int, ends: Any) -> list[list[int]]:
    """Completions, each up to and with its first end token. That may be the pad token too."""
    cache, tokens, columns = make_prompt_cache(model), mx.array([prompt] * count), []
    for _ in range(length):
        tokens = mx.random.categorical(model(tokens, cache=cache)[:, -1])[:, None]
        columns.append(tokens[:, 0].tolist())
    rows: list[Any] = [*zip(*columns, strict=True)]
    stops = [next((i + 1 for i, t in enumerate(row) if t in ends), length) for row in rows]
    return [list(row[:stop]) for row, stop in zip(rows, stops, strict=True)]


def advantages(rewards: mx.array) -> mx.array:
    """For `(prompts, completions)`. A group whose rewards are equal gets zeros."""
    rewards = rewards - rewards[:, :1]
    return (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)


def loss(model: nn.Module, prompts: Any, completions: Any, rewards: mx.array, beta: float) -> Any:
    logprobs, mask = lm.completion_logprobs(model, prompts, completions)
    with lm.without_adapters(model):
        reference, _ = lm.completion_logprobs(model, prompts, completions)
    # There is one update for each sampling, so the ratio to the sampling policy is 1 and unclipped.
    ratio, gap = mx.exp(logprobs - mx.stop_gradient(logprobs)), reference - logprobs
    terms = beta * (mx.exp(gap) - gap - 1) - ratio * advantages(rewards).reshape(-1, 1)
    return ((terms * mask).sum(1) / mask.sum(1)).mean()


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapter-path", type=Path, default=Path("adapters"))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=24)
    parser.add_argument("--beta", type=float, default=0.02, help="the weight of the KL penalty")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args(arguments)

    mx.random.seed(0)
    model, tokenizer = load(options.model)[:2]
    if mx.default_device().type == mx.cpu:
        model.set_dtype(mx.float32)  # A CPU is slow in the half types.
    model.freeze()
    linear_to_lora_layers(model, LORA["num_layers"], LORA["lora_parameters"])
    print(lm.patch(model))
    chats = [[{"role": "user", "content": f"What is the capital of {c}?"}] for c in CAPITALS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
    limits = options.group_size, options.max_tokens, tokenizer.eos_token_ids

    optimizer, step = optimizers.Adam(options.learning_rate), nn.value_and_grad(model, loss)
    history: list[Any] = []
    for _ in (bar := trange(options.steps)):
        groups = [sample(model, prompt, *limits) for prompt in prompts]
        pairs = zip(CAPITALS.values(), groups, strict=True)
        right = mx.array([[city in tokenizer.decode(c) for c in group] for city, group in pairs])
        rewards = right - mx.array([[*map(len, group)] for group in groups]) / options.max_tokens
        optimizer.update(model, step(model, prompts, groups, rewards, options.beta)[1])
        mx.eval(model.parameters(), optimizer.state)
        history.append(rewards.mean().item())
        bar.set_postfix(reward=history[-1])

    options.adapter_path.mkdir(parents=True, exist_ok=True)
    (options.adapter_path / "adapter_config.json").write_text(json.dumps(LORA))
    weights = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(options.adapter_path / "adapters.safetensors", weights)
    print(f"The mean reward went from {history[0]:.3f} to {history[-1]:.3f}.")
    return history


if __name__ == "__main__":
    main()
