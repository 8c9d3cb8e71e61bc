"""The attention cases in PyTorch: FlexAttention, and its FlashAttention-2 and cuDNN back ends."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from bench.rivals import STREAM, replayed, seconds
from mlx_ops.families.attention.benchmarks import Shape
from mlx_ops.families.attention.recipes import Recipe

Function = Callable[..., Any]

_BACK_ENDS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def _flex(shape: Shape) -> Function:
    ids = torch.from_numpy(shape.segments()).int().cuda()

    def visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        seen = query >= key
        if shape.window:
            seen = seen & (query - key < shape.window)
        if shape.documents > 1:
            seen = seen & (ids[batch, query] == ids[batch, key])
        return seen

    def capped(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return shape.softcap * torch.tanh(score / shape.softcap)

    return partial(
        torch.compile(flex_attention, dynamic=False),
        score_mod=capped if shape.softcap else None,
        block_mask=create_block_mask(visible, shape.rows, None, shape.length, shape.length, "cuda"),
        enable_gqa=True,
    )


def _on(back_end: Any, *arrays: Any) -> Any:
    with sdpa_kernel(back_end):
        return scaled_dot_product_attention(*arrays, is_causal=True, enable_gqa=True)


def _step(function: Function, backward: bool, arrays: list[Any]) -> Any:
    *inputs, cotangent = arrays
    output = function(*inputs)
    return torch.autograd.grad(output, inputs, cotangent) if backward else output


def prepare(
    shape: Shape, backward: bool, batch: int, rounds: int
) -> Callable[[], dict[str, float]]:
    """Compile each rival that serves the case. Returns the function that times them, in µs."""
    torch._dynamo.config.recompile_limit = 64
    rivals = {"FlexAttention": _flex(shape)}
    if not shape.window and not shape.softcap and shape.documents == 1:
        rivals |= {name: partial(_on, back_end) for name, back_end in _BACK_ENDS.items()}
    steps = {name: partial(_step, function, backward) for name, function in rivals.items()}
    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda", requires_grad=backward)
    heads = (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    arrays = [normal(shape.rows, count, shape.length, shape.size) for count in heads]
    torch.cuda.synchronize()
    for name, step in list(steps.items()):
        try:
            with torch.cuda.stream(STREAM):
                step(arrays)
        except RuntimeError as error:  # Not every back end has a kernel for every card and shape.
            print(f"{name} is left out on {shape}: {error}")
            del steps[name]
    torch.cuda.empty_cache()
    return lambda: {n: replayed(partial(step, arrays), batch, rounds) for n, step in steps.items()}


def _on_the_gpu(recipe: Recipe, heads: int, length: int) -> list[Any]:
    operands = [torch.from_numpy(each).cuda() for each in recipe.operands(heads, length)]
    return [x.requires_grad_(k < recipe.learned) for k, x in enumerate(operands)]


def _mask_maker(recipe: Recipe, operands: list[Any], heads: int, length: int) -> Function:
    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        return j <= i if recipe.changes_scores else recipe.function(b, h, i, j, *operands)

    make = torch.compile(create_block_mask, dynamic=False)
    return partial(make, visible, *recipe.mask_shape(heads, length), "cuda")


def variant(
    recipe: Recipe, heads: int, length: int, size: int, batch: int, rounds: int
) -> Callable[[], dict[str, float]]:
    """Compile FlexAttention for a recipe. Returns the function that times both passes, in µs."""
    torch._dynamo.config.recompile_limit = 64
    with torch.cuda.stream(STREAM):
        operands, options = _on_the_gpu(recipe, heads, length), dict[str, Any]()
        if recipe.changes_scores:
            options["score_mod"] = lambda z, b, h, i, j: recipe.function(z, b, h, i, j, *operands)
        if recipe.causal or not recipe.changes_scores:
            options["block_mask"] = _mask_maker(recipe, operands, heads, length)()
        if recipe.learned > 1:  # By default its kernel would need too much shared memory.
            options["kernel_options"] = {"num_stages": 1}
        attend = torch.compile(flex_attention, dynamic=False)
        normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        q, k, v, cotangent = (normal(1, heads, length, size) for _ in range(4))
        arrays = [q, k, v, *operands[: recipe.learned], cotangent]
        step = partial(_step, lambda *given: attend(*given[:3], **options), True, arrays)
        step()
    return lambda: {"FlexAttention, µs": replayed(step, batch, rounds)}


def making(
    recipe: Recipe, heads: int, length: int, batch: int, rounds: int
) -> Callable[[], dict[str, float]]:
    """The function that gives the µs of a compiled `create_block_mask`."""
    torch._dynamo.config.recompile_limit = 64
    make = _mask_maker(recipe, _on_the_gpu(recipe, heads, length), heads, length)
    make()

    def microseconds() -> dict[str, float]:
        times = [seconds(lambda _: make(), None, batch) for _ in range(rounds)]
        return {"FlexAttention, µs": round(statistics.median(times) * 1e6, 1)}

    return microseconds
