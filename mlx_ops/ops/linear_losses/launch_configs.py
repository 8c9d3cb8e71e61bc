"""The size of the tiles in which a linear loss makes its logits."""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.tuned import Tunable, require, require_counts

TILE_ELEMENTS = 1 << 26
TILE_ROWS = 8192
ONLINE_ROWS = 2048  # Shorter, wider tiles make fewer partial gradients to add up.


class TileLimits(NamedTuple):
    """The most elements of a tile, its most rows, and its most rows in `Tiled.forward_online`."""

    elements: int
    rows: int
    online_rows: int


def _parse(backend: str, dtype: mx.Dtype, bucket: str, choice: Any) -> TileLimits:
    limits = TileLimits(**choice)
    require_counts(*limits)
    require(limits.elements <= TILE_ELEMENTS, "a larger tile would take too much memory")
    return limits


TUNABLE = Tunable("linear tiles", ("losses/cross_entropy_step.h",), _parse)


def limits_for(context: Context, dtype: mx.Dtype) -> TileLimits:
    default = TileLimits(TILE_ELEMENTS, TILE_ROWS, ONLINE_ROWS)
    return TUNABLE.choices(context, dtype).get("any", default)


def online_limits(context: Context, limits: TileLimits) -> TileLimits:
    """The tile limits of `Tiled.forward_online`, which holds the fewest arrays for each tile.

    On CUDA the gaps between tiles take a few percent of its time, so there it has half as many.
    """
    elements = limits.elements * (2 if context.backend == "cuda" else 1)
    return limits._replace(elements=elements, rows=min(limits.rows, limits.online_rows))
