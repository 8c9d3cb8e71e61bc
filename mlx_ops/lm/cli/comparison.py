"""Times a model as stock, patched, and patched without each part."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.tuner import trainer, utils
from tqdm import tqdm

from mlx_ops.lm import loss, model_patch
from mlx_ops.lm.cli import phases
from mlx_ops.lm.layers.table import GATED_DELTA, PARTS
from mlx_ops.lm.memory.layers import layers_of
from mlx_ops.lm.memory.search import choices
from mlx_ops.lm.model_patch import patch_parts
from mlx_ops.measure import timing
from mlx_ops.patching.copies import rebuilt
from mlx_ops.patching.levers import model_levers
from mlx_ops.patching.patcher import parts_in
from mlx_ops.patching.subclasses import labels_in
from mlx_ops.patching.table import Parts
from mlx_ops.patching.verification import coarsest_type
from mlx_ops.patching.watcher import largest_distance
from mlx_ops.runtime.backends import backend
from mlx_ops.runtime.trees import arrays_in

TRAINING, PACKED, PREFILL, DECODING = PHASES = ("LoRA step", "Packed step", "Prefill", "Decoding")
_STEPS = TRAINING, PACKED
LOSS = "lm.loss"  # It is no part of the patch, but a variant can go without it.
DECODED_TOKENS = 16
MAX_LOOPED_TOKENS = 32  # With more, mlx-lm's loop over tokens takes minutes to compile or to run.
MARGIN = 1.02  # Times closer than this are level.

# Each phase is timed for at least `MIN_ROUNDS`, and then until its seconds or rounds run out.
MIN_ROUNDS, MAX_ROUNDS, SECONDS = 3, 60, 5.0

# How far whole results may differ, by the coarsest type among the weights. Rounding errors add up
# over the layers, and a token that is routed to another expert moves a gradient by more.
TOLERANCES = {mx.bfloat16: 0.25, mx.float16: 0.1, mx.float32: 0.02}

_LORA_B_SIZE = 1e-3  # about what some hundred steps give
MUCH_MEMORY = 1.1  # A part is worth some time if the peak is this many times as high without it.


class Result(NamedTuple):
    """One variant in one phase. `difference` is from stock's results, relative to their size."""

    seconds: float
    peak_bytes: int
    difference: float


Results = dict[Parts, Result]  # by the parts that are ours, among them `LOSS`


class Training(NamedTuple):
    """How the steps train, as `lora`'s flags say."""

    layers: int = phases.LORA_LAYERS
    checkpoints: bool = False
    packs: bool = False


def _with_checkpoints(model: nn.Module, shape: tuple[int, ...], is_ours: bool) -> None:
    """Checkpoint this copy's layers as our `lora` does, or else as mlx-lm's does."""
    if is_ours:
        model_levers.install(model, choices(layers_of(model), shape[0], shape[1], True)[0], 0)
    else:
        phases.with_mlx_lms_checkpoints(model)


def _with_adapters(model: nn.Module, layers: int) -> nn.Module:
    """A copy to train, with its own adapters or else ones of mlx-lm's default size."""
    copy: nn.Module = rebuilt(model).freeze()
    if any("lora_a" in module for module in copy.modules()):
        copy.unfreeze(keys=["lora_a", "lora_b", "m"])
    else:
        utils.linear_to_lora_layers(copy, min(layers, len(copy.layers)), phases.LORA)
    # Where `lora_b` is zero, so is the gradient of `lora_a`, however wrong its kernel is.
    for module in copy.modules():
        if isinstance(b := module.get("lora_b"), mx.array) and not b.any():
            module.lora_b = mx.random.normal(b.shape, b.dtype, scale=_LORA_B_SIZE)
    mx.eval(copy.parameters())
    return copy


def _times(calls: list[Callable[[], Any]], bar: "tqdm[Any]") -> list[float]:
    """The median seconds of each call. They take turns, so that drift falls on all alike."""
    times: list[list[float]] = [[] for _ in calls]
    start = time.perf_counter()
    for done in range(MAX_ROUNDS):
        if done >= MIN_ROUNDS and time.perf_counter() > start + SECONDS:
            break
        for k in range(len(calls)):
            turn, before = (k + done) % len(calls), time.perf_counter()
            mx.eval(calls[turn]())
            times[turn].append(time.perf_counter() - before)
        bar.refresh()
    return [statistics.median(each) for each in times]


def _looped_phases(patched: nn.Module, tokens: int) -> tuple[str, ...]:
    """The phases that stock would take too long over. On Metal it has a kernel for prefill."""
    loops = any(GATED_DELTA in labels_in(type(module)) for module in patched.modules())
    if not loops or tokens <= MAX_LOOPED_TOKENS:
        return ()
    return _STEPS if backend() == "metal" else (*_STEPS, PREFILL)


class Comparison:
    """The variants of one model, which share its weights. The model itself is not changed.

    Attributes:
        report: What `patch` says of the model with its adapters.
        parts: The parts that the patch replaces in it.
        looped: The phases in which every variant has our recurrent layers, even the stock one.
        tolerance: The largest difference that counts as agreement.
        results: For each phase that has run, the results of each variant.
    """

    def __init__(
        self,
        model: nn.Module,
        tokens: mx.array,
        training: Training,
        skip: Collection[str],
        verify: bool = True,
    ) -> None:
        self._models = dict.fromkeys(PHASES, model) | dict.fromkeys(
            _STEPS, _with_adapters(model, training.layers)
        )
        self._training = training
        self._tokens, self._skips_loss = tokens, Parts(skip) & {model_patch.LOSS}
        patched = rebuilt(self._models[TRAINING])
        self.report = patch_parts(patched, Parts(skip), (), verify)
        self.parts = [part for part in PARTS if part in parts_in(patched)]
        self.tolerance = TOLERANCES[coarsest_type(model)]
        self.results: dict[str, Results] = {}
        self._calls: dict[tuple[str, Parts], Callable[[], Any]] = {}
        self._applies = dict.fromkeys(_STEPS, Parts([*self.parts, LOSS]))
        patch_parts(untrained := rebuilt(model), Parts(PARTS) - Parts(self.parts), (), verify=False)
        self._applies |= dict.fromkeys((PREFILL, DECODING), parts_in(untrained))
        self.looped = _looped_phases(patched, tokens.shape[1] - 1)
        self._needed = Parts(["recurrent"] if self.looped else [])
        self._applies |= {phase: self._applies[phase] - self._needed for phase in self.looped}

    def variant(self, phase: str, without: Collection[str] = ()) -> Parts:
        return self._applies[phase] - Parts(without)

    def judged_parts(self, phase: str) -> list[str]:
        """The parts whose contribution a phase measures. A packed step needs several at once."""
        parts = () if phase == PACKED else (*self.parts, LOSS)
        return [part for part in parts if part in self.variant(phase)]

    def variants(self, phase: str) -> list[Parts]:
        """Stock, the patched model, and that without each of its parts."""
        others = (self.variant(phase, [part]) for part in self.judged_parts(phase))
        return list(dict.fromkeys([Parts(), self.variant(phase), *others]))

    def _call(self, phase: str, parts: Parts) -> Callable[[], Any]:
        if (phase, parts) not in self._calls:
            ours = parts | self._needed if phase in self.looped else parts
            patch_parts(
                model := rebuilt(self._models[phase]),
                Parts(PARTS) - ours | self._skips_loss,
                (),
                verify=False,
            )
            if phase in _STEPS and self._training.checkpoints:
                _with_checkpoints(model, self._tokens.shape, LOSS in parts)
            if phase in _STEPS:
                step = phases.lora_step(
                    model.train(), loss if LOSS in parts else trainer.default_loss
                )
                documents = partial(phases.train_on_documents, packs=LOSS in parts)
                call = partial(documents if phase == PACKED else phases.train, step, self._tokens)
            elif phase == PREFILL:
                call = partial(phases.prefill, model, self._tokens[:1, 1:])
            else:
                call = partial(phases.decode, model, self._tokens[:1, :DECODED_TOKENS])
            self._calls[phase, parts] = call
        return self._calls[phase, parts]

    def run_once(self, phase: str) -> None:
        """Run the patched model, which compiles its kernels."""
        mx.eval(self._call(phase, self.variant(phase))())

    def why_stock_fails(self, phase: str, bar: "tqdm[Any]") -> str | None:
        """What stock raises, as it does out of memory or on a model that it cannot train."""
        bar.set_description(f"{phase}: compiling")
        try:
            mx.eval(self._call(phase, Parts())())
        except (RuntimeError, ValueError, AttributeError) as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _by_kind(self, value: mx.array, gradients: mx.array) -> list[mx.array]:
        """A step's loss, and its gradients for each kind of weight, since those differ in size."""
        weights = dict(tree_flatten(self._models[TRAINING].trainable_parameters()))
        ends = [*accumulate(weight.size for weight in weights.values())]
        kinds = defaultdict(list)
        for name, gradient in zip(weights, mx.split(gradients, ends[:-1]), strict=True):
            kinds[name.rpartition(".")[2]].append(gradient)
        return [value, *map(mx.concatenate, kinds.values())]

    def run(self, phase: str, variants: list[Parts], bar: "tqdm[Any]") -> Results:
        """Measure variants. Their differences are from the first."""
        calls, outputs, peaks = [self._call(phase, parts) for parts in variants], [], []
        for call in calls:
            bar.set_description(f"{phase}: compiling")
            mx.eval(found := arrays_in([call()]))
            outputs.append(self._by_kind(*found) if phase in _STEPS else found)
            peaks.append(max(timing.peak_bytes(call, []) for _ in range(2)))
            bar.update()
        bar.set_description(f"{phase}: timing")
        differences = [largest_distance(each, outputs[0]) for each in outputs]
        results = map(Result, _times(calls, bar), peaks, differences)
        bar.update()
        timing.release()
        return dict(zip(variants, results, strict=True))

    @property
    def _judged(self) -> dict[str, Results]:
        return {phase: results for phase, results in self.results.items() if phase != PACKED}

    def gain(self, phase: str, part: str) -> float:
        """The time without a part over the time with it."""
        results = self.results[phase]
        return results[self.variant(phase, [part])].seconds / results[self.variant(phase)].seconds

    def losing_parts(self, bar: "tqdm[Any]") -> list[str]:
        """The parts that only cost time, and then more until no phase is slower than stock."""
        lean = Parts(filter(self._saves_much_memory, self.parts))
        lean |= model_patch.PACKING_PARTS if self._training.packs else Parts()
        kept = self._needed | lean | {LOSS}
        optional = [part for part in self.parts if part not in kept]
        losing = [part for part in optional if self._only_costs_time(part, bar)]
        while (phase := self._slow_phase(losing, lean, bar)) is not None:
            left = self.variant(phase, [*losing, *kept])
            losing.append(min(sorted(left), key=partial(self.gain, phase)))
        return losing

    def _saves_much_memory(self, part: str) -> bool:
        """Whether it saves a larger share of some phase's memory than it costs of any's time."""
        least = max(MUCH_MEMORY, *(1 / self.gain(phase, part) for phase in self._judged))
        return any(
            results[self.variant(phase, [part])].peak_bytes
            > least * results[self.variant(phase)].peak_bytes
            for phase, results in self._judged.items()
        )

    def _is_slower(self, phase: str, parts: Parts, than: Parts, bar: "tqdm[Any]") -> bool:
        """Whether one variant is slower than another. It may be noise, so it must show twice."""

        def shows(results: Results) -> bool:
            return results[parts].seconds > MARGIN * results[than].seconds

        known = self.results[phase]
        if parts == than or ({parts, than} <= known.keys() and not shows(known)):
            return False
        bar.total = bar.n + 3
        return shows(self.run(phase, [than, parts], bar))

    def _only_costs_time(self, part: str, bar: "tqdm[Any]") -> bool:
        return all(self.gain(phase, part) < MARGIN for phase in self._judged) and any(
            self._is_slower(phase, self.variant(phase), self.variant(phase, [part]), bar)
            for phase in self._judged
        )

    def _slow_phase(self, without: list[str], lean: Parts, bar: "tqdm[Any]") -> str | None:
        """A phase that is slower than stock with the `lean` parts, and has a part to give up."""
        for phase in self._judged:
            parts = self.variant(phase, without)
            optional = parts - lean - self._needed - {LOSS}
            if optional and self._is_slower(phase, parts, parts & lean, bar):
                return phase
        return None
