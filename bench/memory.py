"""Measure `lm.fit`: its predictions, its longest rows, and its time beside checkpointing."""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner.trainer import default_loss
from tqdm import tqdm

from bench.models import METALS_ROUTE
from bench.shapes import GEMMA_4, QWEN_4B, QWEN_HYBRID, SHAPES, Shape, build
from mlx_ops import lm
from mlx_ops.families.benchmark import length_cut
from mlx_ops.lm.cli.phases import with_mlx_lms_checkpoints
from mlx_ops.lm.memory.plan import plan_for
from mlx_ops.lm.memory.step import Step
from mlx_ops.measure import timing
from mlx_ops.measure.tables import markdown
from mlx_ops.optimizers import Adam
from mlx_ops.runtime.trees import size_of
from mlx_ops.runtime.tuned import trying

MODELS = {
    "Qwen 3 4B, 4 bits": QWEN_4B,
    "Gemma 4 E2B": GEMMA_4,
    "Qwen 3.5 4B": QWEN_HYBRID,
    "Qwen 3 MoE": SHAPES["Qwen 3 MoE"],
}
SMALL_MAC = int(10.5 * 2**30)  # what a Mac with 16 GB recommends for its GPU
_AMPLE = 1 << 50
Rows = Iterator[dict[str, str]]


class Trainer:
    """A copy of a model, with a step that is compiled with its update, as in mlx-lm."""

    def __init__(self, stock: nn.Module, patched: bool = True, checkpoints: bool = False) -> None:
        self.model, self.optimizer = copy.deepcopy(stock).train(), Adam(1e-5)
        if patched:
            lm.patch(self.model, verify=False)
        if checkpoints:
            with_mlx_lms_checkpoints(self.model)
        self._loss = lm.loss if patched else default_loss
        self.optimizer.init(self.model.trainable_parameters())

    def step(self, length: int) -> Callable[[], Any]:
        """A step on one row, by the plan that the model has now."""
        state = [self.model.state, self.optimizer.state]

        @partial(mx.compile, inputs=state, outputs=state)
        def step(*batch: mx.array) -> mx.array:
            (value, _), gradients = nn.value_and_grad(self.model, self._loss)(self.model, *batch)
            self.optimizer.update(self.model, gradients)
            return value

        batch = mx.random.randint(0, 64, (1, length)), mx.array([[0, length]])
        return lambda: [step(*batch), state]

    def peak(self, length: int, steps: int = 2) -> int:
        """The most of some steps, with the weights and the optimizer's state."""
        mx.eval(state := [self.model.state, self.optimizer.state])
        step = self.step(length)
        return size_of(state) + max(timing.peak_bytes(step, ()) for _ in range(steps))

    def fit(self, length: int, memory: int) -> Any:
        return lm.fit(self.model, 1, length, memory=memory, optimizer=self.optimizer)


def _gib(size: float) -> str:
    return f"{size / 2**30:.3g}"


def predictions(shape: Shape) -> Rows:
    """The budgets are the peak without levers, the least that any plan takes, and their mean."""
    trainer = Trainer(build(shape, lora=True))
    step = Step(trainer.model, trainer.optimizer)
    for length in (each // length_cut() for each in (2048, 4096, 8192)):
        most, least = (plan_for(trainer.model, step, (1, length), n).peak for n in (_AMPLE, 1))
        for budget in (most, (most + least) // 2, least):
            row = {"Tokens": f"{length:,}", "Budget, GiB": _gib(budget)}
            predicted, peak = trainer.fit(length, budget).peak, trainer.peak(length)
            row |= {"Predicted": _gib(predicted), "Measured": _gib(peak)}
            yield row | {"Over by": f"{predicted / peak - 1:.1%}"}
    lm.unpatch(trainer.model)


def _longest(trainer: Trainer) -> str:
    """The most tokens, in multiples of 1,024, whose measured step fits a small Mac."""
    # Under so low a limit MLX always waits for the work in flight, so a step takes the least.
    earlier, unit = mx.set_memory_limit(size_of(trainer.model.state)), 1024

    def fits(units: int) -> bool:
        """With one more token for the last target, stock's attention on CUDA holds no scores."""
        return trainer.peak(units * unit + 1, steps=1) <= SMALL_MAC

    low, high = 0, 4
    try:
        while fits(high):
            low, high = high, high + high // 4
        while high - low > max(low // 16, 1):
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle) else (low, middle)
    except RuntimeError as error:  # On CUDA, MLX cannot launch stock's longer rows.
        return f"{low * unit:,}, and a longer row failed: {error}"
    finally:
        mx.set_memory_limit(earlier)
    return f"{low * unit:,}"


def longest(shape: Shape) -> Rows:
    """Stock comes last, since a launch that fails can leave the GPU unusable."""
    trainer = Trainer(stock := build(shape, lora=True))
    trainer.fit(found := trainer.fit(49152, SMALL_MAC).longest, SMALL_MAC)
    yield {"Step": f"`fit`, measured at {_gib(trainer.peak(found, 1))} GiB", "Tokens": f"{found:,}"}
    lm.unpatch(trainer.model)
    for name, patched in (("Patched", True), ("Stock", False)):
        tokens = _longest(Trainer(stock, patched, checkpoints=True))
        yield {"Step": f"{name}, with mlx-lm's checkpointing", "Tokens": tokens}


def _under_this_limit(step: Callable[[], Any]) -> Callable[[], Any]:
    """`step`, which first puts back MLX's memory limit as it is now. A plan may lower that."""
    limit = mx.get_memory_limit()
    return lambda: (mx.set_memory_limit(limit), step())[1]


def times(shape: Shape) -> Rows:
    """The baseline is the patched model, so the figures show the plan's own gain or cost."""
    cut = length_cut()
    every_layer = build(shape._replace(adapted_layers=shape.layers), lora=True)
    half = Trainer(every_layer).peak(4096 // cut) // 2
    for name, stock, length, budget, checkpoints in (
        ("Ample memory, over no plan", every_layer, 4096, _AMPLE, False),
        ("Half the memory, over checkpointing", every_layer, 4096, half, True),
        ("10.5 GiB, over checkpointing", build(shape, lora=True), 49152, SMALL_MAC, True),
    ):
        sides = Trainer(stock, checkpoints=checkpoints), Trainer(stock)
        steps = [_under_this_limit(sides[0].step(length // cut))]
        sides[1].fit(length // cut, budget)
        steps.append(_under_this_limit(sides[1].step(length // cut)))
        rounds = 3 if length == 4096 else 1  # A long step takes many seconds.
        baseline, fitted = timing.seconds([(step, ()) for step in steps], 1, rounds)
        lm.unpatch(sides[1].model)
        yield {"Case": name, "Tokens": f"{length // cut:,}", "Speed": f"{baseline / fitted:.2f}x"}


def main() -> None:
    measures = {each.__name__: each for each in (predictions, longest, times)}
    parser = argparse.ArgumentParser("python -m bench.memory", description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--model", choices=MODELS, default=next(iter(MODELS)))
    parser.add_argument("--metal-route", action="store_true", help="leave large products to MLX")
    options = parser.parse_args()
    if mx.default_device().type == mx.cpu:
        mx.disable_compile()
    found = measures[options.measure](MODELS[options.model])
    with trying(METALS_ROUTE if options.metal_route else {}):
        rows = [*tqdm(found, unit="row")]
    print(markdown([*rows[0]], [[*row.values()] for row in rows]))


if __name__ == "__main__":
    main()
