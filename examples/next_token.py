"""Decode with our log_softmax and with stock MLX's, and show that the tokens are the same.

Needs the `lm` extra, and downloads a 270 MB model the first time.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import load
from mlx_lm.models.cache import make_prompt_cache

import mlx_ops


def decode(
    model: Any, prompt: list[int], count: int, log_softmax: Callable[[mx.array], mx.array]
) -> list[tuple[int, float]]:
    """The likeliest next token and its log-probability, `count` times over."""
    cache, tokens, found = make_prompt_cache(model), mx.array([prompt]), []
    for _ in range(count):
        log_p = log_softmax(model(tokens, cache=cache)[:, -1])
        tokens = mx.argmax(log_p, -1, keepdims=True)
        found.append((int(tokens.sum()), float(log_p.max())))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--save-logits", metavar="FILE.npz", help="for pytest --logits")
    options = parser.parse_args()

    model, tokenizer = load(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    ours = decode(model, prompt, options.tokens, partial(mlx_ops.log_softmax, dtype=mx.float32))
    stock = decode(model, prompt, options.tokens, lambda x: nn.log_softmax(x.astype(mx.float32)))

    print(f"{f'mlx_ops ({mlx_ops.backend()})':<28}stock MLX")
    for pair in zip(ours, stock, strict=True):
        print("    ".join(f"{tokenizer.decode([t])!r:<15}{log_p:9.5f}" for t, log_p in pair))
    same = [token for token, _ in ours] == [token for token, _ in stock]
    print("The tokens are the same." if same else "The tokens differ.")
    if options.save_logits:
        text = mx.array(prompt + [token for token, _ in ours])
        mx.savez(
            options.save_logits,
            logits=model(text[None, :-1])[0].astype(mx.float32),
            targets=text[1:],
        )
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
