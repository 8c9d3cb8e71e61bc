"""The settings of the levers for one model, from the cheapest to the one that saves most."""

import math
from collections.abc import Iterator

from mlx_ops.lm.memory.layers import Layer
from mlx_ops.patching.levers.layers import LayerLevers
from mlx_ops.runtime.launch import ceil_div

Rung = tuple[tuple[LayerLevers, ...], int]  # the levers of the layers, and the tokens of a tile

TILE = 4096  # tokens, which are enough to keep a GPU busy
# The smaller tiles of the last rungs are bounded, since each adds its launches.
MAX_TILES = 16
# A whole layer saves about twice the memory of its MLP. In shorter rows than this it also costs
# less than twice as much to run again, since its attention is cheap.
LONG_ROW = 8192


def _rung(layers: list[Layer], mlps: int, whole: int, group: int, tokens: int, tile: int) -> Rung:
    """The first layers with a gradient run their MLPs again, or all of themselves."""
    found, place, run = [], 0, 0
    for layer in layers:
        recomputes = layer.has_gradient and layer.can_repeat and place < whole
        chosen = layer.has_gradient and (place < mlps or (place < whole and not recomputes))
        # Where an MLP keeps nothing anyway, tiles cost no arithmetic.
        is_tiled = chosen or (tokens > tile and (recomputes or not layer.has_gradient))
        run = run + 1 if recomputes else 0
        ends_group = recomputes and group > 1 and run % group == 0 and layer is not layers[-1]
        levers = LayerLevers(layer.path, layer.mlps * is_tiled, recomputes, group * ends_group)
        found += [levers] * bool(levers.mlps or recomputes)
        place += layer.has_gradient
    return (*found,), tile


def ladder(layers: list[Layer], tokens: int, length: int, checkpoints: bool = False) -> list[Rung]:
    """For a step of so many tokens, in rows of this length.

    The first rung has no lever or, with `checkpoints`, runs every layer again.
    """
    count = sum(layer.has_gradient for layer in layers)

    def settings() -> Iterator[tuple[int, int, int, int]]:
        mlps = count * (length >= LONG_ROW)
        if not checkpoints:
            yield 0, 0, 1, tokens
            yield from ((k, 0, 1, TILE) for k in range(mlps + 1))
            yield from ((mlps, k, 1, TILE) for k in range(count))
        yield mlps, count, 1, TILE
        small = min(ceil_div(tokens, MAX_TILES * 128) * 128, TILE)
        yield from ((mlps, count, group, small) for group in range(1, math.isqrt(count) + 1))

    rungs = (_rung(layers, *each[:3], tokens, min(each[3], tokens)) for each in settings())
    return [*dict.fromkeys(rungs)]


def extra_arithmetic(layers: list[Layer], levers: tuple[LayerLevers, ...], trained: float) -> float:
    """The layers' matmuls that run again, over those of a plain step. It is at most that.

    `trained` is the share of their weights that have a gradient.
    """
    by_path, extra = {layer.path: layer for layer in layers}, 0
    for each in levers:
        layer = by_path[each.path]
        own = layer.size if each.recomputes else layer.mlp_size * layer.has_gradient
        extra += own + layer.size * max(each.grouped - 1, 0)
    plain = sum(layer.size * (1 + layer.has_gradient * (1 + trained)) for layer in layers)
    return extra / plain if plain else 0.0
