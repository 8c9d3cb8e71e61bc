"""Gives kernels every MLX transform.

First-order VJPs are kernels and `vmap` runs the kernels again. JVPs and higher derivatives
come from the op's definition in plain MLX.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.runtime.internals import may_be_transformed
from mlx_ops.runtime.launch import Arrays, Function, after

Batching = Callable[[Function, Arrays], Arrays]


class Pullback(NamedTuple):
    """`run(inputs, cotangents, outputs)` gives the gradients of the inputs numbered `of`.

    MLX evaluates all of one pullback's results or none, so a gradient that is seldom wanted
    should have its own. It also keeps all inputs in memory until then, except those numbered
    `unread`, on which the gradients must not depend.
    """

    of: tuple[int, ...]
    run: Callable[[Arrays, Arrays, Arrays], Arrays]
    unread: tuple[int, ...] = ()


def all_at_once(function: Function, batches: Arrays) -> Arrays:
    """Batching for a function that takes any leading axes."""
    return function(batches)


def _items(batches: Arrays) -> list[Arrays]:
    """The items of a batch. They are split, since indexing has a batch-sized VJP for each item."""
    pieces = [mx.split(batch, len(batch)) for batch in batches]
    return [[piece.squeeze(0) for piece in item] for item in zip(*pieces, strict=True)]


def _stacked(results: list[Arrays]) -> Arrays:
    return [mx.stack(list(each)) for each in zip(*results, strict=True)]


def one_by_one(function: Function, batches: Arrays) -> Arrays:
    """Batching for a function of fixed rank."""
    return _stacked([function(item) for item in _items(batches)])


def in_turn(function: Function, batches: Arrays) -> Arrays:
    """As `one_by_one`, but each item waits for the one before, in the backward pass too.

    Their scratch memory then does not add up. All of an item's work must depend on its first input.
    """

    def backward(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        return [cotangents[0], after(mx.zeros_like(arrays[1]), cotangents)]

    wait = differentiable(
        mx.default_stream(mx.default_device()),
        lambda arrays: [after(arrays[0], arrays[1:])],
        lambda arrays: arrays[:1],
        [Pullback((0, 1), backward)],
    )
    results: list[Arrays] = []
    for first, *rest in _items(batches):
        results.append(function((wait([first, results[-1][0]]) if results else [first]) + rest))
    return _stacked(results)


def _partial(function: Function, inputs: Arrays, of: Sequence[int]) -> Callable[..., Arrays]:
    def of_some(*some: mx.array) -> Arrays:
        replaced = dict(zip(of, some, strict=True))
        return function([replaced.get(k, array) for k, array in enumerate(inputs)])

    return of_some


def pull_back(function: Function, inputs: Arrays, cotangents: Arrays, of: Sequence[int]) -> Arrays:
    """The gradients of the inputs numbered `of`, by MLX's own rules."""
    return mx.vjp(_partial(function, inputs, of), [inputs[k] for k in of], cotangents)[1]


def _blank(array: mx.array) -> mx.array:
    """Zeros like `array` that take no memory."""
    return mx.broadcast_to(mx.array(0, array.dtype), array.shape)


def _as_kernel(
    stream: mx.Stream,
    reference: Function,
    batching: Batching,
    pullback: Pullback,
    *sizes: int,
) -> Function:
    """A pullback as a function of inputs + cotangents + outputs that can itself be transformed."""
    inputs, cotangents = slice(sizes[0]), slice(sizes[0], sum(sizes))
    return differentiable(
        stream,
        lambda arrays: pullback.run(arrays[inputs], arrays[cotangents], arrays[sum(sizes) :]),
        lambda arrays: pull_back(reference, arrays[inputs], arrays[cotangents], pullback.of),
        batching=batching,
    )


def differentiable(
    stream: mx.Stream,
    forward: Function,
    reference: Function,
    pullbacks: Sequence[Pullback] | None = None,
    *,
    saved: int = 0,
    batching: Batching = all_at_once,
) -> Function:
    """Attach derivative and batching rules to `forward`.

    Args:
        stream: Where the rules run.
        forward: Launches the kernels.
        reference: The same function in plain MLX, without the saved outputs.
        pullbacks: The VJP. An input that none covers has zero gradient. If None, the VJP too
            comes from `reference`.
        saved: How many of the last outputs are only for the pullbacks.
        batching: How to run on arrays with a new first axis.
    """
    function: Any = mx.custom_function(forward)
    as_kernel = cache(partial(_as_kernel, stream, reference, batching))

    def vjp(inputs: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
        found: dict[int, mx.array] = {}
        with mx.stream(stream):
            pairs = zip(cotangents, outputs[: len(outputs) - saved], strict=False)
            cotangents = [cotangent.astype(output.dtype) for cotangent, output in pairs]
            if pullbacks is None:
                floats = [k for k, a in enumerate(inputs) if mx.issubdtype(a.dtype, mx.floating)]
                found.update(
                    zip(floats, pull_back(reference, inputs, cotangents, floats), strict=True)
                )
            for pullback in pullbacks or ():
                run = as_kernel(pullback, len(inputs), len(cotangents))
                read = [_blank(a) if k in pullback.unread else a for k, a in enumerate(inputs)]
                kept = outputs[len(cotangents) :]
                found.update(zip(pullback.of, run(read + cotangents + kept), strict=True))
            return [found[k] if k in found else mx.zeros_like(a) for k, a in enumerate(inputs)]

    def jvp(inputs: Arrays, tangents: list[mx.array | None]) -> Arrays:
        varying = {
            k: tangent
            for k, tangent in enumerate(tangents)
            if tangent is not None and mx.issubdtype(inputs[k].dtype, mx.floating)
        }
        with mx.stream(stream):
            zeros = [mx.zeros_like(output) for output in forward(inputs)]
            if not varying:
                return zeros
            of_varying = _partial(reference, inputs, list(varying))
            found = mx.jvp(of_varying, [inputs[k] for k in varying], list(varying.values()))[1]
            return found + zeros[len(found) :]

    def vmap(inputs: Arrays, axes: list[int | None]) -> tuple[Arrays, list[int]]:
        pairs = list(zip(inputs, axes, strict=True))
        size = next(array.shape[axis] for array, axis in pairs if axis is not None)
        with mx.stream(stream):
            batches = [
                mx.broadcast_to(array, (size, *array.shape))
                if axis is None
                else mx.moveaxis(array, axis, 0)
                for array, axis in pairs
            ]
            # Through `function`, not `forward`, or a gradient of this would lose the rules.
            outputs = batching(function, batches)
        return outputs, [0] * len(outputs)

    function.vjp(vjp)
    function.jvp(jvp)
    function.vmap(vmap)
    return lambda arrays: (function if may_be_transformed() else forward)(arrays)
