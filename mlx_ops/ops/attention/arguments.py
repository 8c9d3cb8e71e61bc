"""The checks that the attention ops share, and the form in which they pass a call on."""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.runtime.launch import Arrays, Named, Shape

UNLIMITED = 1 << 30  # more keys than any call has


class Options(NamedTuple):
    """The checked arguments of a call, but for its arrays.

    Attributes:
        scale: Multiplies the products of queries and keys.
        cap: The softcap, if any.
        before: How many keys before its own position a query sees.
        after: How many keys after its own position it sees: 0 under a causal mask.
        logsumexp: Whether the logsumexp is a second result.
        names: The names of the arrays: q, k, v and any scales and biases, then any of sinks,
            segments and mask. Segments are `(B, S)`, and a mask has four axes.
        lookback: If set, the segments are the ids of `shared_prompts.py`, and a query sees keys up
            to this many positions back.
    """

    scale: float
    cap: float | None
    before: int
    after: int
    logsumexp: bool
    names: tuple[str, ...]
    lookback: int | None = None

    def named(self, arrays: Arrays) -> Named:
        return dict(zip(self.names, arrays, strict=True))

    def gradient_groups(self, dtypes: tuple[mx.Dtype, ...]) -> list[tuple[int, ...]]:
        """The inputs whose gradients are made together. A mask's is seldom wanted."""
        usual = tuple(i for i, name in enumerate(self.names) if name not in ("segments", "mask"))
        additive = "mask" in self.names and dtypes[-1] != mx.bool_
        return [usual, (len(dtypes) - 1,)] if additive else [usual]


def check_shapes(op: str, q: Shape, k: Shape, v: Shape) -> None:
    problem = None
    if not len(q) == len(k) == len(v) == 4:
        problem = "q, k and v must have shape (batch, heads, length, features)"
    elif k[:3] != v[:3]:
        problem = "k and v must have the same batch, heads and length"
    elif (q[0], q[3]) != (k[0], k[3]):
        problem = "q and k must have the same batch and features"
    elif k[1] == 0 or q[1] % k[1]:
        problem = "the heads of q must be a multiple of those of k"
    if problem:
        raise ValueError(f"[{op}] {problem}, got q {q}, k {k} and v {v}.")


def _reach(op: str, window_size: Any, length: int) -> int:
    """How many positions to either side the window shows."""
    size = check.integer(op, "window_size", window_size)
    if size == 0 or size < -1:
        raise ValueError(f"[{op}] window_size must be positive, or -1 for none, got {size}.")
    return size - 1 if 0 < size < length else UNLIMITED


def _sinks(op: str, value: Any, heads: int) -> mx.array:
    sinks = check.real(op, "sinks", value)
    if sinks.shape != (heads,):
        raise ValueError(f"[{op}] sinks must have shape {(heads,)}, got {sinks.shape}.")
    return sinks.astype(check.promoted(sinks.dtype))


def _segments(op: str, value: Any, batch: int, queries: int, keys: int) -> mx.array:
    """The ids as `(B, S)`, in a type of at least 32 bits that holds them all."""
    ids = check.segments(op, value, batch, keys)
    if queries > keys:
        raise ValueError(
            f"[{op}] segments need a position for each query, got {queries} queries "
            f"and {keys} keys."
        )
    return ids.astype(mx.int32) if ids.itemsize < 4 else ids


def checked(
    op: str,
    named: Named,
    *,
    scale: Any,
    window_size: Any,
    mask: Any,
    sinks: Any,
    softcap: Any,
    segments: Any = None,
    logsumexp: bool = False,
) -> tuple[Options, Arrays]:
    """A call's options, and `named`'s arrays followed by its optional ones."""
    scale, cap = check.scale(op, scale), check.softcap(op, softcap)
    (batch, heads, queries, _), keys = named["q"].shape, named["k"].shape[2]
    reach, more = _reach(op, window_size, max(queries, keys)), {}
    if sinks is not None:
        more["sinks"] = _sinks(op, sinks, heads)
    if segments is not None:
        more["segments"] = _segments(op, segments, batch, queries, keys)
    mask, causal = check.mask(op, mask, (batch, heads, queries, keys), None)
    if mask is not None:
        more["mask"] = mask
    options = Options(scale, cap, reach, 0 if causal else reach, logsumexp, (*named, *more))
    return options, [*named.values(), *more.values()]
