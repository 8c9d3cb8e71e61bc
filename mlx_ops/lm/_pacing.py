"""Keeps MLX from holding the arrays of many finished layers, on CUDA."""

import mlx.core as mx

from mlx_ops.runtime.autodiff import Pullback, differentiable
from mlx_ops.runtime.backends import Context, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.internals import end_buffer
from mlx_ops.runtime.launch import Arrays, Function, after

LEAST_ELEMENTS = 1 << 24
BUFFERS = 1


def _ending(context: Context, buffers: int) -> Function:
    def ended(arrays: Arrays) -> Arrays:
        tokens = [token for _ in range(buffers) for token in end_buffer(context, arrays[0])]
        return [after(arrays[0], tokens)]

    backward = Pullback((0,), lambda _, cotangents, __: ended(cotangents), unread=(0,))
    return differentiable(context.stream, ended, list, [backward])


def paced(x: mx.array) -> mx.array:
    """`x`. If it is large, a command buffer ends after it and another after its gradient.

    On CUDA, the buffers that the host encodes ahead would otherwise keep the used arrays of about
    ten layers alive, which take as much memory as the backward pass needs. See `Pacer`.
    """
    if x.size < LEAST_ELEMENTS or (context := context_of(None)).backend != "cuda":
        return x
    return cached(_ending, context, BUFFERS)([x])[0]
