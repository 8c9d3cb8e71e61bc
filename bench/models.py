"""Models of real shapes with random weights, patched and stock. Needs mlx-lm."""

import copy
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.trainer import default_loss, iterate_batches
from mlx_lm.tuner.utils import linear_to_lora_layers

from bench.harness import leaves
from mlx_ops import lm
from mlx_ops.testing.families.benchmark import Case, length_cut

Function = Callable[..., Any]


class Shape(NamedTuple):
    """A model with a tied head, and the batch that it trains on."""

    architecture: str
    layers: int
    hidden: int
    mlp: int
    heads: tuple[int, int, int]  # for queries, for keys, and their size
    vocabulary: int
    batch: tuple[int, int]


SHAPES = {
    "Gemma 3 1B": Shape("gemma3_text", 26, 1152, 6912, (4, 1, 256), 262144, (1, 8192)),
    "Qwen 3 1.7B": Shape("qwen3", 28, 2048, 6144, (16, 8, 128), 151936, (1, 4064)),
    "Gemma 2 2B": Shape("gemma2", 26, 2304, 9216, (8, 4, 256), 256000, (2, 2048)),
}


def _pair(shape: Shape, lora: bool) -> list[nn.Module]:
    """The patched model and the stock one, on the same weights, shrunk to fit the device."""
    cut, module = length_cut(), importlib.import_module(f"mlx_lm.models.{shape.architecture}")
    config = {
        "model_type": shape.architecture,
        "num_hidden_layers": max(shape.layers // cut, 6),
        "hidden_size": shape.hidden // cut,
        "intermediate_size": shape.mlp // cut,
        "num_attention_heads": shape.heads[0],
        "num_key_value_heads": shape.heads[1],
        "head_dim": shape.heads[2] // cut,
        "query_pre_attn_scalar": shape.heads[2] // cut,
        "vocab_size": shape.vocabulary // cut,
        "sliding_window": 512 // cut,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    }
    stock = module.Model(module.ModelArgs.from_dict(config))
    if "lm_head" in stock:  # Gemma 3 ties its head on loading weights that have none.
        stock.sanitize({})
    if "gemma" in shape.architecture:
        # Its norms multiply by 1 + weight. At twice the size, rounding errors grow without bound.
        stock.update(tree_map(lambda w: w if w.ndim > 1 else mx.zeros_like(w), stock.parameters()))
    stock.set_dtype(mx.bfloat16)
    stock.freeze()
    if lora:
        linear_to_lora_layers(
            stock, min(16, len(stock.layers)), {"rank": 8, "scale": 20.0, "dropout": 0.0}
        )
    mx.eval(stock.parameters())
    # Both are copies, since Python calls a copied model about 1% more slowly than its original.
    lm.patch(patched := copy.deepcopy(stock))
    return [patched, copy.deepcopy(stock)]


def _prefill(model: nn.Module, tokens: mx.array) -> Any:
    return model.model(tokens)


def _decode(model: nn.Module, tokens: mx.array) -> Any:
    """One token after another, each sent off while the one before runs, as mlx-lm does."""
    cache, logits = make_prompt_cache(model), None
    for position in range(tokens.shape[1]):
        before, logits = logits, model(tokens[:, position : position + 1], cache)
        mx.async_eval(logits)
        mx.eval(before)
    return logits


def _compiled_step(model: nn.Module, loss: Function) -> Function:
    """A LoRA step. Its learning rate is 0, so that every round sees the same weights."""
    optimizer = optimizers.Adam(0.0)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]

    def step(*batch: mx.array) -> list[mx.array]:
        (value, _), gradients = nn.value_and_grad(model, loss)(model, *batch)
        optimizer.update(model, gradients)
        return [value, mx.concatenate([g.flatten() for g in leaves(gradients)])]

    compiled = mx.compile(step, inputs=state, outputs=state)
    return lambda *batch: mx.depends(compiled(*batch), leaves(state))


def _steps(shape: Shape) -> list[Function]:
    patched, stock = _pair(shape, lora=True)
    return [_compiled_step(patched, lm.loss), _compiled_step(stock, default_loss)]


def _train(step: Function, tokens: mx.array) -> Any:
    return step(tokens, mx.array([[0, tokens.shape[1]]] * len(tokens)))


def _case(name: str, shape: Shape, size: tuple[int, int], run: Function, sides: Function) -> Case:
    return Case(
        "models",
        name,
        size,
        mx.bfloat16,
        lambda: [*sides(shape), mx.random.randint(0, shape.vocabulary // length_cut(), size)],
        lambda ours, _, tokens: run(ours, tokens),
        lambda _, stock, tokens: run(stock, tokens),
        batch=1,
        memory=True,
        exclusive=True,
        tolerance=0.25,  # two orders of rounding, through dozens of bfloat16 layers
    )


def _epoch(step: Function, batches: list[Any]) -> mx.array:
    """The mean of the batches' losses."""
    losses = []
    for batch in batches:
        mx.eval(results := step(*batch))
        losses.append(results[0])
    return mx.stack(losses).mean()


def _packing() -> Case:
    """One pass over documents of log-normal length, which fill two packed batches.

    Stock sorts them into batches of four. Its longest batch takes the memory of five packed rows.
    """
    shape, longest, rows = SHAPES["Qwen 3 1.7B"], 2048 // length_cut(), 5
    generator, tokens = np.random.default_rng(0), 0
    data: list[tuple[np.ndarray, int]] = []
    while tokens < 0.93 * 2 * rows * longest or len(data) % 4:
        length = int(np.clip(generator.lognormal(np.log(longest / 6), 1.0), 2, longest))
        data.append((generator.integers(0, shape.vocabulary // length_cut(), length), 0))
        tokens += length
    return Case(
        "packing",
        f"Qwen 3 1.7B, {len(data)} documents",
        (rows, longest),
        mx.bfloat16,
        lambda: [
            *_steps(shape),
            [*lm.packed_batches(data, rows, longest)],
            [*iterate_batches(data, 4, longest)],
        ],
        lambda ours, _, packed, __: _epoch(ours, packed),
        lambda _, stock, __, by_length: _epoch(stock, by_length),
        batch=1,
        memory=True,
        exclusive=True,
        tokens=tokens,
    )


def model_cases() -> Iterator[Case]:
    cut, models = length_cut(), partial(_pair, lora=False)
    for name, shape in SHAPES.items():
        rows, length = shape.batch
        yield _case(f"{name}, LoRA step", shape, (rows, length // cut + 1), _train, _steps)
        yield _case(f"{name}, prefill", shape, (1, rows * length // cut), _prefill, models)
        yield _case(f"{name}, decoding", shape, (1, 16), _decode, models)._replace(
            repeats=6, memory=False
        )
    yield _packing()
