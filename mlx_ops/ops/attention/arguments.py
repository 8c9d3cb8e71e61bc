"""The checks that the attention ops share, and the form in which they pass a call on."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_ops.ops import checks as check
from mlx_ops.runtime.launch import Arrays, Function, Named, Shape
from mlx_ops.runtime.passes import BoundPass, broadcast

UNLIMITED = 1 << 30  # more keys than any call has
_ARRAYS = mx.array, np.ndarray, np.generic


class Request(NamedTuple):
    """A call's arguments but for its arrays, as the key of its plan. Only their types are checked.

    Attributes:
        names: As in `Options`.
        logsumexp: As in `Options`.
        shared_prompts: Whether the segments are the ids of `shared_prompts.py`.
        heads_are_adjacent: As in `Options`.
    """

    scale: float
    window_size: int
    causal: bool
    softcap: float | None
    names: tuple[str, ...]
    logsumexp: bool = False
    force_fused: bool = False
    shared_prompts: bool = False
    heads_are_adjacent: bool = False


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
        heads_are_adjacent: Whether q, k and v are likely to be views of `(B, length, heads,
            features)`, as a model's are in training.
    """

    scale: float
    cap: float | None
    before: int
    after: int
    logsumexp: bool
    names: tuple[str, ...]
    lookback: int | None = None
    heads_are_adjacent: bool = False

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


def collected(
    op: str,
    named: dict[str, Any],
    scale: Any,
    window_size: Any,
    mask: Any,
    sinks: Any,
    softcap: Any,
    segments: Any = None,
    *flags: bool,
) -> tuple[Request, Arrays]:
    """A call's request, and the arrays of `named` followed by the optional ones.

    `flags` are the last fields of the request. This runs on every call, so it does little.
    """
    if type(scale) is not float or softcap is not None:
        if isinstance(scale, mx.array) and scale.size == 1:  # MLX reads such an array too.
            scale = scale.item()
        scale, softcap = check.scale(op, scale), check.softcap(op, softcap)
    if sinks is not None:
        named["sinks"] = sinks
    if segments is not None:
        named["segments"] = segments
    causal = type(mask) is str and mask == "causal"
    if isinstance(mask, _ARRAYS):
        named["mask"] = mask
    elif mask is not None and not causal:
        causal = check.mask(op, mask, (1, 1), None)[1]
    arrays = [x if type(x) is mx.array else check.array(op, name, x) for name, x in named.items()]
    if "mask" in named and mx.issubdtype(arrays[-1].dtype, mx.integer):  # MLX adds such a mask.
        arrays[-1] = arrays[-1].astype(check.promoted(arrays[0].dtype))
    window_size = check.integer(op, "window_size", window_size)
    return Request(scale, window_size, causal, softcap, (*named,), *flags), arrays


def checked(op: str, request: Request, arrays: Arrays) -> Options:
    """The options of a call whose q, k and v have passed `check_shapes`."""
    a, size = dict(zip(request.names, arrays, strict=True)), request.window_size
    (batch, heads, queries, _), keys = a["q"].shape, a["k"].shape[2]
    scale = check.scale(op, request.scale)
    if size == 0 or size < -1:
        raise ValueError(f"[{op}] window_size must be positive, or -1 for none, got {size}.")
    if "sinks" in a and (shape := check.real(op, "sinks", a["sinks"]).shape) != (heads,):
        raise ValueError(f"[{op}] sinks must have shape {(heads,)}, got {shape}.")
    if "segments" in a:
        check.segments(op, a["segments"], batch, keys)
        if queries > keys:
            raise ValueError(
                f"[{op}] segments need a position for each query, got {queries} queries "
                f"and {keys} keys."
            )
    check.mask(op, a.get("mask"), (batch, heads, queries, keys), None)
    reach, lookback = size - 1 if 0 < size < max(queries, keys) else UNLIMITED, None
    if request.shared_prompts:  # There a window counts positions, and not places in the row.
        reach, lookback = UNLIMITED, reach
    return Options(
        scale,
        request.softcap,
        reach,
        0 if request.causal else reach,
        request.logsumexp,
        request.names,
        lookback,
        request.heads_are_adjacent,
    )


def _conformed(options: Options, dtype: mx.Dtype, arrays: Arrays) -> Arrays:
    a = options.named(arrays)
    batch, keys = len(a["k"]), a["k"].shape[2]
    first = max(keys - a["q"].shape[2] - options.before, 0)  # No query sees the keys before it.
    for name, x in a.items():
        if name == "sinks":
            x = x.astype(check.promoted(x.dtype))
        elif name == "segments":
            x = broadcast(x.astype(mx.int32) if x.itemsize < 4 else x, (batch, keys))
        elif name == "mask":
            x = x if x.ndim == 4 else x.reshape((1,) * (4 - x.ndim) + x.shape)
        elif name == "q" or "k_scales" not in a or name not in ("k", "v"):
            x = x.astype(dtype)
        if first and name in ("segments", "mask"):
            x = x[..., first:] if x.shape[-1] > 1 else x
        elif first and name not in ("q", "sinks"):
            x = x[:, :, first:]
        a[name] = x
    return [*a.values()]


def conforming(
    options: Options, dtype: mx.Dtype, arrays: Arrays, build: Callable[[Arrays], Function]
) -> Function:
    """The function that `build` makes for a call's arrays, once they are as `Options` describes.

    The floats of q, k and v then have this type, and keys before the first query's window are gone.
    """
    conformed = _conformed(options, dtype, arrays)
    function = build(conformed)
    if all(
        (x.shape, x.dtype) == (y.shape, y.dtype) for x, y in zip(arrays, conformed, strict=True)
    ):
        return function
    conform = BoundPass(partial(_conformed, options, dtype))
    return lambda given: function(conform(given))
