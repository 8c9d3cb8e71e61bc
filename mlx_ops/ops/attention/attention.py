"""`attention`: blocks of queries against the keys that they see, with our softmax in between."""

import math
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.checks import Mask
from mlx_ops.ops.softmax.softmax import softmax
from mlx_ops.ops.tiling import accumulate, blocks, tile_elements
from mlx_ops.runtime.autodiff import Pullback, differentiable, one_by_one
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of, running_in
from mlx_ops.runtime.internals import Pacer
from mlx_ops.runtime.launch import Arrays

TILE_ELEMENTS = 1 << 27
_ALLOWANCE = 2 << 30  # bytes of blocks alive at once
FEW_QUERIES = 16  # whose scores are no larger than the keys, and so are simply kept
_CAUSAL_BLOCKS = 8  # in which a causal mask computes 9/16 of the scores
_LEAST_CAUSAL_BLOCK = 1024

Named = dict[str, mx.array]


def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: Mask = None,
    softcap: float | None = None,
    sinks: mx.array | None = None,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`softmax(q @ k.T, scale, softcap, mask, sinks) @ v`, keeping no L x S array.

    Args:
        q: The queries, `(B, heads, L, D)`.
        k: The keys, `(B, KV heads, S, D)`. Each serves `heads / KV heads` adjacent query heads.
        v: The values, `(B, KV heads, S, Dv)`.
        scale: Multiplies the scores; usually `D ** -0.5`.
        mask: `"causal"`, or a bool or float array that broadcasts to `(B, heads, L, S)`.
            A query that sees no key gives zeros.
        softcap: Bounds the scaled scores by `softcap * tanh(scores / softcap)`.
        sinks: One more logit for each head, `(heads,)`, in the denominator only.
        stream: The stream or device to run on.

    Returns:
        An array of shape `(B, heads, L, Dv)`.
    """
    op, context = "attention", context_of(stream)
    q, k, v = check.array(op, "q", q), check.array(op, "k", k), check.array(op, "v", v)
    _check_shapes(q, k, v)
    dtype = mx.result_type(q, k, v)
    if not mx.issubdtype(dtype, mx.floating):
        raise TypeError(f"[{op}] q, k and v must be floats, got {dtype}.")
    scale, cap = check.scale(op, scale), check.softcap(op, softcap)
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if sinks is not None:
        sinks = check.real(op, "sinks", sinks)
        if sinks.shape != (heads,):
            raise ValueError(f"[{op}] sinks must have shape {(heads,)}, got {sinks.shape}.")

    with mx.stream(context.stream):
        mask, causal = check.mask(op, mask, (batch, heads, queries, keys), None)
        inner = mx.result_type(dtype, mx.float32) if context.backend == "reference" else dtype
        named = {"q": q.astype(inner), "k": k.astype(inner), "v": v.astype(inner)}
        if inner == mx.float16 and 2**-8 <= abs(scale) < 1:
            # Unscaled scores could overflow. A power of two moves to q without rounding it.
            scale, exponent = math.frexp(scale)
            named["q"], scale = named["q"] * 2.0 ** (exponent - 1), scale * 2
        if sinks is not None:
            named["sinks"] = sinks.astype(check.promoted(sinks.dtype)).reshape(1, heads, 1)
        if mask is not None:
            named["mask"] = mask
        blind = max(queries - keys, 0) if causal else 0  # queries that come before every key
        if blind:
            named["q"] = named["q"][:, :, blind:]
        result = _Attention(context, scale, cap, causal and queries > 1, tuple(named))(
            list(named.values())
        )
        if blind:
            result = mx.concatenate([mx.zeros((batch, heads, blind, v.shape[3]), inner), result], 2)
        return result.astype(dtype)


def _check_shapes(q: mx.array, k: mx.array, v: mx.array) -> None:
    problem = None
    if not q.ndim == k.ndim == v.ndim == 4:
        problem = "q, k and v must have shape (batch, heads, length, features)"
    elif k.shape[:3] != v.shape[:3]:
        problem = "k and v must have the same batch, heads and length"
    elif (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        problem = "q and k must have the same batch and features"
    elif k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        problem = "the heads of q must be a multiple of those of k"
    if problem:
        raise ValueError(f"[attention] {problem}, got q {q.shape}, k {k.shape} and v {v.shape}.")


def _grouped(x: mx.array, like: mx.array) -> mx.array:
    """(B, H, L, *) as (B, KV heads, H / KV heads * L, *), so that keys are never repeated."""
    return mx.flatten(mx.unflatten(x, 1, (like.shape[1], x.shape[1] // like.shape[1])), 2, 3)


def _ungrouped(x: mx.array, like: mx.array) -> mx.array:
    return x.reshape(*like.shape[:3], x.shape[3])


@dataclass(frozen=True)
class _Attention:
    """Attention with its options fixed. `names` are q, k, v, then any sinks and mask."""

    context: Context
    scale: float
    cap: float | None
    causal: bool
    names: tuple[str, ...]

    def _named(self, arrays: Arrays) -> Named:
        return dict(zip(self.names, arrays, strict=True))

    def _scores(self, a: Named) -> mx.array:
        return _ungrouped(_grouped(a["q"], a["k"]) @ a["k"].swapaxes(2, 3), a["q"])

    def _weights(self, scores: mx.array, a: Named) -> mx.array:
        mask = "causal" if self.causal else a.get("mask")
        options: Any = {
            "scale": self.scale,
            "softcap": self.cap,
            "mask": mask,
            "sinks": a.get("sinks"),
        }
        with running_in(self.context):
            return softmax(scores, -1, **options)

    def _mixed(self, weights: mx.array, a: Named) -> mx.array:
        return _ungrouped(_grouped(weights, a["v"]) @ a["v"], a["q"])

    def whole(self, arrays: Arrays) -> Arrays:
        """The definition: all queries in one block."""
        a = self._named(arrays)
        return [self._mixed(self._weights(self._scores(a), a), a)]

    def builtin(self, arrays: Arrays, force: bool = True) -> Arrays | None:
        """MLX's own fused kernel, if it has one for these arrays and it gives the same answer.

        It has no softcap, and with a mask array it does not give zeros for an empty row.
        Unless we `force` the kernel, MLX may compose its own ops instead.
        """
        a = self._named(arrays)
        if self.cap is not None or "mask" in a or self.context.backend == "reference":
            return None
        sinks = a["sinks"].reshape(-1).astype(a["q"].dtype) if "sinks" in a else None
        if sinks is not None and sinks.dtype != a["sinks"].dtype:
            return None
        mask = "causal" if self.causal else None
        try:
            return [
                mx.fast.scaled_dot_product_attention(
                    *arrays[:3], scale=self.scale, mask=mask, sinks=sinks, force_fused=force
                )
            ]
        except ValueError:  # how MLX says, before any launch, that it has none
            return None

    def _blocks(self, arrays: Arrays) -> list[Named]:
        """The inputs of each block of queries, last block first. Hidden keys are left out."""
        a = self._named(arrays)
        (batch, heads, queries, _), keys = a["q"].shape, a["k"].shape[2]
        most = max(
            tile_elements(self.context, TILE_ELEMENTS) // (batch * heads * keys), FEW_QUERIES
        )
        if self.causal:
            most = min(most, max(keys // _CAUSAL_BLOCKS, _LEAST_CAUSAL_BLOCK))
        found = []
        for rows in reversed(blocks(queries, most, 64 if most >= 64 else 1)):
            seen = rows.stop + keys - queries if self.causal else keys
            block = {
                **a,
                "q": a["q"][:, :, rows],
                "k": a["k"][:, :, :seen],
                "v": a["v"][:, :, :seen],
            }
            if "mask" in a and a["mask"].shape[2] > 1:
                block["mask"] = a["mask"][:, :, rows]
            found.append(block)
        return found

    def _pacer(self, all_blocks: list[Named], copies: int, *after: mx.array) -> Pacer:
        """Holding blocks back costs time, so it is not done for a call that needs little memory."""
        scores = sum(math.prod(a["q"].shape[:3]) * a["k"].shape[2] for a in all_blocks)
        small = copies * scores * all_blocks[0]["q"].itemsize <= _ALLOWANCE // 4
        return Pacer(self.context, math.inf if small else _ALLOWANCE, *after)

    def forward(self, arrays: Arrays) -> Arrays:
        return self.builtin(arrays) or self.in_blocks(arrays)

    def in_blocks(self, arrays: Arrays) -> Arrays:
        all_blocks, results = self._blocks(arrays), []
        pacer = self._pacer(all_blocks, 2)
        for a in all_blocks:
            a["q"] = pacer.wait(a["q"])
            weights = self._weights(self._scores(a), a)
            results.append(self._mixed(weights, a))
            pacer.finish(results[-1:], weights, 2 * weights.nbytes)
        return [mx.concatenate(results[::-1], 2)]

    def _block_gradients(self, a: Named, cotangent: mx.array) -> tuple[Named, mx.array]:
        """Every gradient of one block, lazily, from recomputed scores; and that of the scores."""
        q, k, v = a["q"], a["k"], a["v"]
        more = [name for name in self.names[3:] if a[name].dtype != mx.bool_]
        to_result = _grouped(cotangent, v)
        (weights,), (to_scores, *to_more) = mx.vjp(
            lambda scores, *rest: self._weights(scores, a | dict(zip(more, rest, strict=True))),
            [self._scores(a), *(a[name] for name in more)],
            [_ungrouped(to_result @ v.swapaxes(2, 3), q)],
        )
        to_scores = _grouped(to_scores, k)
        return {
            "q": _ungrouped(to_scores @ k, q),
            "k": to_scores.swapaxes(2, 3) @ _grouped(q, k),
            "v": _grouped(weights, v).swapaxes(2, 3) @ to_result,
            **dict(zip(more, to_more, strict=True)),
        }, to_scores

    def backward(self, arrays: Arrays, cotangent: mx.array, of: tuple[int, ...]) -> Arrays:
        """Blocks share keys, values, sinks and any mask of one row, whose gradients add up.

        Going backwards each block sees no more keys than the one before, so the rest are finished.
        """
        whole, stop = self._named(arrays), cotangent.shape[2]
        all_blocks = self._blocks(arrays)
        pacer = self._pacer(all_blocks, 4, cotangent)
        totals: dict[str, Any] = {self.names[k]: None for k in of}
        finished: dict[str, Arrays] = {name: [] for name in totals}
        for a in all_blocks:
            a["q"], start = pacer.wait(a["q"]), stop - a["q"].shape[2]
            found, tile = self._block_gradients(a, pacer.wait(cotangent[:, :, start:stop]))
            stop = start
            for name, total in totals.items():
                part = found[name]
                if name == "q" or (name == "mask" and whole["mask"].shape[2] > 1):
                    finished[name].append(part)
                    continue
                if name in ("k", "v") and total is not None and total.shape != part.shape:
                    finished[name].append(total[:, :, part.shape[2] :].astype(part.dtype))
                    total = total[:, :, : part.shape[2]]
                totals[name] = accumulate(total, part, only=len(all_blocks) == 1)
            running = [total for total in totals.values() if total is not None]
            results = running + [pieces[-1] for pieces in finished.values() if pieces]
            pacer.finish(
                results, tile, 4 * tile.nbytes + 2 * sum(total.nbytes for total in running)
            )
        for name, total in totals.items():
            if total is not None:
                finished[name].append(total.astype(whole[name].dtype))
        return [mx.concatenate(pieces[::-1], 2) for pieces in finished.values()]

    def __call__(self, arrays: Arrays) -> mx.array:
        few = arrays[0].shape[2] <= FEW_QUERIES
        if (
            arrays[0].size == 0
            or arrays[1].size == 0
            or arrays[2].size == 0
            or self.context.exporting
        ):
            return self.whole(arrays)[0]
        # cuDNN fuses the backward pass too. Elsewhere MLX's would keep all the scores.
        trusted = few or (self.context.backend == "cuda" and "sinks" not in self.names)
        # On Metal a forced call's gradient raises where MLX has no fused backward for it.
        if trusted and (fused := self.builtin(arrays, self.context.backend == "cuda")) is not None:
            return fused[0]
        if few or (self.context.backend == "reference" and len(self._blocks(arrays)) == 1):
            return self.whole(arrays)[0]

        def tiled(*of: int) -> Pullback:
            return Pullback(of, lambda inputs, g, _: self.backward(inputs, g[0], of))

        pullbacks = [tiled(*(k for k, name in enumerate(self.names) if name != "mask"))]
        if "mask" in self.names and arrays[-1].dtype != mx.bool_:
            pullbacks.append(tiled(len(arrays) - 1))
        reference = replace(
            self, context=Context("reference", self.context.stream, chosen=True)
        ).whole
        forward = self.in_blocks if trusted else self.forward
        function = differentiable(
            self.context.stream, forward, reference, pullbacks, batching=one_by_one
        )
        return function(arrays)[0]
