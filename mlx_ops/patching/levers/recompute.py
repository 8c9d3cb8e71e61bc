"""Functions that keep only their inputs for the backward pass, whole or a tile at a time."""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

import mlx.core as mx

from mlx_ops.ops.tiling import accumulate, blocks
from mlx_ops.patching import forward
from mlx_ops.runtime.autodiff import pull_back, with_vjp
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.dtypes import float_positions
from mlx_ops.runtime.launch import Arrays, Function
from mlx_ops.runtime.passes import after


class Repeatable:
    """A function that always runs in the same forward pass, with the same dropout keys."""

    def __init__(self, function: Function) -> None:
        self._function, self._state = function, forward.current()
        self._keys: Arrays = []

    def __call__(self, arrays: Arrays, tile: int | None = None) -> Arrays:
        """Each `tile` gets keys of its own, which are split from those of the whole."""
        places, outer = count(), self._state.next_key

        def next_key(draw: Callable[[], mx.array]) -> mx.array:
            if (place := next(places)) == len(self._keys):
                self._keys.append(outer(draw))
            key = self._keys[place]
            return key if tile is None else mx.random.split(key + tile)[0]

        with forward.apart(**self._state._asdict() | {"next_key": next_key}):
            return self._function(arrays)


def checkpoint(function: Function, inputs: Arrays, weights: int, key: Hashable) -> Arrays:
    """`function(inputs)`, which runs again for its gradient.

    Args:
        function: It must use no other array that needs a gradient.
        inputs: The first is the hidden states.
        weights: How many of the last inputs are weights.
        key: Is equal for functions that take the same memory on equal shapes.
    """

    def backward(inputs: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
        # Without these waits, MLX could run a layer again early, or put off a weight's gradient.
        of, used = float_positions(inputs), float_positions(outputs)
        waiting = [after(inputs[0], [cotangents[k] for k in used]), *inputs[1:]]
        gradients = pull_back(
            lambda x: [*map(function(x).__getitem__, used)],
            waiting,
            [cotangents[k] for k in used],
            of,
        )
        found = [*map(mx.zeros_like, inputs)]
        for k, gradient in zip(of, gradients, strict=True):
            found[k] = gradient
        return [after(found[0], found[-weights:]) if weights else found[0], *found[1:]]

    outputs: Arrays = with_vjp(context_of(None), function, backward, key)(inputs)
    return outputs


def in_tiles(function: Repeatable, inputs: Arrays, size: int, key: Hashable) -> mx.array:
    """As `checkpoint`, for a function of each token's features, on `size` tokens at a time.

    The inputs are `(1, tokens, features)` and then weights. Each tile waits for the one before.
    """
    tiles = blocks(inputs[0].shape[1], size, 128 if size % 128 == 0 else 1)

    def of_tile(number: int) -> Function:
        return lambda arrays: function(arrays, number if len(tiles) > 1 else None)

    def whole(inputs: Arrays) -> Arrays:
        (x, *weights), results = inputs, Arrays()
        for number, tile in enumerate(tiles):
            results += of_tile(number)([after(x, results[-1:])[:, tile], *weights])
        return [mx.concatenate(results, 1)]

    def backward(inputs: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        (x, *weights), parts, done = inputs, Arrays(), cotangents
        totals: list[Any] = [None] * len(weights)
        for number, tile in enumerate(tiles):
            own, cotangent = ((after(each, done)[:, tile]) for each in (x, cotangents[0]))
            dx, *rest = pull_back(of_tile(number), [own, *weights], [cotangent], range(len(inputs)))
            totals = [*map(accumulate, totals, rest)] if len(tiles) > 1 else rest
            parts.append(dx)
            done = [dx, *totals]
        totals = [total.astype(weight.dtype) for total, weight in zip(totals, weights, strict=True)]
        return [after(mx.concatenate(parts, 1), totals), *totals]

    result: mx.array = with_vjp(context_of(None), whole, backward, (key, size))(inputs)[0]
    return result


def accumulated(
    function: Callable[[slice, Arrays, Arrays], mx.array], parts: list[slice], weights: Arrays
) -> mx.array:
    """The sum of `function(part, weights, what to wait for)`, which gives scalars.

    Each part makes its gradient before the next one starts, so nothing has to run again.
    """

    def with_gradient(part: slice, earlier: Arrays) -> Arrays:
        constants = [*map(mx.stop_gradient, weights)]
        value, gradients = mx.vjp(
            lambda *x: [function(part, [*x], earlier)], constants, [mx.array(1.0)]
        )
        return value + gradients

    made = with_gradient(parts[0], [])
    for part in parts[1:]:
        made = [*map(mx.add, made, with_gradient(part, made))]

    def scaled(inputs: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        made = inputs[len(weights) :]
        return [(g * cotangents[0]).astype(g.dtype) for g in made[1:]] + made

    total = with_vjp(context_of(None), lambda x: [x[len(weights)]], scaled, object())
    result: mx.array = total([*weights, *map(mx.stop_gradient, made)])[0]
    return result
