"""The cases. Each baseline is the fastest way to write the same thing in stock MLX."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx

import mlx_ops
from bench.attention import attention_cases
from bench.case import Case, fit, normals, room
from bench.losses import loss_cases
from mlx_ops.testing import stock
from mlx_ops.testing.oracle import ABOVE_ONE, MAPS, WITHIN_ONE
from mlx_ops.testing.stock import with_backward

BF16 = mx.bfloat16
GRID = [
    (1048576, 64), (262144, 256), (65536, 1024), (16384, 4096), (16384, 4099),
    (4096, 32768), (2048, 50257), (1024, 131072), (512, 262144),
]  # fmt: skip
SMALL = [(1024, 4096), (1, 262144), (8, 262144), (4, 1024)]
CHAIN = 20

# A round of a few small calls is over so soon that one delay on the host can double it. So such a
# round is repeated until it has made this many.
LEAST_CALLS = 400

Function = Callable[..., Any]


def _plain(
    group: str,
    name: str,
    shape: tuple[int, ...],
    dtype: mx.Dtype,
    ours: Function,
    builtin: Function,
    passes: float = 2,
    count: int = 1,
) -> Case:
    """A case on `count` random arrays of one shape."""
    return Case(
        group, name, shape, dtype, partial(normals, dtype, *[shape] * count), ours, builtin, passes
    )


def _trained(function: Function, count: int = 1) -> Function:
    """Forward and backward, compiled as a training step would be."""
    return mx.compile(with_backward(function, count))


def _softmax(x: mx.array) -> mx.array:
    return mlx_ops.softmax(x, -1)


def _builtin_softmax(x: mx.array) -> mx.array:
    return mx.softmax(x, -1, precise=True)


def _chained(softmax: Function) -> Function:
    """Calls that each wait for the one before, as those of a model do."""

    def chain(x: mx.array) -> mx.array:
        for _ in range(CHAIN):
            x = softmax(x)
        return x

    return chain


def _new_lengths() -> Case:
    """Every call has a row length that no cache still holds, as with a growing KV cache."""
    lengths = range(1025, 8193)

    def inputs() -> list[Iterator[mx.array]]:
        (values,) = normals(BF16, (4 * lengths[-1],))
        arrays = [values[: 4 * length].reshape(4, length) for length in lengths]
        mx.eval(arrays)
        return [itertools.cycle(arrays), itertools.cycle(arrays)]

    return Case(
        "small",
        "softmax, a new length each call",
        (4, lengths[0]),
        BF16,
        inputs,
        lambda arrays, _: _softmax(next(arrays)),
        lambda _, arrays: _builtin_softmax(next(arrays)),
        batch=100,
        repeats=5,
    )


def softmaxes() -> Iterator[Case]:
    for dtype in (mx.float32, BF16):
        for shape in (fit(*shape) for shape in GRID):
            forward = _plain("forward", "softmax", shape, dtype, _softmax, _builtin_softmax)
            trained = _trained(_softmax), _trained(_builtin_softmax)
            backward = _plain("backward", "softmax + backward", shape, dtype, *trained, 5, 2)
            yield from (case._replace(repeats=3) for case in (forward, backward))
        for shape, batch in itertools.product(SMALL, (1, 10, 200)):
            name = "softmax, alone" if batch == 1 else f"softmax, {batch} at once"
            case = _plain("small", name, fit(*shape), dtype, _softmax, _builtin_softmax, 0)
            yield case._replace(batch=batch, repeats=max(LEAST_CALLS // batch, 5))
        for shape in SMALL[1:3]:
            chains = _chained(_softmax), _chained(_builtin_softmax)
            case = _plain("small", "softmax, chained", fit(*shape), dtype, *chains, 0)
            yield case._replace(batch=1, repeats=LEAST_CALLS // CHAIN, calls=CHAIN)
    yield _new_lengths()

    shape = fit(2048, 262144)
    yield _plain(
        "rows",
        "log_softmax",
        shape,
        BF16,
        mlx_ops.log_softmax,
        lambda x: x - mx.logsumexp(x, -1, True),
    )
    yield _plain(
        "rows",
        "logsumexp",
        shape,
        BF16,
        partial(mlx_ops.logsumexp, axis=-1),
        partial(mx.logsumexp, axis=-1),
        1,
    )
    yield _plain(
        "rows",
        "softmax over axis 0",
        fit(4096, 16384),
        BF16,
        partial(mlx_ops.softmax, axis=0),
        partial(mx.softmax, axis=0, precise=True),
    )

    def step(x: mx.array, top: mx.array, total: mx.array) -> list[mx.array]:
        p, correction, state = mlx_ops.softmax_step(x, mlx_ops.SoftmaxState(top, total))
        return [p, correction, *state]

    tile = fit(65536, 1024)
    yield Case(
        "rows",
        "softmax_step",
        tile,
        BF16,
        lambda: [*normals(BF16, tile), *normals(mx.float32, tile[:1], std=9.0), mx.ones(tile[:1])],
        step,
        mx.compile(stock.softmax_step),
        2,
    )


def masked() -> Iterator[Case]:
    length = min(2048, math.isqrt(room() // 16))
    shape = (1, 16, length, length)

    def ours(x: mx.array, mask: Any = "causal") -> mx.array:
        return mlx_ops.softmax(x, -1, scale=0.5, softcap=50.0, mask=mask)

    def builtin(x: mx.array, mask: Any = "causal") -> mx.array:
        return stock.softmax(x, 0.5, 50.0, mask)

    yield _plain("rows", "scale, cap, causal", shape, BF16, ours, mx.compile(builtin), 1.5)
    yield _plain(
        "rows",
        "scale, cap, causal + backward",
        shape,
        BF16,
        _trained(ours),
        _trained(builtin),
        3.5,
        2,
    )
    with_mask = _plain("rows", "scale, cap, bool mask", shape, BF16, ours, mx.compile(builtin))
    yield with_mask._replace(
        inputs=lambda: [*normals(BF16, shape), mx.tri(length, length, 0, mx.bool_)]
    )


def _in_domain(name: str, shape: tuple[int, ...]) -> list[mx.array]:
    if name in WITHIN_ONE:
        return [mx.random.uniform(-0.99, 0.99, shape, BF16)]
    if name in ABOVE_ONE:
        return [mx.random.uniform(1, 9, shape, BF16)]
    return normals(BF16, shape)


def maps() -> Iterator[Case]:
    shape = fit(1 << 27)
    for name in MAPS:
        builtin = mx.compile(stock.unary(name)) if name == "round_half_away" else stock.unary(name)
        yield _plain("maps", name, shape, BF16, getattr(mlx_ops, name), builtin)._replace(
            inputs=partial(_in_domain, name, shape)
        )
    yield Case(
        "maps",
        "bitwise_invert",
        shape,
        mx.int16,
        lambda: [mx.random.randint(-999, 999, shape, mx.int16)],
        mlx_ops.bitwise_invert,
        mx.bitwise_invert,
        2,
    )
    fused: list[tuple[str, Function, Function, int]] = [
        ("softcap", partial(mlx_ops.softcap, cap=30.0), lambda x: stock.softcap(x, 30.0), 1),
        ("swiglu", mlx_ops.swiglu, stock.swiglu, 2),
        ("geglu", mlx_ops.geglu, stock.geglu, 2),
    ]
    for name, ours, composed, n in fused:
        yield _plain("maps", name, shape, BF16, ours, mx.compile(composed), n + 1, n)
        # Only the gradients are evaluated: in a model the two passes lie far apart.
        backward = [
            mx.compile(lambda *a, f=f, n=n: with_backward(f, n)(*a)[1:]) for f in (ours, composed)
        ]
        yield _plain(
            "maps", f"{name} backward", shape, BF16, backward[0], backward[1], 2 * n + 1, n + 1
        )


def op_cases() -> list[Case]:
    near_ties = [case._replace(repeats=6) for case in maps()]
    return [*softmaxes(), *masked(), *near_ties, *loss_cases(), *attention_cases()]
