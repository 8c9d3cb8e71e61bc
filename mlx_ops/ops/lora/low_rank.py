"""`y + scale * x @ a @ b` for a small rank, in two halves that each have their derivatives.

Adapters are mostly float32. So MLX's matmuls need float32 copies of `x`, of the update and of both
gradients, where these kernels read and write the model's own type. `supports` must hold for each.
"""

import math
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_ops.ops.lora import products
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.product import units_for
from mlx_ops.ops.matmul.terms import Factor
from mlx_ops.runtime import launch
from mlx_ops.runtime.autodiff import Pullback, differentiable, one_by_one
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, Function
from mlx_ops.runtime.replay import replayed

LARGEST_RANK = 256


def supports(context: Context, x: mx.array, a: mx.array, b: mx.array) -> bool:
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
    return cached(_down, context, False, 1)([x, a.astype(mx.float32, stream=context.stream)])[0]


def can_share(factors: Sequence[mx.array]) -> bool:
    """Whether `project_down` takes these together."""
    ranks = {a.shape[1] for a in factors}
    return len(factors) == 1 or (len(ranks) == 1 and ranks.pop() % 8 == 0)


def project_down(context: Context, x: mx.array, factors: Sequence[mx.array]) -> Arrays:
    """`x` itself, and then `x @ a` in float32 for each of the factors, from one pass over `x`.

    A layer that takes the `x` from here has its gradient added to ours without another pass.
    """
    floats = [a.astype(mx.float32, stream=context.stream) for a in factors]
    return cached(_down, context, True, len(factors))([x, *floats])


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


def project_up(
    context: Context, y: mx.array, low: mx.array, b: mx.array, scale: float, *factors: mx.array
) -> mx.array:
    """`y + scale * low @ b`, rounded once. Any `factors` scale the columns, and get no gradient."""
    b = b.astype(mx.float32, stream=context.stream)
    return cached(_up, context, float(scale))([y, low, b, *factors])[0]


def _precise(arrays: Sequence[mx.array], transposed: bool = False, scale: float = 1.0) -> Factor:
    return Factor(arrays[0], transposed, scale=scale, beside=arrays[1:])


def _times(context: Context, x: mx.array, weights: Factor) -> Arrays:
    """`x` times each of the arrays in a factor."""
    rank = weights.shape[0]
    shape = *x.shape[:-1], rank // (1 + len(weights.beside))
    return products.narrow_product(context, "project_down", [(Factor(x), weights)], rank, shape)


def _gradients(
    context: Context, x: mx.array, lows: Arrays, scale: float = 1.0, transpose: bool = False
) -> Arrays:
    """`scale * x.T @ low` for each of `lows`."""
    term = Factor(x, transposed=True), _precise(lows, True, scale)
    rank, shape = term[1].shape[0], (x.shape[-1], lows[0].shape[-1])[:: -1 if transpose else 1]
    return products.narrow_product(context, "weight_gradient", [term], rank, shape, None, transpose)


def _with_rules(
    context: Context,
    forward: Function,
    backward: Function,
    definition: Function,
    count: int,
    unread: tuple[int, ...] = (),
) -> Function:
    """`backward` takes the inputs and the cotangents, and gives the first `count` gradients."""
    gradients = replayed(backward)
    pullback = Pullback(tuple(range(count)), lambda a, g, _: gradients(a + g), unread)
    return differentiable(context.stream, forward, definition, [pullback], batching=one_by_one)


def _down(context: Context, returns_x: bool, count: int) -> Function:
    @replayed
    def forward(arrays: Arrays) -> Arrays:
        x, *factors = arrays
        return [x] * returns_x + _times(context, x, _precise(factors, transposed=True))

    def backward(arrays: Arrays) -> Arrays:
        (x, *factors), dlows = arrays[: 1 + count], arrays[-count:]
        addend = {"addend": arrays[1 + count]} if returns_x else {}
        dx = products.project_up(context, (_precise(dlows), _precise(factors)), x, **addend)
        return [dx, *_gradients(context, x, dlows)]

    def definition(arrays: Arrays) -> Arrays:
        x, *factors = arrays
        return [x] * returns_x + [x @ a for a in factors]

    return _with_rules(context, forward, backward, definition, 1 + count)


def _activated_down(
    context: Context, activation: Activation, activate: Callable[..., mx.array]
) -> Function:
    def forward(arrays: Arrays) -> Arrays:
        gate, up, a = arrays
        return down([activate(gate, up, stream=context.stream), a])

    @replayed
    def down(arrays: Arrays) -> Arrays:
        hidden, a = arrays
        return [hidden, *_times(context, hidden, _precise([a], transposed=True))]

    def backward(arrays: Arrays) -> Arrays:
        gate, up, a, dhidden, dlow = arrays
        term = _precise([dlow]), _precise([a])
        found = products.activation_gradients(context, term, activation, dhidden, gate, up)
        return [found["dgate"], found["dup"], *_gradients(context, found["hidden"], [dlow])]

    def definition(arrays: Arrays) -> Arrays:
        gate, up, a = arrays
        hidden = activation.definition(gate, up).astype(gate.dtype)
        return [hidden, hidden @ a]

    return _with_rules(context, forward, backward, definition, 3)


def _up(context: Context, scale: float) -> Function:
    @replayed
    def forward(arrays: Arrays) -> Arrays:
        y, low, b, *factors = arrays
        term = _precise([low], scale=scale), _precise([b], transposed=True)
        inputs = {"addend": y} | ({"factors": factors[0]} if factors else {})
        return [products.project_up(context, term, y, **inputs)]

    def backward(arrays: Arrays) -> Arrays:
        _, low, b, *factors, g = arrays
        if factors:
            g = products.project_up(context, (), g, addend=g, factors=factors[0])
        dlow = _times(context, g, _precise([b], scale=scale))
        return [g, *dlow, *_gradients(context, g, [low], scale, transpose=True)]

    def definition(arrays: Arrays) -> Arrays:
        y, low, b, *factors = arrays
        return [(math.prod(factors) * (y + scale * (low @ b))).astype(y.dtype)]

    return _with_rules(context, forward, backward, definition, 3, unread=(0,))
