"""Finds out which of some functions a model's modules call, by running it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.nn as nn

from mlx_ops.patching import forward
from mlx_ops.patching.copies import as_class, stock_of, without_weights
from mlx_ops.patching.subclasses import subclass
from mlx_ops.runtime.internals.transforms import without_compile


class Calls(NamedTuple):
    """The paths of the functions that each stock class called, and any error that ended the run."""

    paths: dict[type, set[str]]
    error: Exception | None


def find_calls(model: nn.Module, paths: Iterable[str], run: Callable[[Any], Any]) -> Calls:
    """Call `run` on a stock copy of the model. The copy has no weights, and nothing is computed."""
    found: dict[type, set[str]] = defaultdict(set)

    def noting(cls: type, path: str, stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
        found[cls].add(path)
        return stock(*args, **options)

    @cache
    def observed(cls: type) -> type:
        return subclass(cls, functions={path: partial(noting, cls, path) for path in paths})

    copy = without_weights(model, lambda _, module: as_class(module, observed(stock_of(module))))
    try:
        # A shapeless function that MLX first traces under a gradient keeps the shape of that call.
        with forward.apart(), without_compile():
            run(copy)
    except Exception as error:  # The model's own call will raise it, if it is a real fault.
        return Calls(found, error)
    return Calls(found, None)
