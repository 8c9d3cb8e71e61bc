"""Finds out which of our activations a layer of experts has, by comparing their values."""

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.patching.copies import as_class, stock_of
from mlx_ops.runtime.internals.transforms import without_compile

# These reach past any limit or cap, and are close enough near 0 to tell the forms of GELU apart.
_SIZES = np.geomspace(0.05, 3000, 40)
_VALUES = np.r_[-_SIZES, _SIZES].astype(np.float32)


def _candidates(gated: bool, numbers: list[float]) -> Iterator[Activation]:
    """Every form that mlx-lm has, with the module's own numbers as its constants."""
    for function in ("silu", "gelu_approx", "gelu", "relu2", "relu"):
        yield Activation(function, gated)
    # In mlx-vlm, gpt-oss has these numbers in a function and not in its module.
    yield Activation("silu", gated, alpha=1.702, gate_limit=7.0, up_limit=7.0, up_offset=1.0)
    for n in numbers:
        yield Activation("silu", gated, gate_limit=n, up_limit=n)
        yield Activation("silu", gated, limit=n, up_limit=n)
        yield Activation("capped_silu", gated, gate_cap=n)
    for m, n in itertools.permutations(numbers, 2):
        yield Activation("silu", gated, alpha=m, gate_limit=n, up_limit=n, up_offset=1.0)
        yield Activation("capped_silu", gated, gate_cap=m, up_cap=n)


@functools.lru_cache(256)
def _search(cls: Any, state: tuple[tuple[str, Any], ...], gated: bool) -> Activation | None:
    function = cls
    if isinstance(cls, type):
        function = as_class(nn.Module(), cls)
        vars(function).update(state)
    numbers = [float(v) for _, v in state if type(v) in (int, float) and v > 0]
    with mx.stream(mx.cpu), without_compile():
        gate, up = (mx.array(each) for each in np.meshgrid(_VALUES, _VALUES))
        try:
            want = np.array(function(up, gate) if gated else function(gate))
        except Exception:  # The model's own call will raise it, if it is a real fault.
            return None
        # Stock's GELU cancels in its left tail, and `up` multiplies that error.
        slack = 1e-6 * np.abs(np.array(gate * up if gated else gate))
        for each in _candidates(gated, numbers):
            got = np.array(each.definition(gate, up if gated else None))
            if got.shape == want.shape and np.all(np.abs(got - want) <= 1e-4 * abs(got) + slack):
                return each
    return None


def identify(activation: Any, gated: bool) -> Activation | None:
    """Ours for a function or a module without weights, or None if we have none like it."""
    if not isinstance(activation, nn.Module):
        return None if isinstance(activation, type) else _search(activation, (), gated)
    state = tuple(item for item in vars(activation).items() if item[0] != "_no_grad")
    if len(activation) or not all(isinstance(value, Hashable) for _, value in state):
        return None
    return _search(stock_of(activation), state, gated)
