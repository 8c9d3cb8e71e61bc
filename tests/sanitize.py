"""Launches every tier of every row op, the maps, attention and LoRA, for `make sanitize` to watch.

It only launches: the suite judges the values, and would take far too long under a sanitizer.
"""

import sys
from functools import partial

import mlx.core as mx

import mlx_ops
from mlx_ops.ops.lora.low_rank import add_low_rank
from mlx_ops.runtime.backends import context_of
from mlx_ops.testing.cases import checks
from mlx_ops.testing.oracle import MAPS
from mlx_ops.testing.stock import with_backward
from tests.helpers import LAYOUTS, coins, normal


def step(x):
    p, correction, state = mlx_ops.softmax_step(x, softcap=5.0, mask="causal")
    return p * (correction + mlx_ops.merge_states(state, state).logsumexp)[..., None].astype(
        p.dtype
    )


def awkward_calls():
    """What the self-check lacks: odd offsets, strides, long masks, a fold's gradient, axis 0."""
    for rows, columns in [(9, 37), (5, 2500), (3, 70003), (17, 40003), (17, 90003)]:
        x, g = (normal((at + rows * columns,), mx.float16)[at:].reshape(rows, -1) for at in (1, 3))
        keep, sinks = coins((rows * columns + 1,))[1:].reshape(rows, -1), normal((rows,))
        yield (
            with_backward(lambda x, m, s: mlx_ops.softmax(x, -1, mask=m, sinks=s), 3),
            (g, x, g, sinks),
        )
        yield with_backward(lambda x, m: mlx_ops.softmax(x, -1, mask=m)), (g, x, keep)
        yield with_backward(step), (g, x)
        yield with_backward(mlx_ops.cross_entropy), (sinks, x, g)
        yield with_backward(mlx_ops.cross_entropy), (sinks, x, mx.full((rows,), -100))
        yield with_backward(mlx_ops.swiglu, 2), (g, x, g)
    for length in (9, 50, 700, 2000, 4000, 5000):
        x = normal((length, 72), mx.bfloat16)
        yield with_backward(lambda x: mlx_ops.softmax(x, 0)), (x, x)
    yield mlx_ops.tanh, (normal((1 << 19,))[3:],)  # long enough to prefetch
    for view in LAYOUTS.values():
        yield with_backward(mlx_ops.tanh), (view(normal), view(normal))
        yield (lambda x, m: mlx_ops.softmax(x, -1, mask=m)), (view(normal), view(coins))


def attention_calls():
    """Ragged tiles under every option, for each kind of product and loader."""
    segments = mx.arange(150) // 70

    def attention(q, k, v, bias):
        return mlx_ops.attention(q, k, v, scale=0.1, mask=bias, segments=segments, window_size=99)

    for dtype, size in [(mx.bfloat16, 80), (mx.bfloat16, 256), (mx.float32, 20)]:
        q, k = normal((1, 2, 141, size), dtype), normal((1, 1, 150, size + 1), dtype)
        yield with_backward(attention, 4), (q, q, k[..., 1:], k[..., 1:] + 0, normal((150,)))
    for queries, bits in [(1, 3), (70, 4)]:
        q, cache = (normal((1, 1, n, 128), mx.bfloat16) for n in (queries, 601))
        triple = mx.quantize(cache, 64, bits)
        yield partial(mlx_ops.quantized_attention, scale=0.1, bits=bits), (q, triple, triple)


def lora_calls():
    """Odd offsets, with a last tile and a last block that are not full."""
    update = partial(add_low_rank, context_of(None), scale=2.0)
    y, x = (normal((1 + 67 * n,), mx.bfloat16)[1:].reshape(67, n) for n in (516, 36))
    for rank in (3, 16):
        yield with_backward(update, 4), (y, y, x, normal((36, rank)), normal((rank, 516)))


def main(tool):
    for check in checks(mlx_ops.backend()):
        repeat = check.name in MAPS and check.name not in ("tanh", "sin", "abs")  # one loop for all
        # This puts matmuls between kernels seen elsewhere, and cuBLAS crashes under racecheck.
        matmuls = tool == "racecheck" and check.name.startswith("linear")
        if not repeat and not matmuls:
            mx.eval(check.ours(*check.inputs))
            print(check.name, check.inputs[-1].shape, flush=True)
    for function, inputs in (*awkward_calls(), *attention_calls(), *lora_calls()):
        mx.eval(function(*inputs))
    print("launched everything")


if __name__ == "__main__":
    main(sys.argv[1])
