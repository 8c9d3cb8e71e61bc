"""Keeps MLX from holding the arrays of many finished layers, on CUDA."""

import mlx.core as mx

from mlx_ops.runtime.autodiff import Pullback, differentiable
from mlx_ops.runtime.backends import Context, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.internals import MIN_PACED_ELEMENTS, end_buffer
from mlx_ops.runtime.launch import Arrays, Function, after


def _ending(context: Context) -> Function:
    def ended(arrays: Arrays) -> Arrays:
        return [after(arrays[0], end_buffer(context, arrays[0]))]

    backward = Pullback((0,), lambda _, cotangents, __: ended(cotangents), unread=(0,))
    return differentiable(context.stream, ended, list, [backward])


def paced(x: mx.array) -> mx.array:
    """`x`. If it is large, a command buffer ends after it and another after its gradient.

    On CUDA, the buffers that the host encodes ahead would otherwise keep the used arrays of about
    ten layers alive, which take as much memory as the backward pass needs. See `Pacer`.
    """
    if x.size < MIN_PACED_ELEMENTS or (context := context_of(None)).backend != "cuda":
        return x
    return cached(_ending, context)([x])[0]
