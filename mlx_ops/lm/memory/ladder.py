"""The settings of the levers for one model, from the cheapest to the one that saves most."""

import math
from collections.abc import Iterator
from itertools import pairwise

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


def _groups(recomputes: list[bool], kept: int) -> dict[int, int]:
    """Each group's last layer and its size, so that the inputs of at most `kept` layers are held.

    While a group runs again, each earlier group holds its input too. So the groups get shorter.
    """
    found, excess, run = dict[int, int](), sum(recomputes) - kept, 0
    for number, (own, following) in enumerate(pairwise(recomputes)):
        run = run + 1 if own else 0
        if excess > 0 and run > 1 and (run >= min(kept - len(found), excess + 1) or not following):
            found[number], excess, run = run, excess - run + 1, 0
    return found


def _rung(layers: list[Layer], mlps: int, whole: int, kept: int, tokens: int, tile: int) -> Rung:
    """The first layers with a gradient run their MLPs again, or all of themselves."""
    found, place = [], 0
    for layer in layers:
        recomputes = layer.has_gradient and layer.can_repeat and place < whole
        chosen = layer.has_gradient and (place < mlps or (place < whole and not recomputes))
        # Where an MLP keeps nothing anyway, tiles cost no arithmetic.
        is_tiled = chosen or (tokens > tile and (recomputes or not layer.has_gradient))
        found.append(LayerLevers(layer.path, layer.mlps * is_tiled, recomputes))
        place += layer.has_gradient
    for last, size in _groups([each.recomputes for each in found], kept).items():
        found[last] = found[last]._replace(grouped=size)
    return tuple(each for each in found if each.mlps or each.recomputes), tile


def ladder(layers: list[Layer], tokens: int, length: int, checkpoints: bool = False) -> list[Rung]:
    """For a step of so many tokens, in rows of this length.

    The first rung has no lever or, with `checkpoints`, runs every layer again.
    """
    count = sum(layer.has_gradient for layer in layers)

    def settings() -> Iterator[tuple[int, int, int, int]]:
        mlps = count * (length >= LONG_ROW)
        if not checkpoints:
            yield 0, 0, count, tokens
            yield from ((k, 0, count, TILE) for k in range(mlps + 1))
            yield from ((mlps, k, count, TILE) for k in range(count))
        yield mlps, count, count, TILE
        small = min(ceil_div(tokens, MAX_TILES * 128) * 128, TILE)
        fewest = (math.isqrt(8 * count) + 1) // 2  # Groups of n, n - 1, ... must cover the layers.
        yield from ((mlps, count, kept, small) for kept in range(count, fewest - 1, -1))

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
