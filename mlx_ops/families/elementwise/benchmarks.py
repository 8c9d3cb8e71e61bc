"""The benchmark cases of the maps."""

from collections.abc import Iterator
from functools import partial

import mlx.core as mx

import mlx_ops
from mlx_ops.families import stock
from mlx_ops.families.benchmark import BF16, Case, Function, fit, normals, on_normals
from mlx_ops.families.oracle import ABOVE_ONE, MAPS, WITHIN_ONE
from mlx_ops.families.stock import with_backward


def _in_domain(name: str, shape: tuple[int, ...]) -> list[mx.array]:
    if name in WITHIN_ONE:
        return [mx.random.uniform(-0.99, 0.99, shape, BF16)]
    if name in ABOVE_ONE:
        return [mx.random.uniform(1, 9, shape, BF16)]
    return normals(BF16, shape)


def _maps() -> Iterator[Case]:
    shape = fit(1 << 27)
    for name in MAPS:
        builtin = mx.compile(stock.unary(name)) if name == "round_half_away" else stock.unary(name)
        yield on_normals("maps", name, shape, BF16, getattr(mlx_ops, name), builtin)._replace(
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
        yield on_normals("maps", name, shape, BF16, ours, mx.compile(composed), n + 1, n)
        # Only the gradients are evaluated: in a model the two passes lie far apart.
        backward = [
            mx.compile(lambda *a, f=f, n=n: with_backward(f, n)(*a)[1:]) for f in (ours, composed)
        ]
        yield on_normals(
            "maps", f"{name} backward", shape, BF16, backward[0], backward[1], 2 * n + 1, n + 1
        )


def cases() -> Iterator[Case]:
    """Most are near ties, which take more rounds to tell apart."""
    return (case._replace(repeats=6) for case in _maps())
