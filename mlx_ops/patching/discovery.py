"""Finds out which of some functions a model's modules call, by running it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.nn as nn

from mlx_ops.ops.layers import STOCK_ATTRIBUTE
from mlx_ops.patching import forward
from mlx_ops.patching.copies import as_class, stock_of, without_weights
from mlx_ops.patching.layers.attention import with_a_mask_array
from mlx_ops.patching.subclasses import subclass
from mlx_ops.runtime.internals.transforms import without_compile


class Calls(NamedTuple):
    """What a run of a model showed.

    Attributes:
        paths: For each stock class that ran, the paths of the functions that it called.
        error: Any error that ended the run.
    """

    paths: dict[type, set[str]]
    error: Exception | None


class _Observed(nn.Module):
    def __call__(self, *args: Any, **options: Any) -> Any:
        self._mlx_ops_calls.setdefault(stock_of(self), set())
        return super().__call__(*args, **options)


def find_calls(
    model: nn.Module,
    paths: Iterable[str],
    run: Callable[[Any], Any],
    copy: Callable[..., nn.Module] = without_weights,
) -> Calls:
    """Call `run` on a stock copy of the model. Only what the model itself evaluates is computed."""
    found: dict[type, set[str]] = defaultdict(set)

    def noting(cls: type, path: str, stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
        found[cls].add(path)
        return with_a_mask_array(stock, *args, **options)

    @cache
    def observed(cls: type) -> type:
        mixins = (_Observed,) if issubclass(cls, Callable) else ()  # type: ignore[arg-type]
        functions = {path: partial(noting, cls, path) for path in paths}
        return subclass(cls, mixins, functions, _mlx_ops_calls=found, **{STOCK_ATTRIBUTE: cls})

    stock = copy(model, lambda _, module: as_class(module, observed(stock_of(module))))
    try:
        # A shapeless function that MLX first traces under a gradient keeps the shape of that call.
        with forward.apart(), without_compile():
            run(stock)
    except Exception as error:  # The model's own call will raise it, if it is a real fault.
        return Calls(dict(found), error)
    return Calls(dict(found), None)
