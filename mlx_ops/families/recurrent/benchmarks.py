"""The benchmark cases of the gated delta rule and the convolution."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_ops
from mlx_ops.families.benchmark import BF16, Case, fit, length_cut, normals, trained
from mlx_ops.families.recurrent.layers import Sizes
from mlx_ops.runtime.launch import Arrays

_QWEN = Sizes(1, 8192, (16, 32), (128, 128))


class Setting(NamedTuple):
    """The sizes of a recurrence, and whether its row holds several documents."""

    sizes: Sizes
    packed: bool = False

    def fitted(self) -> "Setting":
        length = max(self.sizes.length // length_cut() ** 2, 8)
        return self._replace(sizes=self.sizes._replace(length=length))

    def ends(self) -> list[int]:
        """Where each document ends. Their lengths are log-normal."""
        length = self.sizes.length
        ends = np.cumsum(np.random.default_rng(0).lognormal(np.log(length / 24), 1.0, 64) + 1)
        return [*(int(end) for end in ends if end < length), length]

    def inputs(self) -> Arrays:
        """The output's cotangent, the five arrays of the op, and any segments."""
        inputs = self.sizes.inputs(BF16)[:5]
        ids = np.searchsorted(self.ends(), np.arange(self.sizes.length), "right").astype(np.int32)
        return [*normals(BF16, inputs[2].shape, std=1.0), *inputs, *[mx.array(ids)] * self.packed]


SETTINGS = {
    "1 x 8,192": Setting(_QWEN),
    "8 x 1,024": Setting(_QWEN._replace(batch=8, length=1024)),
    "1 x 32,768": Setting(_QWEN._replace(length=32768)),
    "1 x 8,192, packed": Setting(_QWEN, packed=True),
    "1 x 8,192, a decay for each channel": Setting(_QWEN._replace(heads=(32, 32), by_channel=True)),
}


def _ours(q: Any, k: Any, v: Any, gamma: Any, beta: Any, segments: Any = None) -> mx.array:
    return mlx_ops.gated_delta_update(q, k, v, gamma, beta, segments=segments)[0]


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return mx.compile(lambda _, *inputs: function(*inputs))


def _gated_delta_cases() -> Iterator[Case]:
    for (name, full), backward in itertools.product(SETTINGS.items(), (False, True)):
        setting = full.fitted()
        # MLX fuses only some forward passes. The rest are loops over the tokens.
        fused = not (backward or full.packed or full.sizes.by_channel)
        yield Case(
            "gated delta" + " + backward" * backward,
            name,
            setting.sizes[:2],
            BF16,
            setting.inputs,
            trained(_ours, 5) if backward else _forward(_ours),
            _forward(lambda *inputs: mx.fast.gated_delta_update(*inputs)[0]) if fused else None,
            batch=8,
            memory=True,
            exclusive=True,
        )


def _convolution(x: mx.array, weight: mx.array) -> mx.array:
    return mlx_ops.causal_conv1d(x, weight, activation="silu")[0]


def _builtin_convolution(x: mx.array, weight: mx.array) -> Any:
    padded = mx.pad(x, [(0, 0), (weight.shape[1] - 1, 0), (0, 0)])
    return nn.silu(mx.conv1d(padded, weight, groups=x.shape[2]))


def cases() -> Iterator[Case]:
    yield from _gated_delta_cases()
    shape = (1, *fit(8192, 8192))
    inputs = partial(normals, BF16, shape, shape, (shape[2], 4, 1), std=1.0)
    sides = _convolution, _builtin_convolution
    ours, stock = map(_forward, sides)
    case = Case("convolution", "forward", shape, BF16, inputs, ours, stock, 2, 10, memory=True)
    yield case
    ours, stock = (trained(side, 2) for side in sides)
    yield case._replace(name="with the backward pass", ours=ours, stock=stock, passes=0)
