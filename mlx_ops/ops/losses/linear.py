"""Chooses the passes of a linear loss, by which gradients are likely and which are wanted."""

import math
import warnings
from collections.abc import Sequence
from functools import partial

import mlx.core as mx
from mlx.nn.layers.distributed import sum_gradients

from mlx_ops.ops import checks as check
from mlx_ops.ops.losses.heads import QUANTIZATION_ARRAYS, Head
from mlx_ops.ops.losses.likelihood import Likelihood
from mlx_ops.ops.losses.objective import Objective, Tile, definition
from mlx_ops.ops.losses.tiled import Side, Tiled
from mlx_ops.runtime.autodiff import Pullback, differentiable, in_turn, pull_back
from mlx_ops.runtime.backends import Context, fused_on_gpu
from mlx_ops.runtime.internals import (
    may_be_differentiated,
    may_be_transformed,
    watch_cotangent,
    watch_gradients,
)
from mlx_ops.runtime.launch import Arrays, Function


def linear_loss(
    context: Context,
    objective: Objective,
    projected: Sequence[tuple[mx.array, Head]],
    targets: Arrays,
    *,
    training: bool,
    group: mx.distributed.Group | None = None,
    weights: mx.array | None = None,
) -> Arrays:
    """The results of a checked call, with the leading axes of the hidden states.

    Args:
        context: Where it runs.
        objective: The loss.
        projected: The hidden states and head of the model, and then of any teacher.
        targets: Those of the rows, if the loss has any.
        training: Whether to make gradients in the forward pass. A row must have one first result.
        group: The ranks over which the head is split.
        weights: Those of the rows, if the results are only going to be summed with them.
    """
    leading, head = projected[0][0].shape[:-1], projected[0][1]
    rows, sides = math.prod(leading), []
    features = [each.features(x.astype(check.promoted(x.dtype))) for x, each in projected]
    if group is not None:
        features = [[sum_gradients(group)(array) for array in each] for each in features]
    pairs = list(zip(features, (each for _, each in projected), strict=True))
    if context.exporting or rows == 0:
        logits = [each.projection.logits(own + each.arrays)[0] for own, each in pairs]
        first = group.rank() * head.classes if group else 0
        return definition(objective, Tile(logits, targets, first), group)

    arrays: Arrays = []
    for own, each in pairs:
        sides.append(Side(each.projection, len(arrays)))
        arrays += [array.reshape(rows, array.shape[-1]) for array in own] + each.arrays
    numbers = range(len(arrays), len(arrays) + len(targets))
    arrays += [array.reshape(rows, *array.shape[len(leading) :]) for array in targets]
    tiled = Tiled(context, objective, sides, numbers, (rows, head.classes), group)

    if not may_be_transformed():
        results = tiled.forward(arrays)[:-1]
    elif not training:
        results = _Rules(tiled, ())(tiled.forward, arrays)
    else:
        results = _training(tiled, arrays, head, None if weights is None else weights.flatten())
    return [result.reshape(leading + result.shape[1:]) for result in results]


def _training(tiled: Tiled, arrays: Arrays, head: Head, weights: mx.array | None) -> Arrays:
    """Makes gradients in the forward pass, for a cotangent that the true one is a multiple of.

    A row's features take that row's multiple. A head needs one multiple for all the rows.
    """
    model, cotangent = tiled.sides[0], mx.ones(tiled.shape[0])
    made = tuple(model.features)
    if weights is not None:
        made += tuple(
            k
            for k, name, trainable in zip(
                model.head, head.projection.head, head.trainable, strict=True
            )
            if trainable and name not in QUANTIZATION_ARRAYS and may_be_differentiated(arrays[k])
        )
    forward: Function = partial(tiled.forward_and_gradients, made)
    if weights is not None and made[-1] in model.head:
        cotangent = mx.stop_gradient(weights).astype(mx.float32)
    elif isinstance(tiled.objective, Likelihood) and tiled.serves_online(arrays):
        forward = partial(tiled.forward_online, tiled.objective)
    return _Rules(tiled, made)(forward, [*arrays, cotangent])


@fused_on_gpu
def _scaled(gradient: mx.array, factor: mx.array, like: mx.array) -> mx.array:
    return (gradient * factor).astype(like.dtype)


class _Rules:
    """The derivative rules of one call, whose forward pass makes the gradients `made`.

    All the gradients of a side must come from one walk over the tiles, and a frozen head's not at
    all. So the pullbacks are chosen as MLX shows which gradients it wants.
    """

    def __init__(self, tiled: Tiled, made: tuple[int, ...]) -> None:
        self._tiled, self._made = tiled, made
        self._wanted = set(tiled.sides[0].features)
        self._floats: list[int] = []
        self._pullbacks: list[Pullback] = []

    def __call__(self, forward: Function, arrays: Arrays) -> Arrays:
        tiled, saved = self._tiled, 1 + len(self._made)
        inputs = range(tiled.sides[-1].head.stop)
        self._floats = [k for k in inputs if mx.issubdtype(arrays[k].dtype, mx.floating)]
        self._want(0)
        function = differentiable(
            tiled.context.stream,
            forward,
            tiled.reference,
            self._pullbacks,
            saved=saved,
            batching=in_turn,
        )
        watched = [k for k in self._floats if k not in self._wanted]
        first, *more = watch_gradients(lambda a: function(a)[:-saved], arrays, watched, self._want)
        return [first, *(watch_cotangent(result, self._discard_made) for result in more)]

    def _discard_made(self) -> None:
        """They are for the first result alone."""
        self._made = ()
        self._want(0)

    def _want(self, number: int) -> None:
        tiled = self._tiled
        self._wanted.add(number)
        ready = tuple(k for k in self._made if k in self._wanted)
        found = [Pullback(ready, partial(self._from_forward, self._made, ready))]
        for i, side in enumerate(tiled.sides):
            of = tuple(k for k in (*side.features, *side.head) if k in self._wanted - set(ready))
            found.append(Pullback(of, partial(tiled.backward, i, of)))
        # These are never evaluated, unless MLX wants one without having shown it.
        rest = tuple(k for k in self._floats if k not in self._wanted)
        found.append(Pullback(rest, lambda a, g, _: pull_back(tiled.reference, a, g, rest)))
        self._pullbacks[:] = [pullback for pullback in found if pullback.of]

    def _from_forward(
        self,
        made: tuple[int, ...],
        of: tuple[int, ...],
        arrays: Arrays,
        cotangents: Arrays,
        saved: Arrays,
    ) -> Arrays:
        if of != made:
            warnings.warn(
                "[linear_cross_entropy] training=True made a gradient for the head, which was not "
                "asked for. Freeze the head, or pass it through mx.stop_gradient.",
                stacklevel=1,
            )
        assumed, gradients = arrays[-1], dict(zip(made, saved[1:], strict=True))
        multiples = mx.where(assumed == 0, 0, cotangents[0] / assumed)
        features, common = self._tiled.sides[0].features, multiples[mx.argmax(mx.abs(assumed))]
        return [
            _scaled(
                gradients[k],
                multiples[:, None] if k in features else common,
                mx.zeros((), arrays[k].dtype),
            )
            for k in of
        ]
