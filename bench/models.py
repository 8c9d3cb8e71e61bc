"""Models of real shapes with random weights, patched and stock. Needs mlx-lm."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner.trainer import default_loss, iterate_batches

from bench.shapes import GEMMA_4, SHAPES, VARIANTS, Shape, build
from mlx_ops import lm
from mlx_ops.families.benchmark import Case, length_cut
from mlx_ops.lm.cli.phases import decode, lora_step, train, with_mlx_lms_checkpoints
from mlx_ops.lm.packing.batches import counted_batches
from mlx_ops.ops.experts import launch_configs as experts
from mlx_ops.ops.quantized import launch_configs as quantized
from mlx_ops.runtime.tuned import BUILTIN, trying

Function = Callable[..., Any]

METALS_ROUTE = {
    experts.ROUTE.key(mx.bfloat16): dict.fromkeys(experts.KINDS, BUILTIN),
    quantized.ROUTE.key(mx.bfloat16): dict.fromkeys(quantized.BUCKETS, BUILTIN),
}


def pair(shape: Shape, lora: bool) -> list[nn.Module]:
    """The patched model and the stock one, on the same weights."""
    stock = build(shape, lora)
    # Both are copies, since Python calls a copied model about 1% more slowly than its original.
    lm.patch(patched := copy.deepcopy(stock), verify=False)
    return [patched, copy.deepcopy(stock)]


def prefill(model: nn.Module, tokens: mx.array) -> Any:
    return model.model(tokens)


def steps(shape: Shape) -> list[Function]:
    patched, stock = pair(shape, lora=True)
    return [lora_step(patched, lm.loss), lora_step(stock, default_loss)]


def by_route(route: dict[str, Any], step: Function, *batch: Any) -> Any:
    """With `METALS_ROUTE`, the large products stay with MLX's kernels, as they do on Metal."""
    return trying(route)(step)(*batch)


def _checkpointed_step(stock: nn.Module) -> Function:
    with_mlx_lms_checkpoints(model := copy.deepcopy(stock))
    return lora_step(model, default_loss)


def _with_checkpoints(name: str, shape: Shape, size: tuple[int, int], on_metal: bool) -> Case:
    """A LoRA step that is also compared with stock under `--grad-checkpoint`."""

    def inputs() -> list[Any]:
        patched, stock = pair(shape, lora=True)
        ours = partial(by_route, METALS_ROUTE if on_metal else {}, lora_step(patched, lm.loss))
        sides = ours, lora_step(stock, default_loss)
        return [*sides, _checkpointed_step(stock), _tokens(shape, size)]

    return model_case(name, shape, size, train, steps)._replace(
        group="Metal's route" if on_metal else "models",
        inputs=inputs,
        ours=lambda *given: train(given[0], given[3]),
        stock=lambda *given: train(given[1], given[3]),
        checkpointed=lambda *given: train(given[2], given[3]),
    )


def _tokens(shape: Shape, size: tuple[int, int]) -> mx.array:
    return mx.random.randint(0, shape.vocabulary // length_cut(), size)


def model_case(
    name: str, shape: Shape, size: tuple[int, int], run: Function, sides: Function
) -> Case:
    return Case(
        "models",
        name,
        size,
        mx.bfloat16,
        lambda: [*sides(shape), _tokens(shape, size)],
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
    cut, models = length_cut(), partial(pair, lora=False)
    for name, shape in (SHAPES | VARIANTS).items():
        rows, length = shape.batch
        usual = [(1, 2048), (1, 4096)] if name in SHAPES else []
        for batch in dict.fromkeys([*usual, shape.batch]):
            size = batch[0], batch[1] // cut + 1
            yield _with_checkpoints(f"{name}, LoRA step", shape, size, on_metal=False)
            if shape.quantization or shape.experts[0]:
                yield _with_checkpoints(f"{name}, LoRA step", shape, size, on_metal=True)
        if name in SHAPES:
            yield model_case(f"{name}, prefill", shape, (1, rows * length // cut), prefill, models)
            decoding = model_case(f"{name}, decoding", shape, (1, 16), decode, models)
            yield decoding._replace(repeats=max(96 // shape.layers, 10), memory=False)
    qwen, adapted = SHAPES["Qwen 3 1.7B"], partial(pair, lora=True)
    every_layer = qwen._replace(adapted_layers=qwen.layers)
    decoding = model_case(
        "Qwen 3 1.7B with adapters, decoding", every_layer, (1, 16), decode, adapted
    )
    yield decoding._replace(repeats=10, memory=False)
    yield model_case("Gemma 4 E2B, prefill", GEMMA_4, (1, 8192 // cut), prefill, models)
    longest = model_case("Gemma 4 E2B, LoRA step", GEMMA_4, (1, 16384 // cut + 1), train, steps)
    yield longest._replace(stock=None)
    yield from _packing()
