"""Checks whether a model gives each document of a packed row what it gives it alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_ops
from mlx_ops.lm.layers.examples import LIBRARIES, logits_for, new_caches, some_tokens, takes_caches
from mlx_ops.lm.layers.groups import Groups, Tokens, is_rope, rope_for
from mlx_ops.lm.layers.masks import Mask, as_stock, attending_modules, has_our_attention
from mlx_ops.lm.model_patch import PACKING_PARTS, prepare_for_packing
from mlx_ops.lm.packing.light import light_copy
from mlx_ops.ops.attention.shared_prompts import MAX_COMPLETIONS, MAX_PROMPTS
from mlx_ops.patching import forward
from mlx_ops.patching.copies import remembered, without_last_call
from mlx_ops.patching.patcher import parts_in
from mlx_ops.patching.table import find
from mlx_ops.patching.watcher import Watcher, distance, largest_distance

_FIRST, _SECOND = 5, 7  # the tokens of the check's two documents
_LONG_ROW = 1 << 14  # A model that packs rows this long needs no other check for shorter ones.
_CHEAP_SCORES = 1 << 18

# In float32, a result may move by this much, and by more where RoPE's angles are large.
_TOLERANCE, _TOLERANCE_PER_POSITION = 1e-4, 2.0**-22


class CannotPackError(ValueError):
    """A model cannot keep the documents of a row apart, for the reason in `cause`."""

    def __init__(self, op: str, cause: str) -> None:
        super().__init__(op, cause)
        self.op, self.cause = op, cause

    def __str__(self) -> str:
        return (
            f"[{self.op}] this model cannot take segments: {self.cause}. To pack, a model must "
            "take its mask from mlx-lm's create_attention_mask, pass that to "
            "mx.fast.scaled_dot_product_attention, and have only relative positions, as RoPE gives."
        )


class _EmptyCache:
    """Stands for a KV cache. It holds no earlier keys, and so only moves a row's positions."""

    def __init__(self, offset: int, updates: list[int]) -> None:
        self.offset, self._updates = offset, updates

    def __getitem__(self, _: int) -> "_EmptyCache":
        return self

    def update_and_fetch(self, *latest: mx.array) -> tuple[mx.array, ...]:
        self._updates.append(1)
        self._latest = latest
        return latest

    def keys_and_values(self) -> tuple[mx.array, ...]:
        """For a layer that shares those of another."""
        return self._latest


def _is_a(layer_cache: Any, name: str) -> bool:
    return any(type(layer_cache) is find(f"{each}.models.cache.{name}") for each in LIBRARIES)


def _emptied(layer_cache: Any, offset: int, updates: list[int]) -> Any:
    """A recurrent layer has no positions, and so keeps its own cache."""
    if _is_a(layer_cache, "CacheList"):
        return [_emptied(each, offset, updates) for each in layer_cache.caches]
    return layer_cache if _is_a(layer_cache, "ArraysCache") else _EmptyCache(offset, updates)


def _joined(first: mx.array, second: mx.array, start: int = 0) -> mx.array:
    """One output for both documents. They differ in length, which shows the axis of the tokens."""
    axis = next((i for i, size in enumerate(first.shape) if size != second.shape[i]), None)
    if axis is None:
        return first
    return mx.concatenate([first, second[(*[slice(None)] * axis, slice(start, None))]], axis)


def _hides_the_first_document(mask: Mask) -> bool:
    if not isinstance(array := as_stock(mask), mx.array) or array.ndim < 2:
        return False
    part = array[..., -1, :_FIRST]
    return not (part if part.dtype == mx.bool_ else part > -1e4).any()


class _Documents:
    """Two documents, alone and in one row. Its methods say what goes wrong, or give None."""

    def __init__(self, model: nn.Module, device: mx.Device) -> None:
        self._watcher, self._segments = Watcher(), mx.array([[0] * _FIRST + [1] * _SECOND])
        self._model = light_copy(model, self._prepared, device)
        self._documents = [some_tokens(_FIRST), some_tokens(_SECOND, 2)]
        self._alone = list(map(_joined, *map(self._outputs, self._documents)))

    def _prepared(self, module: nn.Module) -> Any:
        if is_rope(module):
            return rope_for(module, lambda: forward.current().segments)
        return self._watcher.watch(module) if "attention" in parts_in(module, False) else module

    def _outputs(self, tokens: mx.array, expected: Any = (), **options: Any) -> list[mx.array]:
        model = without_last_call(self._model)
        return self._watcher.run(lambda: logits_for(model, tokens, **options), expected)

    def _caches(self, offset: int, updates: list[int]) -> list[Any]:
        return [_emptied(each, offset, updates) for each in new_caches(self._model)]

    @cached_property
    def _alone_with_caches(self) -> list[mx.array]:
        """Some models, such as Gemma 3n, compute something else when they have caches."""
        outputs = (self._outputs(each, cache=self._caches(0, [])) for each in self._documents)
        return list(map(_joined, *outputs))

    def _in_one_row(
        self, alone: list[mx.array], offset: int, **options: Any
    ) -> tuple[bool, list[Mask]]:
        masks: list[Mask] = []
        with forward.entered(segments=self._segments, masks=masks):
            got = self._outputs(mx.concatenate(self._documents, 1), alone, **options)
        return largest_distance(got, alone) <= _TOLERANCE + offset * _TOLERANCE_PER_POSITION, masks

    def in_a_short_row(self) -> str | None:
        if any(mx.isnan(output).any() for output in self._alone):
            return "it gives NaN on the check's made-up weights, so nothing shows that it can"
        if self._in_one_row(self._alone, 0)[0]:
            return None
        rows = [mx.concatenate([some_tokens(_FIRST, k), self._documents[1]], 1) for k in (0, 1)]
        with forward.entered(segments=self._segments):
            second = [self._outputs(row)[-1][:, _FIRST:] for row in rows]
        if distance(*second) > _TOLERANCE:
            return "a document affects the next, as through a recurrent state or a mask of its own"
        return "a document's results depend on where it starts, as with absolute positions"

    def at_the_end_of(self, length: int) -> str | None:
        updates: list[int] = []
        if takes_caches(self._model):
            caches = self._caches(offset := max(length - _FIRST - _SECOND, 0), updates)
            same, masks = self._in_one_row(self._alone_with_caches, offset, cache=caches)
        else:  # Nothing short of a long row would move its positions.
            same, masks = self._in_one_row(self._alone, 0)
        # Attention that is not ours may be right on a few tokens, and sparse on more.
        if sum(map(_hides_the_first_document, masks)) < max(len(masks), len(updates)):
            return "some of its attention is not patched, or makes its own mask"
        if same:
            return None
        return (
            f"in rows of {length} tokens a document's results depend on where it starts, as when "
            "RoPE is scaled beyond the trained length. Shorter rows may do"
        )

    def shares_a_prompt(self) -> bool:
        """Whether two completions can follow one prompt in a row."""
        prompt, answers = self._documents[0], [some_tokens(6, 2), some_tokens(4, 5)]
        alone = (self._outputs(mx.concatenate([prompt, each], 1)) for each in answers)
        want = [_joined(a, b, _FIRST) for a, b in zip(*alone, strict=True)]
        row = Groups([np.array(prompt[0])], [[np.array(each[0]) for each in answers]])
        with forward.entered(segments=row):
            return largest_distance(self._outputs(row.tokens, want), want) <= _TOLERANCE


@dataclass
class _Verdict:
    """The longest row that has passed, and the shortest that has failed, with the cause."""

    passed: int = 0
    failed: float = float("inf")
    cause: str = ""


def _new_verdict(model: nn.Module) -> _Verdict:
    if not PACKING_PARTS & parts_in(model):
        return _Verdict(0, 0, "none of its attention is patched. Call mlx_ops.lm.patch first")
    if not all(map(has_our_attention, attending_modules(model) or ())):
        return _Verdict(0, 0, "some of its attention is not patched")
    return _Verdict()


@contextmanager
def _on_the_cpu() -> Iterator[mx.Device]:
    """Runs on the CPU with the reference ops. It gives the device that was the default."""
    device = mx.default_device()
    with forward.apart(any_size=True), mx.stream(mx.cpu), mlx_ops.use_backend("reference"):
        yield device


def _check(op: str, model: nn.Module, length: int, verdict: _Verdict) -> None:
    with _on_the_cpu() as device:
        try:
            rows = _Documents(model, device)
            if not verdict.passed and (cause := rows.in_a_short_row()):
                verdict.failed, verdict.cause = 0, cause
                return
            for each in dict.fromkeys((max(length, _LONG_ROW), length)):
                if (cause := rows.at_the_end_of(each)) is None:
                    verdict.passed = each
                    return
                verdict.failed, verdict.cause = each, cause
        except MemoryError:
            raise
        except Exception as error:  # It may be a passing one, and so is not remembered.
            cause = f"it could not be run on a packed row ({type(error).__name__}: {error})"
            raise CannotPackError(op, cause) from error


def check_packable(op: str, model: nn.Module, length: int) -> None:
    """Raise ValueError unless the model keeps documents apart in rows of this length."""
    prepare_for_packing(model)
    verdict = remembered(model, _new_verdict)
    if verdict.passed < length < verdict.failed:
        _check(op, model, length, verdict)
    if length >= verdict.failed:
        raise CannotPackError(op, verdict.cause)


def _shares_prompts(model: nn.Module) -> bool:
    with _on_the_cpu() as device:
        try:
            return _Documents(model, device).shares_a_prompt()
        except (ValueError, TypeError):  # The model's RoPE may not take a position for each token.
            return False


def _has_too_many_scores(
    row: Groups, prompts: list[Tokens], completions: list[list[Tokens]]
) -> bool:
    """Attention's reference skips no block, so a long row can cost more than repeating prompts."""
    pairs = zip(prompts, completions, strict=True)
    repeated = sum((len(prompt) + len(each)) ** 2 for prompt, group in pairs for each in group)
    return row.ids.size**2 > max(4 * repeated, _CHEAP_SCORES)


def shared_row(model: Any, prompts: list[Tokens], completions: list[list[Tokens]]) -> Groups | None:
    """The row in which completions share their prompts, if the model takes it."""
    too_many = len(prompts) >= MAX_PROMPTS or max(map(len, completions)) > MAX_COMPLETIONS
    if too_many or not isinstance(model, nn.Module):
        return None
    row = Groups(prompts, completions)
    if mlx_ops.backend() == "reference" and _has_too_many_scores(row, prompts, completions):
        return None
    try:
        check_packable("", model, row.ids.size)
    except CannotPackError:
        return None
    return row if remembered(model, _shares_prompts) else None
