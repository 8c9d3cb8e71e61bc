"""Finds whether a model gives each document of a packed row what it gives that document alone.

Its caches show that. A model keeps in them all that passes between tokens, and takes its
positions from their `offset`. So it can be packed if they hold only keys and values, the offset
goes only into RoPE, no weights follow RoPE, and all attention is ours and gets the segments.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache

import mlx_ops
from mlx_ops.lm._masks import Packing, as_stock, packing
from mlx_ops.lm._probe import copied, intercepted, remembered, without_weights
from mlx_ops.runtime.internals import depends_on

_KEYS_AND_VALUES = (cache.KVCache, cache.RotatingKVCache, cache.ConcatenateKVCache)


class _SpyCache:
    """Stands for every cache of a model, and counts the layers that use one."""

    def __init__(self) -> None:
        self.offset, self.updates = mx.array(0), 0

    def __getitem__(self, _: int) -> "_SpyCache":
        return self

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.updates += 1
        return keys, values


class _PositionSpy:
    """Takes RoPE out of a model, and notes the weights that depend on position in other ways."""

    def __init__(self, tokens: mx.array) -> None:
        self._tokens = tokens
        self._rotated: list[mx.array] = []
        self.found: str | None = None

    def _rope(self, x: mx.array, *_: Any, **__: Any) -> mx.array:
        self._rotated.append(x + 0)
        return self._rotated[-1]

    def _layer(self, layer: nn.Module, *args: Any, **options: Any) -> Any:
        if any(x is rotated for x in args for rotated in self._rotated):
            self.found = "it applies weights after RoPE, which makes its positions absolute"
        if hasattr(layer, "as_linear") and not depends_on(args[0], self._tokens):
            self.found = "it has learned absolute positions"
        return layer(*args, **options)

    def __call__(self, node: Any) -> nn.Module | None:
        if not isinstance(node, nn.Module):
            return None
        if re.search("rope|rotary", type(node).__name__.lower()):
            return intercepted(node, "__call__", self._rope)
        if len(node.modules()) == 1 and node.parameters():
            return intercepted(node, "__call__", partial(self._layer, node))
        return None


@contextmanager
def packed(segments: mx.array) -> Iterator[Packing]:
    """Inside it, patched models keep the segments of their rows apart."""
    token = packing.set(state := Packing(segments))
    try:
        yield state
    finally:
        packing.reset(token)


def _obstacle(model: nn.Module) -> str | None:
    caches = cache.make_prompt_cache(model)
    for each in (part for whole in caches for part in getattr(whole, "caches", [whole])):
        if type(each) is cache.ChunkedKVCache:
            return "its attention is cut into chunks by absolute position"
        if each is not None and type(each) not in _KEYS_AND_VALUES:
            return "it has a recurrent state, which would carry from one document to the next"

    spy, tokens, segments = _SpyCache(), mx.array([[0, 0]]), mx.array([[0, 1]])
    probe = copied(without_weights(model, mx.array(0.0)), positions := _PositionSpy(tokens))
    try:
        with mlx_ops.use_backend("reference"), packed(segments) as state:
            logits = probe(tokens, cache=[spy] * len(caches))
    except (TypeError, ValueError, AttributeError):
        return "it uses positions, or its cache, for more than RoPE and attention"
    if positions.found or depends_on(logits, spy.offset):
        return positions.found or "it uses absolute positions"
    masks = [as_stock(mask) for mask in state.masks]
    apart = [mask for mask in masks if isinstance(mask, mx.array) and depends_on(mask, segments)]
    if not masks:
        return "none of its attention is patched. Call mlx_ops.lm.patch first"
    if len(apart) < max(len(masks), spy.updates):
        return "some of its attention is not patched, or makes its own mask"
    return None


def check_packable(op: str, model: nn.Module) -> None:
    if (obstacle := remembered(model, _obstacle)) is not None:
        raise ValueError(f"[{op}] this model cannot take segments: {obstacle}.")
