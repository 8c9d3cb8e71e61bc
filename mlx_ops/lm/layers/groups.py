"""A packed row that holds each prompt once, followed by the completions that share it.

The model runs once on it, and has no padding to compute. A copy of each RoPE layer takes a position
for each token. A recurrence runs twice: on a batch of the prompts, and then on a batch of the
completions, from their prompts' final states. Under `mx.compile` every prompt and completion has a
place of fixed length, and the padding before a prompt counts as another prompt.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.ops.attention import shared_prompts
from mlx_ops.ops.tiling import rounded_up
from mlx_ops.patching.copies import intercepted, stock_of
from mlx_ops.runtime.backends import backend

Tokens = np.ndarray
Pair = tuple[mx.array, mx.array]

# On CUDA, MLX's RoPE cannot launch on a large batch unless each sequence has this many features to
# rotate. Its block of threads would be too deep.
_MIN_ROTATED = 32


class Groups:
    """The row for some prompts and their completions. Passed as `segments` when they share prompts.

    Attributes:
        tokens: The row, `(1, T)`. Its padding is one more prompt.
        ids: The ids of `shared_prompts.py`.
        positions: Where each token stands in its prompt followed by its completion, `(T,)`.
        places: For each completion, where in the row its prompt's last token and its own lie.
    """

    def __init__(self, prompts: Sequence[Tokens], completions: Sequence[Sequence[Tokens]]) -> None:
        runs, numbers, end = [], [], 0
        self._prompts: list[range] = []
        self._completions: list[tuple[int, range]] = []
        for number, (prompt, group) in enumerate(zip(prompts, completions, strict=True)):
            for member, tokens in enumerate([prompt, *group]):
                span = range(end, end := end + len(tokens))
                runs.append(tokens)
                numbers.append((number, member, span.start - len(prompt) * bool(member)))
                if member:
                    self._completions.append((number, span))
                else:
                    self._prompts.append(span)
        runs.append(np.zeros(rounded_up(end) - end, np.int64))
        numbers.append((len(prompts), 0, end))
        of_prompt, of_member, origins = np.repeat(numbers, [*map(len, runs)], 0).T
        positions = np.arange(len(origins)) - origins
        self.tokens = mx.array(np.concatenate(runs))[None]
        self.ids = shared_prompts.ids_of(of_prompt, of_member, positions)
        self.positions = mx.array(positions, mx.int32)
        self._is_token = mx.ones(len(positions), mx.bool_)
        self.places = [np.array([self._prompts[n][-1], *span]) for n, span in self._completions]

    def fill(self, tokens: mx.array, padding: mx.array) -> None:
        """Put in other tokens. The first `padding[n]` places of prompt n hold none."""
        self.tokens = mx.pad(tokens, (0, self.ids.size - tokens.size))[None]
        self.ids, positions, is_token = shared_prompts.with_padding(
            self.ids, mx.pad(padding, (0, 1))
        )
        self.positions, self._is_token = positions[0].astype(mx.int32), is_token[0]

    def mask(self, window: int) -> mx.array:
        """Which keys each query sees, `(T, T)`."""
        ids, lookback = self.ids[0], window - 1 if window > 0 else self.ids.size
        return (ids[:, None] >= ids) & shared_prompts.sees(ids[:, None], ids, lookback)

    @cached_property
    def _batches(self) -> list[mx.array]:
        """The row's places in a batch of prompts padded on the left, and in one of completions."""
        spans = [self._prompts, [span for _, span in self._completions]]
        batches = [np.full((len(s), rounded_up(max(1, *map(len, s)))), -1) for s in spans]
        for row, span in zip(batches[0], spans[0], strict=True):
            row[-len(span) :] = span
        for row, span in zip(batches[1], spans[1], strict=True):
            row[: len(span)] = span
        places = np.concatenate(batches, None)
        back = np.zeros(self.ids.size, np.int64)
        back[places[places >= 0]] = np.flatnonzero(places >= 0)
        parents = [number for number, _ in self._completions]
        found: list[Any] = [*(np.maximum(b, 0) for b in batches), batches[0] >= 0, parents, back]
        return [*map(mx.array, found)]

    def recur(self, run: Callable[..., Any], *arrays: mx.array) -> Pair:
        """A recurrence along the row, in which completions start from their prompt's state.

        `run(*arrays, state, mask)` gives an output and the final state.
        """
        of_prompts, of_completions, inside, parents, back = self._batches
        is_token = inside & self._is_token[of_prompts]
        first, states = run(*(x[0][of_prompts] for x in arrays), None, is_token)
        second, _ = run(*(x[0][of_completions] for x in arrays), states[parents], None)
        return mx.concatenate([first.flatten(0, 1), second.flatten(0, 1)])[back][None], states


Segments = mx.array | Groups


@cache
def _takes_an_offset(cls: type) -> bool:
    return "offset" in inspect.signature(cls.__call__).parameters


def is_rope(module: Any) -> bool:
    """Whether a module is called as a layer of rotary embeddings is, and holds no other.

    Before prompts are shared, a run on a few tokens checks that such layers take our positions.
    """
    return (
        isinstance(module, nn.Module)
        and _takes_an_offset(stock_of(module))
        and not module.children()
    )


def _rotate(groups: Callable[[], Any], rope: Any, x: mx.array, *args: Any, **options: Any) -> Any:
    if not isinstance(row := groups(), Groups):
        return rope(x, *args, **options)
    # RoPE takes an offset for each sequence of a batch, so each token becomes one.
    x, features = x.swapaxes(0, 2), getattr(rope.__self__, "dims", x.shape[-1])
    if features >= _MIN_ROTATED or backend() != "cuda":
        return rope(x, offset=row.positions).swapaxes(0, 2)
    repeated = mx.repeat(x, 2 * _MIN_ROTATED // features, 2)
    return rope(repeated, offset=row.positions)[:, :, :1].swapaxes(0, 2)


def rope_for(rope: nn.Module, groups: Callable[[], Any]) -> Any:
    """A copy of the layer that takes its positions from `groups()`, if that gives `Groups`."""
    return intercepted(rope, "__call__", partial(_rotate, groups))
