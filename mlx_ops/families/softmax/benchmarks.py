"""The benchmark cases of the softmax family."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.families import stock
from mlx_ops.families.benchmark import (
    BF16,
    Case,
    Function,
    fit,
    normals,
    on_normals,
    room,
    trained,
)
from mlx_ops.runtime.backends import KERNEL_FLOATS

GRID = [
    (1048576, 64), (262144, 256), (65536, 1024), (16384, 4096), (16384, 4099),
    (4096, 32768), (2048, 50257), (1024, 131072), (512, 262144),
]  # fmt: skip
SMALL = [(1024, 4096), (1, 262144), (8, 262144), (4, 1024)]
NARROW = (1, 3, 16, 33, 100)
CHAIN = 20

# A round of a few small calls is over so soon that one delay on the host can double it. So such a
# round is repeated until it has made this many.
MIN_CALLS = 400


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


def _softmaxes() -> Iterator[Case]:
    for dtype in (mx.float32, BF16):
        for shape in (fit(*shape) for shape in GRID):
            forward = on_normals("forward", "softmax", shape, dtype, _softmax, _builtin_softmax)
            sides = trained(_softmax), trained(_builtin_softmax)
            backward = on_normals("backward", "softmax + backward", shape, dtype, *sides, 5, 2)
            yield from (case._replace(repeats=3) for case in (forward, backward))
        for shape, batch in itertools.product(SMALL, (1, 10, 200)):
            name = "softmax, alone" if batch == 1 else f"softmax, {batch} at once"
            case = on_normals("small", name, fit(*shape), dtype, _softmax, _builtin_softmax, 0)
            yield case._replace(batch=batch, repeats=max(MIN_CALLS // batch, 5))
        for shape in SMALL[1:3]:
            chains = _chained(_softmax), _chained(_builtin_softmax)
            case = on_normals("small", "softmax, chained", fit(*shape), dtype, *chains, 0)
            yield case._replace(batch=1, repeats=MIN_CALLS // CHAIN, calls=CHAIN)
    yield _new_lengths()
    for dtype, columns in itertools.product(KERNEL_FLOATS, NARROW):
        shape = fit((1 << 27) // columns, columns)
        yield on_normals("narrow", "softmax", shape, dtype, _softmax, _builtin_softmax)._replace(
            batch=10
        )

    shape = fit(2048, 262144)
    yield on_normals(
        "rows",
        "log_softmax",
        shape,
        BF16,
        mlx_ops.log_softmax,
        lambda x: x - mx.logsumexp(x, -1, True),
    )
    yield on_normals(
        "rows",
        "logsumexp",
        shape,
        BF16,
        partial(mlx_ops.logsumexp, axis=-1),
        partial(mx.logsumexp, axis=-1),
        1,
    )
    yield on_normals(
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


def _masked() -> Iterator[Case]:
    length = min(2048, math.isqrt(room() // 16))
    shape = (1, 16, length, length)

    def ours(x: mx.array, mask: Any = "causal") -> mx.array:
        return mlx_ops.softmax(x, -1, scale=0.5, softcap=50.0, mask=mask)

    def builtin(x: mx.array, mask: Any = "causal") -> mx.array:
        return stock.softmax(x, 0.5, 50.0, mask)

    yield on_normals("rows", "scale, cap, causal", shape, BF16, ours, mx.compile(builtin), 1.5)
    yield on_normals(
        "rows",
        "scale, cap, causal + backward",
        shape,
        BF16,
        trained(ours),
        trained(builtin),
        3.5,
        2,
    )
    with_mask = on_normals("rows", "scale, cap, bool mask", shape, BF16, ours, mx.compile(builtin))
    yield with_mask._replace(
        inputs=lambda: [*normals(BF16, shape), mx.tri(length, length, 0, mx.bool_)]
    )


def cases() -> Iterator[Case]:
    yield from (*_softmaxes(), *_masked())
