"""Checks a patch on the user's own model, since mlx-lm may have changed under our replacements."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache

from mlx_ops.lm._classes import is_tried_alone
from mlx_ops.lm._probe import arrays_in, as_class, intercepted, logits_of, rebuilt
from mlx_ops.lm._quantized import for_a_trial
from mlx_ops.lm._trial import Watcher, largest_distance, some_tokens, trial

# How far a module's output may move, by the coarsest type among the weights. Stock keeps some sums
# in that type, and on CUDA it multiplies float32 with 10 bits.
_TOLERANCES = {mx.bfloat16: 2**-4, mx.float16: 2**-6, mx.float32: 2**-8}


class CannotRunError(Exception):
    """The model does not run on tokens even as it is, as a single layer does not."""


def coarsest_type(model: nn.Module) -> mx.Dtype:
    """The least precise float type among a model's weights, or float32 if none is less precise."""
    dtypes = {array.dtype for array in arrays_in(model.parameters())}
    return max({*dtypes, mx.float32}, key=lambda dtype: _TOLERANCES.get(dtype, 0))


def _whole(model: nn.Module) -> mx.array:
    logits: mx.array = logits_of(model(some_tokens(20)))
    return logits


def _with_a_cache(model: nn.Module) -> mx.array:
    """A prompt in two parts, and then one more token."""
    caches, parts = cache.make_prompt_cache(model), mx.split(some_tokens(20), [10, 19], 1)
    return mx.concatenate([logits_of(model(part, cache=caches)) for part in parts], 1)


def _show_adapter(layer: nn.Module) -> None:
    """A new adapter has a factor of zeros, which would hide any mistake in its update."""
    if isinstance(b := layer.get("lora_b"), mx.array) and getattr(layer, "scale", None):
        noise = mx.random.normal(b.shape, key=mx.random.key(0))
        layer.lora_b = (noise / (layer.scale * b.shape[0 if b.ndim == 2 else -1] ** 0.5)).astype(
            b.dtype
        )


def objection(model: nn.Module, classes: Mapping[int, type], widens: bool) -> str | None:
    """What goes wrong if some modules take other classes, or None. The model is not changed.

    Args:
        model: The model.
        classes: The new class of each module that changes, by the module's `id`.
        widens: Whether our kernels also run when a module is given float32 instead.
    """
    coarsest = coarsest_type(model)
    found = _objection(model, classes, coarsest)
    if isinstance(found, float) and coarsest != mx.float32 and widens:
        # It may be stock's own rounding, as of large scores. A real difference stays in float32.
        found = _objection(model, classes, mx.float32, widen=True)
    if isinstance(found, float):
        return f"it changes the model's results by {found:.2g} of their size"
    return None if found is None else f"it raises {type(found).__name__}: {found}"


def _in_float32(module: nn.Module, x: Any, *args: Any, **options: Any) -> Any:
    """MLX then promotes each weight as it is used, so no copy of them all is made."""
    is_float = isinstance(x, mx.array) and mx.issubdtype(x.dtype, mx.floating)
    return module(x.astype(mx.float32) if is_float else x, *args, **options)


def _objection(
    model: nn.Module, classes: Mapping[int, type], dtype: mx.Dtype, widen: bool = False
) -> Exception | float | None:
    """What the new classes raise, or how far they move a result if that is too far for `dtype`."""
    watcher = Watcher()

    def watched(patched: bool, original: nn.Module, copy: nn.Module) -> nn.Module:
        _show_adapter(copy)
        if id(original) not in classes:
            return for_a_trial(copy)
        copy = as_class(copy, classes[id(original)]) if patched else for_a_trial(copy)
        if not is_tried_alone(classes[id(original)]):
            return copy
        if widen:
            copy = intercepted(copy, "__call__", partial(_in_float32, copy))
        return watcher.watch(copy)

    before, after = (rebuilt(model, partial(watched, patched)) for patched in (False, True))
    runs: list[tuple[Callable[[nn.Module], mx.array], list[mx.array]]] = []
    with trial():
        for run in (_whole, _with_a_cache):
            try:
                runs.append((run, watcher.run(partial(run, before))))
            except Exception as error:  # It is the model's own, which the patch cannot make worse.
                if not runs and widen:
                    return error
                if not runs:
                    raise CannotRunError(type(error).__name__) from error
        for each, want in runs:
            try:
                # On its first call a module may run twice (see `_scope.py`), which would put the
                # watched outputs out of step.
                watcher.build(partial(each, after))
                found = largest_distance(watcher.run(partial(each, after), want), want)
            except Exception as error:
                return error
            if found > _TOLERANCES[dtype]:
                return found
    return None
