"""What the three linear losses share: it names a call's arrays, and chooses its passes."""

import math
from collections.abc import Sequence

import mlx.core as mx
from mlx.nn.layers.distributed import sum_gradients

from mlx_ops.ops import checks as check
from mlx_ops.ops.linear_losses.heads import QUANTIZATION_ARRAYS, Head, Projection
from mlx_ops.ops.linear_losses.launch_configs import limits_for
from mlx_ops.ops.linear_losses.rules import Rules
from mlx_ops.ops.linear_losses.tiled import ASSUMED_COTANGENT, Side, Tiled
from mlx_ops.ops.losses.objective import Objective, Tile, definition
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.internals.gradients import may_be_differentiated
from mlx_ops.runtime.internals.transforms import is_traced, may_be_transformed
from mlx_ops.runtime.launch import Arrays, Named


def linear_loss(
    context: Context,
    objective: Objective,
    projected: Sequence[tuple[mx.array, Head]],
    targets: mx.array | None,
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
        targets: The targets of the rows, if the loss has any.
        training: Whether to make gradients in the forward pass. The first result must then have
            one value for each row.
        group: The ranks over which the head is split.
        weights: The weights of the rows, if the results are only going to be summed with them.
    """
    leading, head = projected[0][0].shape[:-1], projected[0][1]
    rows, sides, arrays = math.prod(leading), [], Named()
    for prefix, (hidden, each) in zip(("", "teacher_"), projected, strict=False):
        features = each.features(hidden.astype(check.promoted(hidden.dtype)))
        if group is not None:
            features = {name: sum_gradients(group)(array) for name, array in features.items()}
        projection = Projection(tuple(features), tuple(each.arrays), each.quantization)
        sides.append(Side(projection, prefix, each.trained))
        arrays |= {prefix + name: array for name, array in (features | each.arrays).items()}
    if context.exporting or rows == 0:
        logits = [side.projection.logits(side.inputs(arrays)) for side in sides]
        first = group.rank() * head.classes if group else 0
        return definition(
            objective, Tile(logits, [] if targets is None else [targets], first), group
        )

    for name in (name for side in sides for name in side.features):
        arrays[name] = arrays[name].reshape(rows, arrays[name].shape[-1])
    if targets is not None:
        arrays["targets"] = targets.reshape(rows, *targets.shape[len(leading) :])
    limits = limits_for(context, arrays["hidden"].dtype)
    tiled = Tiled(context, objective, sides, (rows, head.classes), group, limits)

    if not may_be_transformed():
        results = tiled.forward(arrays)[:-1]
    elif not training:
        results = Rules(tiled, arrays).apply(tiled.forward)
    else:
        results = _training(tiled, arrays, None if weights is None else weights.flatten())
    return [result.reshape(leading + result.shape[1:]) for result in results]


def _trained_arrays(model: Side, arrays: Named) -> tuple[str, ...]:
    """The arrays of the head whose gradients the forward pass should make."""
    if model.trained is None:
        return ("weight",) if may_be_differentiated(arrays["weight"]) else ()
    possible = (name for name in model.head if name not in QUANTIZATION_ARRAYS)
    return tuple(name for name in possible if name in model.trained and is_traced(arrays[name]))


def _training(tiled: Tiled, arrays: Named, weights: mx.array | None) -> Arrays:
    """Compute the gradients in the forward pass, for an assumed cotangent.

    The backward pass rescales them. A row of the features can take that row's own factor. A head's
    gradient is a sum over the rows, and so needs `weights` to fix their proportions.
    """
    model = tiled.sides[0]
    of_head = () if weights is None else _trained_arrays(model, arrays)
    made, assumed = model.features + of_head, mx.ones(tiled.shape[0])
    if weights is not None and of_head:
        assumed = mx.stop_gradient(weights).astype(mx.float32)
    rules = Rules(tiled, arrays | {ASSUMED_COTANGENT: assumed}, made)
    if not of_head and tiled.serves_online(arrays):
        return rules.apply(tiled.forward_online)
    return rules.apply(lambda named: tiled.forward_and_gradients(made, named))
