"""The checks that the attention ops share, and the form in which they pass a call on."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_ops.ops import checks as check
from mlx_ops.ops.attention.variants import functions
from mlx_ops.runtime.launch import Arrays, Function, Named, Shape
from mlx_ops.runtime.passes import BoundPass, apply, broadcast
from mlx_ops.tracing.scalars import ScalarFunction

UNLIMITED = 1 << 30  # more keys than any call has
SCALES_AND_BIASES = ("k_scales", "k_biases", "v_scales", "v_biases")
_IDS = "segments", "query_segments"
_ARRAYS = mx.array, np.ndarray, np.generic


class Request(NamedTuple):
    """A call's arguments but for its arrays, as the key of its plan. Only their types are checked.

    Attributes:
        names: As in `Options`.
        logsumexp: As in `Options`.
        shared_prompts: Whether the segments are the ids of `shared_prompts.py`.
        heads_are_adjacent: As in `Options`.
        score_mod: The caller's function, which has not been traced yet.
        block_mask: The shape and the traced function of a block mask.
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
    score_mod: Callable[..., mx.array] | None = None
    block_mask: tuple[Shape, ScalarFunction] | None = None


class Options(NamedTuple):
    """The checked arguments of a call, but for its arrays.

    Attributes:
        scale: Multiplies the products of queries and keys.
        cap: The softcap, if any.
        before: How many keys before its own position a query sees.
        after: How many keys after its own position it sees: 0 under a causal mask.
        logsumexp: Whether the logsumexp is a second result.
        names: The names of the arrays: q, k, v and any scales and biases, then any of sinks,
            segments, query_segments, summaries and mask, and then the arrays of `variants/`.
            Segments are `(B, S)` and query_segments `(B, L)`, and a mask has four axes.
        lookback: If set, the segments are the ids of `shared_prompts.py`, and a query sees keys up
            to this many positions back.
        heads_are_adjacent: Whether q, k and v are likely to be views of `(B, length, heads,
            features)`, as a model's are in training.
        score_mod: Changes each score.
        mask_mod: The function of a block mask.
        dropped_keys: How many keys lie before the arrays' first, as those two functions count.
    """

    scale: float
    cap: float | None
    before: int
    after: int
    logsumexp: bool
    names: tuple[str, ...]
    lookback: int | None = None
    heads_are_adjacent: bool = False
    score_mod: ScalarFunction | None = None
    mask_mod: ScalarFunction | None = None
    dropped_keys: int = 0

    @property
    def has_functions(self) -> bool:
        return self.score_mod is not None or self.mask_mod is not None

    def named(self, arrays: Arrays) -> Named:
        return dict(zip(self.names, arrays, strict=True))

    def gradient_groups(self, dtypes: tuple[mx.Dtype, ...]) -> list[tuple[int, ...]]:
        """The inputs whose gradients are made together.

        Those of a mask and of each operand of `score_mod` are seldom wanted, so they come apart.
        """
        floats = [k for k, dtype in enumerate(dtypes) if mx.issubdtype(dtype, mx.floating)]
        usual = tuple(k for k in floats if self.names[k] in ("q", "k", "v", "sinks"))
        apart = ("mask", *(self.score_mod.differentiable if self.score_mod else ()))
        return [usual, *((k,) for k in floats if self.names[k] in apart)]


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
    *flags: Any,
) -> tuple[Request, Arrays]:
    """A call's request, and the arrays of `named` followed by the optional ones.

    `flags` are the next fields of the request. This runs on every call, so it does little.
    """
    if type(scale) is not float or softcap is not None:
        if isinstance(scale, mx.array) and scale.size == 1:  # MLX reads such an array too.
            scale = scale.item()
        scale, softcap = check.scale(op, scale), check.softcap(op, softcap)
    if sinks is not None:
        named["sinks"] = sinks
    if type(segments) is tuple:
        if len(segments) != 2:
            raise ValueError(f"[{op}] a tuple of segments must be (query ids, key ids).")
        named["segments"], named["query_segments"] = segments[::-1]
    elif segments is not None:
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
        if "query_segments" in a:
            check.segments(op, a["query_segments"], batch, queries)
        elif queries > keys:
            raise ValueError(
                f"[{op}] segments need a position for each query, got {queries} queries "
                f"and {keys} keys. Give the queries their own, as segments=(query ids, key ids)."
            )
    check.mask(op, a.get("mask"), (batch, heads, queries, keys), None)
    reach, lookback = size - 1 if 0 < size < max(queries, keys) else UNLIMITED, None
    if request.shared_prompts:  # There a window counts positions, and not places in the row.
        reach, lookback = UNLIMITED, reach
    score_mod, mask_mod = functions.checked(op, request.score_mod, request.block_mask, a)
    return Options(
        scale,
        request.softcap,
        reach,
        0 if request.causal else reach,
        request.logsumexp,
        request.names,
        lookback,
        request.heads_are_adjacent,
        score_mod,
        mask_mod,
        max(keys - queries - reach, 0) if score_mod or mask_mod else 0,
    )


def type_of_ids(*given: mx.Dtype) -> mx.Dtype:
    """The type in which the kernels take segments."""
    wide = {mx.int32 if dtype.size < 4 else dtype for dtype in given}
    return wide.pop() if len(wide) == 1 else mx.int64


def _conformed(options: Options, dtype: mx.Dtype, arrays: Arrays) -> Arrays:
    a = options.named(arrays)
    batch, keys = len(a["k"]), a["k"].shape[2]
    first = max(keys - a["q"].shape[2] - options.before, 0)  # No query sees the keys before it.
    ids = type_of_ids(*(a[name].dtype for name in _IDS if name in a))
    for name, x in a.items():
        if name == "sinks":
            x = x.astype(check.promoted(x.dtype))
        elif name in _IDS:
            x = broadcast(x.astype(ids), (batch, x.shape[-1]))
        elif name == "summaries":
            x = broadcast(x, (batch, *x.shape[1:]))
        elif name == "mask":
            x = x if x.ndim == 4 else x.reshape((1,) * (4 - x.ndim) + x.shape)
        elif name.startswith("score_operand"):
            x = apply(functions.flat, x)
        elif name in ("q", *SCALES_AND_BIASES) or (name in ("k", "v") and "k_scales" not in a):
            x = x.astype(dtype)
        if first and name in ("segments", "mask", "seen_keys"):
            x = x[..., first:] if x.shape[-1] > 1 else x
        elif first and name in ("k", "v", *SCALES_AND_BIASES):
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
