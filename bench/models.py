"""Models of real shapes with random weights, patched and stock. Needs mlx-lm."""

import copy
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm.tuner.trainer import default_loss, iterate_batches
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_ops import lm
from mlx_ops.lm._batches import counted_batches
from mlx_ops.lm._phases import LORA, LORA_LAYERS, decode, lora_step, train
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
        linear_to_lora_layers(stock, min(LORA_LAYERS, len(stock.layers)), LORA)
    mx.eval(stock.parameters())
    # Both are copies, since Python calls a copied model about 1% more slowly than its original.
    lm.patch(patched := copy.deepcopy(stock))
    return [patched, copy.deepcopy(stock)]


def _prefill(model: nn.Module, tokens: mx.array) -> Any:
    return model.model(tokens)


def steps(shape: Shape) -> list[Function]:
    patched, stock = _pair(shape, lora=True)
    return [lora_step(patched, lm.loss), lora_step(stock, default_loss)]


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


def _packing() -> Iterator[Case]:
    """One pass over documents of log-normal length, which fill two packed batches.

    Stock sorts them into batches of four. Its longest batch takes the memory of five packed rows.
    The second case has the patched model on both sides, and so shows what packing itself gains.
    """
    shape, longest, rows = SHAPES["Qwen 3 1.7B"], 2048 // length_cut(), 5
    generator, tokens = np.random.default_rng(0), 0
    data: list[tuple[np.ndarray, int]] = []
    while tokens < 0.93 * 2 * rows * longest or len(data) % 4:
        length = int(np.clip(generator.lognormal(np.log(longest / 6), 1.0), 2, longest))
        data.append((generator.integers(0, shape.vocabulary // length_cut(), length), 0))
        tokens += length
    case = Case(
        "packing",
        f"Qwen 3 1.7B, {len(data)} documents",
        (rows, longest),
        mx.bfloat16,
        lambda: [
            *steps(shape),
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
    yield case
    yield case._replace(
        name=f"{case.name}, against the patch alone",
        inputs=lambda: [
            *[steps(shape)[0]] * 2,
            [*lm.packed_batches(data, rows, longest)],
            [*counted_batches(data, 4, longest)],
        ],
    )


def model_cases() -> Iterator[Case]:
    cut, models = length_cut(), partial(_pair, lora=False)
    for name, shape in SHAPES.items():
        rows, length = shape.batch
        yield _case(f"{name}, LoRA step", shape, (rows, length // cut + 1), train, steps)
        yield _case(f"{name}, prefill", shape, (1, rows * length // cut), _prefill, models)
        yield _case(f"{name}, decoding", shape, (1, 16), decode, models)._replace(
            repeats=6, memory=False
        )
    yield from _packing()
