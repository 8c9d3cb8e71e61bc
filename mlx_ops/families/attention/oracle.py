"""Attention and its gradients in NumPy float64, with the size of the terms behind each element."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mlx_ops.families import oracle
from mlx_ops.measure.accuracy import Floats


class Sum(NamedTuple):
    """Sums, and the root of the sum of their terms' squares, to which rounding errors add up."""

    value: Floats
    terms: Floats


def _reduced(value: Floats, squares: Floats, shape: tuple[int, ...]) -> Sum:
    """Sums over the axes along which an array of `shape` was broadcast."""
    full = (1,) * (value.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(full) if size == 1)
    return Sum(value.sum(axes).reshape(shape), np.sqrt(squares.sum(axes)).reshape(shape))


class Attention:
    """Takes the arguments of `mlx_ops.attention`, as NumPy arrays.

    Its `score_mod` takes all the scores at once, and gives the new ones and their derivatives.

    Attributes:
        output: The result.
        logsumexp: That of each query's scores and sink.
        capped_scores: The scores that `score_mod` gets.
    """

    def __init__(
        self,
        q: Floats,
        k: Floats,
        v: Floats,
        *,
        window_size: int = -1,
        segments: Floats | tuple[Floats, Floats] | None = None,
        sinks: Floats | None = None,
        mask: Floats | str | None = None,
        score_mod: Callable[[Floats], tuple[Floats, Any]] = lambda z: (z, 1.0),
        **scoring: Any,
    ) -> None:
        self._group, self._sinks, self._mask = q.shape[1] // k.shape[1], sinks, mask
        self._q, self._k, self._v = q, np.repeat(k, self._group, 1), np.repeat(v, self._group, 1)
        self.capped_scores, of_cap = oracle.scores(q @ self._k.swapaxes(2, 3), **scoring)
        z, of_mod = score_mod(self.capped_scores)
        z, of_mask = oracle.scores(z, mask=mask)
        self._derivative = of_cap * of_mod * of_mask
        keys = np.arange(k.shape[2])
        positions = np.arange(q.shape[2]) + k.shape[2] - q.shape[2]
        if window_size != -1:
            z = np.where(np.abs(positions[:, None] - keys) < window_size, z, -np.inf)
        if segments is not None:
            pair = segments if isinstance(segments, tuple) else (segments[..., positions], segments)
            own, others = (np.atleast_2d(ids)[:, None, :, None] for ids in pair)
            z = np.where((own == others.swapaxes(2, 3)) & (own >= 0), z, -np.inf)
        column = np.full(q.shape[1], -np.inf) if sinks is None else sinks
        z = np.concatenate([z, np.broadcast_to(column[:, None, None], (*z.shape[:3], 1))], -1)
        weights = oracle.softmax(z)
        self._p, self._sink_weights = weights[..., :-1], weights[..., -1]
        self.logsumexp = oracle.logsumexp(z)
        self.output = Sum(self._p @ self._v, np.sqrt(self._p**2 @ self._v**2))

    def _over_queries(self, a: Floats, a_squares: Floats, b: Floats) -> Sum:
        """`a.T @ b`, summed over the query heads of each KV head."""
        value, squares = a.swapaxes(2, 3) @ b, a_squares.swapaxes(2, 3) @ b**2
        shape = (len(value), -1, self._group, *value.shape[2:])
        return Sum(value.reshape(shape).sum(2), np.sqrt(squares.reshape(shape).sum(2)))

    def gradients(
        self, cotangent: Floats, to_logsumexp: Floats | float = 0.0, of_scores: bool = False
    ) -> dict[str, Sum]:
        """The gradients of q, k, v, any sinks and additive mask, and maybe of the final scores."""
        g, p, v = cotangent, self._p, self._v
        delta = (g * self.output.value).sum(-1) - to_logsumexp
        delta_squares = (g**2 * (self.output.value**2 + self.output.terms**2)).sum(-1) + delta**2
        to_z = p * (g @ v.swapaxes(2, 3) - delta[..., None])
        squares = p**2 * (g**2 @ v.swapaxes(2, 3) ** 2 + delta_squares[..., None]) + to_z**2
        to_x, x_squares = to_z * self._derivative, squares * self._derivative**2
        found = {
            "q": Sum(to_x @ self._k, np.sqrt(x_squares @ self._k**2)),
            "k": self._over_queries(to_x, x_squares, self._q),
            "v": self._over_queries(p, p**2, g),
        }
        if self._sinks is not None:
            w = self._sink_weights
            found["sinks"] = Sum(
                -(w * delta).sum((0, 2)), (w**2 * delta_squares).sum((0, 2)) ** 0.5
            )
        if isinstance(self._mask, np.ndarray) and self._mask.dtype != bool:
            found["mask"] = _reduced(to_z, squares, self._mask.shape)
        return found | {"scores": Sum(to_z, np.sqrt(squares))} if of_scores else found
