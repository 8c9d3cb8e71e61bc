"""`divergence`. Its kernels are in `kernels/losses/divergence.h`."""

import math
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops import checks as check
from mlx_ops.ops.checks import DivergenceKind
from mlx_ops.ops.losses.objective import (
    Tile,
    field,
    logits_gradient,
    on_whole_rows,
    shifted_moment,
    weighted,
)
from mlx_ops.ops.losses.rows import check_classes, classes_last
from mlx_ops.ops.rows.kernel import Output, RowKernel
from mlx_ops.ops.rows.program import RowOp
from mlx_ops.ops.scores import Scoring, max_and_sum, scores, widen
from mlx_ops.runtime.backends import Context, StreamOrDevice, context_of
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays

# The side whose probabilities weigh the log-ratios: the student is 0 and the teacher 1.
_KINDS = {"forward_kl": 1, "reverse_kl": 0, "js": None}


def divergence(
    student: mx.array,
    teacher: mx.array,
    axis: int = -1,
    *,
    kind: DivergenceKind = "forward_kl",
    scale: float = 1.0,
    softcap: float | None = None,
    beta: float = 0.5,
    stream: StreamOrDevice = None,
) -> mx.array:
    """`sum(t * log(t / s))` by default, where `s` and `t` are the softmaxes of the two logits.

    Both sides may be differentiated.

    Args:
        student: Logits. One of -inf has probability 0.
        teacher: Logits of the same shape.
        axis: The axis of the classes.
        kind: `"forward_kl"` is KL(teacher || student), and `"reverse_kl"` the other way round.
            `"js"` is Jensen-Shannon: `beta * KL(t || m) + (1 - beta) * KL(s || m)`.
        scale: Multiplies both logits; the inverse of a temperature.
        softcap: Bounds both scaled logits by `softcap * tanh(z / softcap)`.
        beta: The teacher's share of the mixture `m`, strictly between 0 and 1.
        stream: The stream or device to run on.

    Returns:
        The divergence of each row in nats, in float32.

    Example:
        >>> mlx_ops.divergence(mx.array([[0.0, 0.0]]), mx.array([[0.0, -mx.inf]]))
        array([0.693147], dtype=float32)
    """
    op, context = "divergence", context_of(stream)
    student, teacher = check.real(op, "student", student), check.real(op, "teacher", teacher)
    if student.shape != teacher.shape:
        raise ValueError(
            f"[{op}] student and teacher must have one shape, "
            f"got {student.shape} and {teacher.shape}."
        )
    axis, scoring = check.axis(op, axis, student.ndim), check.scoring(op, scale, softcap)
    objective = checked(op, kind, beta, scoring, scoring)
    check_classes(op, student.shape[axis])
    with mx.stream(context.stream):
        logits = [classes_last(side, axis) for side in (student, teacher)]
        return on_whole_rows(context, objective, logits)[0]


def checked(op: str, kind: Any, beta: Any, student: Scoring, teacher: Scoring) -> "Divergence":
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"[{op}] kind must be one of {tuple(_KINDS)}, got {kind!r}.")
    if not 0 < (beta := check.number(op, "beta", beta)) < 1:
        raise ValueError(f"[{op}] beta must lie strictly between 0 and 1, got {beta}.")
    return Divergence(_KINDS[kind], (student, teacher), (1 - beta, beta))


class Divergence(NamedTuple):
    """A KL divergence measured from the side `source`, or Jensen-Shannon. See `Objective`.

    A row's sums have shape (2, 3): for each side its max, its sum of `exp(z - max)`, and a term.
    For KL, the source's term is the sum of `exp(z - max)` times its `z - max` less the other's.
    For Jensen-Shannon, a second pass makes each term that side's KL divergence from the mixture.
    """

    source: int | None
    scorings: tuple[Scoring, Scoring]
    shares: tuple[float, float]  # of the mixture

    @property
    def scoring(self) -> Scoring:
        """The one that makes the larger gradients."""
        return max(self.scorings, key=lambda each: abs(each.scale))

    def _swapped(self) -> "Divergence":
        source = None if self.source is None else 1 - self.source
        return Divergence(source, self.scorings[::-1], self.shares[::-1])

    @property
    def passes(self) -> int:
        return 2 if self.source is None else 1

    def _run(self, context: Context, role: str, logits: Arrays, **rows: mx.array) -> mx.array:
        arrays = {"x": logits[0], "y": logits[1], **rows}
        inputs = tuple([(name, array.dtype) for name, array in arrays.items()])
        kernel = cached(_kernel, context, self, role, inputs)
        (result,) = kernel(arrays).values()
        return result

    def _log_probabilities(self, logits: Arrays, sums: mx.array) -> Arrays:
        found = []
        for side, x in enumerate(logits):
            row_max, total, _ = _of_side(mx.expand_dims(sums, -3), side)
            found.append((scores(x, None, self.scorings[side]) - row_max) - mx.log(total))
        return found

    def _from_mixture(self, own: mx.array, other: mx.array) -> mx.array:
        """`p * log(p / m)` for the first side, from the log-probabilities of both."""
        # The bound keeps the derivatives finite, and is far beyond where exp() underflows.
        gap = mx.maximum(other, -1e30) - mx.maximum(own, -1e30)
        odds = math.log(self.shares[1] / self.shares[0])
        return weighted(mx.exp(own), -math.log(self.shares[0]) - mx.logaddexp(gap + odds, 0))

    def sums(self, context: Context | None, tile: Tile, earlier: mx.array | None) -> mx.array:
        if context is not None and context.has_kernels(*(x.dtype for x in tile.logits)):
            if earlier is None:
                return self._run(context, "sums", tile.logits)
            return self._run(context, "terms", tile.logits, sums=earlier)
        if earlier is not None:
            logs = self._log_probabilities(tile.logits, earlier)
            both = self._from_mixture(*logs), self._swapped()._from_mixture(*logs[::-1])
            return mx.stack([mx.sum(terms, -1, True) for terms in both], -2)
        z = [scores(x, None, each) for x, each in zip(tile.logits, self.scorings, strict=True)]
        fields = [[*max_and_sum(side, (-1,))] for side in z]
        shifted = [side - row_max for side, (row_max, _) in zip(z, fields, strict=True)]
        for i, found in enumerate(fields):
            terms = weighted(mx.exp(shifted[i]), shifted[i] - shifted[1 - i])
            found.append(mx.sum(terms, -1, True) if i == self.source else 0 * found[0])
        return mx.stack([mx.concatenate(found, -1) for found in fields], -2)

    def merged(self, stacked: mx.array, earlier: mx.array | None) -> mx.array:
        if earlier is not None:  # The second pass replaces only the terms.
            # In a shapeless export, MLX crashes on a sum over an axis of one.
            terms = stacked.squeeze(0) if len(stacked) == 1 else mx.sum(stacked, 0)
            return mx.where(mx.arange(3) == 2, terms, earlier)
        maxes, totals, terms = mx.split(stacked, 3, -1)
        row_max = mx.stop_gradient(mx.max(maxes, 0))
        shift = mx.stop_gradient(maxes - row_max)
        correction = mx.exp(shift)
        terms = shifted_moment(terms, totals, shift - shift[..., ::-1, :], correction)
        return mx.concatenate([row_max, mx.sum(totals * correction, 0), mx.sum(terms, 0)], -1)

    def _value(self, sums: mx.array, side: int) -> mx.array:
        """The KL divergence of one side from the other, or from the mixture."""
        (_, total, term), other = _of_side(sums, side), _of_side(sums, 1 - side)[1]
        return term if self.source is None else term / total - mx.log(total / other)

    def results(self, sums: mx.array, targets: Arrays) -> Arrays:
        if self.source is None:
            parts = [self._value(sums, side) * self.shares[side] for side in (0, 1)]
            return [(parts[0] + parts[1]).astype(mx.float32)]
        return [self._value(sums, self.source).astype(mx.float32)]

    def gradient(
        self, context: Context, tile: Tile, side: int, cotangents: Arrays, sums: mx.array
    ) -> mx.array:
        if side == 1:
            tile, sums = tile._replace(logits=tile.logits[::-1]), sums[..., ::-1, :]
            return self._swapped().gradient(context, tile, 0, cotangents, sums)
        if context.has_kernels(*(x.dtype for x in tile.logits)):
            return self._run(context, "backward", tile.logits, sums=sums, cotangent=cotangents[0])
        own, other = self._log_probabilities(tile.logits, sums)
        p, mean = mx.exp(own), self._value(sums, 0)[..., None]
        if self.source is None:
            slope = (self._from_mixture(own, other) - p * mean) * self.shares[0]
        else:
            slope = p - mx.exp(other) if self.source else weighted(p, own - other - mean)
        return logits_gradient(
            tile.logits[0], self.scorings[0], slope * widen(cotangents[0])[..., None]
        )


def _of_side(sums: mx.array, side: int) -> Arrays:
    """The max, the sum and the term of one side."""
    return [field(field(sums, side, -2), i) for i in range(3)]


def _kernel(
    context: Context, objective: Divergence, role: str, inputs: tuple[tuple[str, mx.Dtype], ...]
) -> RowKernel:
    kind = {0: "KL_FROM_X", 1: "KL_FROM_Y", None: "JENSEN_SHANNON"}[objective.source]
    struct, floats, output = {
        "sums": (f"DivergenceSums<{kind}>", 5, Output("sums", mx.float32, (2, 3))),
        "terms": ("JensenShannon", 2, Output("terms", mx.float32, (2, 1))),
        "backward": (f"DivergenceBackward<{kind}>", 0, Output("out", inputs[0][1])),
    }[role]
    step = {"sums": "PairScoring", "terms": "MixtureTerms", "backward": "LogProbabilities"}[role]
    (of_x, of_y), (x_share, y_share) = objective.scorings, objective.shares
    first_step = f"{step}<{{}}, {int(of_y.cap is not None)}>"
    op = RowOp(f"divergence_{role}", "losses/divergence.h", struct, floats, first_step=first_step)
    settings: Any = {f"y_{name}": value for name, value in of_y.settings().items()}
    settings |= {"x_share": x_share, "y_share": y_share}
    return RowKernel(context, op, dict(inputs), [output], of_x, **settings)
