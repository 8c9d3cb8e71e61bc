"""The benchmark cases of attention's variants, and of mask arrays."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx

import mlx_ops
from mlx_ops.families.attention.recipes import RECIPES, Recipe
from mlx_ops.families.benchmark import BF16, Case, length_cut, normals, trained

GROUP, CAUSAL_GROUP = "variants + backward", "causal block mask + backward"
SIZES = 64, 128


def heads_and_length() -> tuple[int, int]:
    return 16 if length_cut() < 8 else 2, max(8192 // length_cut(), 256)


def _inputs(recipe: Recipe, size: int) -> list[mx.array]:
    """A cotangent, q, k, v and the operands."""
    heads, length = heads_and_length()
    operands = [mx.array(each) for each in recipe.operands(heads, length)]
    return normals(BF16, *[(1, heads, length, size)] * 4, std=1.0) + operands


def _of_recipe(name: str, size: int) -> Case:
    """A block mask is made beforehand, as a model makes it once for all layers."""
    recipe, (heads, length), made = RECIPES[name], heads_and_length(), dict[str, Any]()

    def inputs() -> list[mx.array]:
        arrays = _inputs(recipe, size)
        if recipe.has_block_mask:
            made.update(recipe.options(heads, length, arrays[4:]))
            mx.eval(made["mask"].arrays)
        return arrays

    def ours(q: mx.array, k: mx.array, v: mx.array, *operands: mx.array) -> Any:
        options = made or recipe.options(heads, length, operands)
        return mlx_ops.attention(q, k, v, scale=size**-0.5, **options)

    # The GPU waits while MLX encodes its first kernels, so short calls need long rounds.
    step, batch = trained(ours, 3 + recipe.learned), 1 if recipe.learned else 32
    return Case(GROUP, name, (length, size), BF16, inputs, step, None, batch=batch, memory=True)


def _beside_causal(name: str, size: int, return_logsumexp: bool) -> Case:
    """The baseline is our own `"causal"`. Asking for the logsumexp keeps that on our kernel."""

    def causal(q: mx.array, k: mx.array, v: mx.array) -> Any:
        options: Any = {"mask": "causal", "return_logsumexp": return_logsumexp}
        result = mlx_ops.attention(q, k, v, scale=size**-0.5, **options)
        return result[0] if return_logsumexp else result

    case = _of_recipe("Causal as a block mask", size)
    return case._replace(group=CAUSAL_GROUP, name=name, stock=trained(causal, 3), memory=False)


def _making(name: str) -> Case:
    recipe, (heads, length) = RECIPES[name], heads_and_length()

    def make(*operands: mx.array) -> mx.array:
        seen: mx.array = recipe.options(heads, length, operands)["mask"].arrays["seen_keys"]
        return seen

    def inputs() -> list[mx.array]:
        return [mx.array(each) for each in recipe.operands(heads, length)]

    return Case("block masks", name, (length, length), mx.bool_, inputs, make, None)


def _under_an_array(name: str, shown: float, size: int) -> Case:
    """A mask array that shows about this share of its blocks of 128 x 128."""
    (heads, length), scale = heads_and_length(), size**-0.5

    def inputs() -> list[mx.array]:
        blocks = mx.arange(length) // 128
        mask = (blocks[:, None] * 7 + blocks * 3) % 10 < 10 * shown
        return [
            *normals(BF16, *[(1, heads, length, size)] * 4, std=1.0),
            mask | mx.eye(length, dtype=mx.bool_),
        ]

    def under(attention: Any, q: mx.array, k: mx.array, v: mx.array, mask: mx.array) -> Any:
        return attention(q, k, v, scale=scale, mask=mask)

    sides = mlx_ops.attention, mx.fast.scaled_dot_product_attention
    ours, stock = (trained(partial(under, each), 3) for each in sides)
    return Case("mask arrays + backward", name, (length, size), BF16, inputs, ours, stock, batch=8)


def cases() -> Iterator[Case]:
    for size in SIZES:
        yield from (_of_recipe(name, size) for name in RECIPES)
        yield _beside_causal('Against "causal"', size, return_logsumexp=False)
        yield _beside_causal('Against "causal" on our kernel', size, return_logsumexp=True)
        yield _under_an_array("Nine blocks in ten hidden", 0.1, size)
        yield _under_an_array("None hidden", 1.0, size)
    yield from (_making(name) for name, recipe in RECIPES.items() if recipe.has_block_mask)
