"""`y + scale * x @ a @ b` for a small rank, in two halves that each have their derivatives.

Adapters are mostly float32. So MLX's matmuls need float32 copies of `x`, of the update and of both
gradients, where these kernels read and write the model's own type. `suits` must hold for each.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import mlx.core as mx

from mlx_ops.ops.grouped.activation import Activation
from mlx_ops.ops.grouped.product import units_for
from mlx_ops.ops.grouped.terms import Factor
from mlx_ops.ops.lora import products
from mlx_ops.runtime import launch
from mlx_ops.runtime.autodiff import Pullback, differentiable, one_by_one
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, Function

LARGEST_RANK = 256


def suits(context: Context, x: mx.array, a: mx.array, b: mx.array) -> bool:
    """Whether the kernels take this input and adapter."""
    return (
        context.has_kernels(x.dtype, a.dtype, b.dtype)
        and units_for(context.backend, x.dtype) is not None
        and x.ndim > 1
        and a.ndim == b.ndim == 2
        and (x.shape[-1], len(b)) == a.shape
        and 0 < len(b) <= LARGEST_RANK
        and all(0 < n < launch.LARGE_ARRAY for n in (x.shape[-1], b.shape[1]))
        and 0 < x.size // x.shape[-1] < launch.LARGE_ARRAY
    )


def product(context: Context, x: mx.array, a: mx.array) -> mx.array:
    """`x @ a` in float32."""
    return cached(_down, context, False)([x, a.astype(mx.float32, stream=context.stream)])[0]


def project_down(
    context: Context, x: mx.array, factors: Sequence[mx.array]
) -> tuple[mx.array, Arrays]:
    """`x` itself, and `x @ a` in float32 for each of the factors, from one pass over `x`.

    A layer that takes the `x` from here has its gradient added to ours without another pass.
    """
    with mx.stream(context.stream):
        a = mx.concatenate([each.astype(mx.float32) for each in factors], 1)
        x, low = cached(_down, context, True)([x, a])
        ends = list(accumulate(each.shape[1] for each in factors))
        return x, list(mx.split(low, ends[:-1], -1)) if len(factors) > 1 else [low]


def activate_and_project_down(
    context: Context,
    activation: Activation,
    activate: Callable[..., mx.array],
    gate: mx.array,
    up: mx.array,
    a: mx.array,
) -> Arrays:
    """`hidden = activate(gate, up)`, and `hidden @ a`. The backward pass does not keep `hidden`.

    `activate` is the op that computes `activation`. `gate` and `up` have one shape and type.
    """
    function = cached(_activated_down, context, activation, activate)
    return function([gate, up, a.astype(mx.float32, stream=context.stream)])


def project_up(context: Context, y: mx.array, low: mx.array, b: mx.array, scale: float) -> mx.array:
    """`y + scale * low @ b`, rounded once."""
    b = b.astype(mx.float32, stream=context.stream)
    return cached(_up, context, float(scale))([y, low, b])[0]


def merged_norms(
    context: Context, weight: mx.array, a: mx.array, b: mx.array, scale: float
) -> mx.array:
    """The norm of each row of `weight + scale * (a @ b).T`, in float32 and without a gradient."""
    with mx.stream(context.stream):
        arrays = [weight, a.astype(mx.float32), b.astype(mx.float32)]
        squares = cached(_norms, context, float(scale))([mx.stop_gradient(x) for x in arrays])
        return mx.sqrt(squares[0])


def _times(context: Context, x: mx.array, weight: Factor) -> mx.array:
    low = products.narrow_product(context, "project_down", [(Factor(x), weight)], weight.shape[0])
    return low.reshape(*x.shape[:-1], -1, stream=context.stream)


def _gradient(
    context: Context, x: mx.array, low: mx.array, scale: float = 1.0, transpose: bool = False
) -> mx.array:
    """`scale * x.T @ low`."""
    term = Factor(x, flipped=True), Factor(low, flipped=True, scale=scale)
    rank = low.shape[-1]
    return products.narrow_product(context, "weight_gradient", [term], rank, transpose=transpose)


def _down(context: Context, returns_x: bool) -> Function:
    def forward(arrays: Arrays) -> Arrays:
        x, a = arrays
        return [x] * returns_x + [_times(context, x, Factor(a, flipped=True, scale=1.0))]

    def backward(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        (x, a), dlow, dx = arrays, cotangents[-1], cotangents[0] if returns_x else None
        term = Factor(dlow, scale=1.0), Factor(a, scale=1.0)
        return [products.project_up(context, term, dx, x), _gradient(context, x, dlow)]

    def definition(arrays: Arrays) -> Arrays:
        x, a = arrays
        return [x] * returns_x + [x @ a]

    pullbacks = [Pullback((0, 1), backward)]
    return differentiable(context.stream, forward, definition, pullbacks, batching=one_by_one)


def _activated_down(
    context: Context, activation: Activation, activate: Callable[..., mx.array]
) -> Function:
    def forward(arrays: Arrays) -> Arrays:
        gate, up, a = arrays
        hidden = activate(gate, up, stream=context.stream)
        return [hidden, _times(context, hidden, Factor(a, flipped=True, scale=1.0))]

    def backward(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        (gate, up, a), (dhidden, dlow) = arrays, cotangents
        term = Factor(dlow, scale=1.0), Factor(a, scale=1.0)
        found = products.activation_gradients(context, term, activation, dhidden, gate, up)
        return [found["dgate"], found["dup"], _gradient(context, found["hidden"], dlow)]

    def definition(arrays: Arrays) -> Arrays:
        gate, up, a = arrays
        hidden = activation.definition(gate, up).astype(gate.dtype)
        return [hidden, hidden @ a]

    pullbacks = [Pullback((0, 1, 2), backward)]
    return differentiable(context.stream, forward, definition, pullbacks, batching=one_by_one)


def _up(context: Context, scale: float) -> Function:
    def forward(arrays: Arrays) -> Arrays:
        y, low, b = arrays
        term = Factor(low, scale=scale), Factor(b, flipped=True, scale=1.0)
        return [products.project_up(context, term, y, y)]

    def backward(arrays: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        (low, b), (g,) = arrays[1:], cotangents
        dlow = _times(context, g, Factor(b, scale=scale))
        return [g, dlow, _gradient(context, g, low, scale, transpose=True)]

    def definition(arrays: Arrays) -> Arrays:
        y, low, b = arrays
        return [(y + scale * (low @ b)).astype(y.dtype)]

    pullbacks = [Pullback((0, 1, 2), backward, unread=(0,))]
    return differentiable(context.stream, forward, definition, pullbacks, batching=one_by_one)


def _norms(context: Context, scale: float) -> Function:
    def forward(arrays: Arrays) -> Arrays:
        weight, a, b = arrays
        return [products.squared_norms(context, weight, a, b, scale)]

    def definition(arrays: Arrays) -> Arrays:
        weight, a, b = arrays
        return [mx.sum(mx.square(weight + scale * (a @ b).T), 1)]

    return differentiable(context.stream, forward, definition, batching=one_by_one)
