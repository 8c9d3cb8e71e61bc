"""What `segments` means for a layer that reads its tokens in order.

Each run of one id is a document. A negative id is padding, which does not end a document.
"""

import mlx.core as mx


def _shifted(x: mx.array, first: int) -> mx.array:
    return mx.pad(x[:, :-1], [(0, 0), (1, 0)], constant_values=first)


def restarts(segments: mx.array) -> mx.array:
    """Whether each token starts a document that is not its row's first."""
    real = segments >= 0
    previous = _shifted(mx.cummax(mx.where(real, mx.arange(segments.shape[1]), -1), 1), -1)
    other = mx.take_along_axis(segments, mx.maximum(previous, 0), 1)
    return mx.stop_gradient(real & (previous >= 0) & (other != segments))


def in_order(segments: mx.array, reach: int) -> tuple[mx.array, mx.array]:
    """Each row's tokens with the padding moved to the end, and each one's position in its document.

    The position is -1 for padding. The first document also sees `reach` positions before the row.
    """
    positions = mx.arange(length := segments.shape[1])
    order = mx.argsort(mx.where(segments < 0, positions + length, positions), 1).astype(mx.int32)
    ids = mx.take_along_axis(segments, order, 1)
    starts = mx.where((positions > 0) & (ids != _shifted(ids, 0)), positions, -reach)
    depth = mx.where(ids < 0, -1, positions - mx.cummax(starts, 1))
    return mx.stop_gradient(order), mx.stop_gradient(depth)
