"""The one cache of plans, and of what they are made from."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import mlx.core as mx

from mlx_ops.runtime.backends import Context

T = TypeVar("T")

# A full cache is emptied. A growing KV cache fills it slowly, and all else is quick to make again.
MAX_ENTRIES = 4096
_entries: dict[Hashable, Any] = {}
_MISSING: Any = object()


lookup = _entries.get


def store(key: Hashable, value: T) -> T:
    if len(_entries) >= MAX_ENTRIES:
        _entries.clear()
    _entries[key] = value
    return value


def cached(build: Callable[..., T], *arguments: Any) -> T:
    """`build(*arguments)`, made once."""
    found: T = _entries.get(key := (build, arguments), _MISSING)
    return store(key, build(*arguments)) if found is _MISSING else found


def plan_for(build: Callable[..., T], context: Context, arrays: list[mx.array], *options: Any) -> T:
    """`build(context, arrays, *options)`, made once for arrays of these shapes and types.

    `build` checks and routes the call. What it returns must not hold on to the arrays.
    """
    key = [build, context, options]
    for array in arrays:
        key += array.shape, array.dtype
    found: T | None = _entries.get(whole := tuple(key))
    return store(whole, build(context, arrays, *options)) if found is None else found


def clear() -> None:
    """Forget all plans, which hold on to the tuned choices that they were made with."""
    _entries.clear()
