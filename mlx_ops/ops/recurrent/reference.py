"""The gated delta rule in plain MLX, a chunk at a time, in memory that is linear in the length.

Decays are only ever multiplied, so the values and the gradients hold where one is 0.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.scores import widen
from mlx_ops.runtime.launch import Arrays, Named, ceil_div

CHUNK_TOKENS = 64
SPAN_TOKENS = 512  # The backward pass makes this many tokens' arrays again at once.


class _Blocks(NamedTuple):
    """Blocks of tokens, with the axes (batch, head, block, token, ...).

    Attributes:
        queries: Decayed from the block's start.
        keys: The same.
        last_keys: The keys, decayed to the block's end.
        decay: Over the whole block.
        scores: What each token's update adds to each token's output.
        inverse: What each token's value, less what the state recalls for it, adds to each update.
    """

    queries: mx.array
    keys: mx.array
    last_keys: mx.array
    decay: mx.array
    scores: mx.array
    inverse: mx.array


def _transposed(x: mx.array) -> mx.array:
    return x.swapaxes(-1, -2)


def _lower_triangle(first: mx.array, below: mx.array, second: mx.array) -> mx.array:
    upper = mx.concatenate([first, mx.zeros_like(below)], -1)
    return mx.concatenate([upper, mx.concatenate([below, second], -1)], -2)


def _merged(blocks: _Blocks, delta: bool) -> _Blocks:
    """Blocks of twice the size."""
    pairs = [mx.split(mx.unflatten(x, 2, (-1, 2)), 2, 3) for x in blocks]
    a, b = (_Blocks(*(pair[k].squeeze(3) for pair in pairs)) for k in (0, 1))
    earlier = _transposed(a.last_keys)
    corrections = -b.inverse @ (b.keys @ earlier) @ a.inverse if delta else mx.zeros_like(a.inverse)
    return _Blocks(
        mx.concatenate([a.queries, a.decay * b.queries], -2),
        mx.concatenate([a.keys, a.decay * b.keys], -2),
        mx.concatenate([b.decay * a.last_keys, b.last_keys], -2),
        a.decay * b.decay,
        _lower_triangle(a.scores, b.queries @ earlier, b.scores),
        _lower_triangle(a.inverse, corrections, b.inverse),
    )


def _each_block(x: mx.array) -> Arrays:
    return (
        [part.squeeze(2) for part in mx.split(x, x.shape[2], 2)] if x.shape[2] > 1 else [x[:, :, 0]]
    )


def _span(chunk: int, delta: bool, state: mx.array, *arrays: mx.array) -> Arrays:
    """The output and the state after some whole chunks."""
    q, k, v, gamma, beta = (widen(x).swapaxes(1, 2)[..., None, :] for x in arrays)
    q, k = (mx.repeat(x, v.shape[1] // x.shape[1], 1) for x in (q, k))
    blocks = _Blocks(gamma * q, gamma * k, k, gamma, (q * k).sum(-1, keepdims=True), beta)
    while blocks.scores.shape[-1] < chunk:
        blocks = _merged(blocks, delta)
    outputs, v = [], v.reshape(*v.shape[:2], -1, chunk, v.shape[-1])
    for values, *parts in zip(*map(_each_block, (v, *blocks)), strict=True):
        each = _Blocks(*parts)
        updates = each.inverse @ (values - each.keys @ _transposed(state) if delta else values)
        outputs.append(each.queries @ _transposed(state) + each.scores @ updates)
        state = each.decay * state + _transposed(updates) @ each.last_keys
    return [mx.concatenate(outputs, 2).swapaxes(1, 2).astype(arrays[0].dtype), state]


def recurrence(a: Named, delta: bool, exporting: bool = False) -> Arrays:
    """The output and the final state, for the arrays that `scan.scan` describes."""
    q, k, v, gamma = a["q"], a["k"], a["v"], a["gamma"]
    if "real" in a:
        q, k, v = (mx.where(a["real"][..., None, None], x, 0) for x in (q, k, v))
    batch, length, heads, value_size = v.shape
    chunk = min(CHUNK_TOKENS, 1 << (length - 1).bit_length())
    padding = [(0, 0), (0, ceil_div(length, chunk) * chunk - length), (0, 0), (0, 0)]
    arrays = q, k, v, gamma if gamma.ndim == 4 else gamma[..., None], a["beta"][..., None]
    spans = [
        mx.split(
            mx.pad(x, padding, constant_values=fill), [*range(SPAN_TOKENS, length, SPAN_TOKENS)], 1
        )
        for x, fill in zip(arrays, (0, 0, 0, 1, 0), strict=True)
    ]
    state = widen(a.get("initial", mx.zeros((batch, heads, value_size, k.shape[3]))))
    run: Callable[..., Arrays] = partial(_span, chunk, delta)
    outputs = []
    if length > SPAN_TOKENS and not exporting:  # MLX cannot export a checkpoint.
        run = mx.checkpoint(run)
    for span in zip(*spans, strict=True):
        output, state = run(state, *span)
        outputs.append(output)
    return [mx.concatenate(outputs, 1)[:, :length], state.astype(mx.float32)]
