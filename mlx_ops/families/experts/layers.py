"""Random layers of experts, run by our kernels and as mlx-lm runs them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.families import stock
from mlx_ops.families.quantized.checks import random_weight
from mlx_ops.ops.experts import experts
from mlx_ops.ops.experts.layer import Projection, gathered_product
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.weight import Quantization, Weight
from mlx_ops.runtime.backends import context_of

SWIGLU = Activation("silu")


class Sizes(NamedTuple):
    """A layer, and how many of its experts each token chooses."""

    experts: int
    choices: int
    width: int
    hidden: int


def random_projections(
    sizes: Sizes,
    dtype: mx.Dtype,
    quantization: Quantization | None = None,
    rank: int = 0,
    bias: bool = False,
    gated: bool = True,
) -> list[Projection]:
    """Each keeps the size of its input, and its adapter adds as much again."""

    def projection(outputs: int, inputs: int, scale: float) -> Projection:
        arrays = random_weight((sizes.experts, outputs, inputs), dtype, quantization).arrays
        if bias:
            arrays["bias"] = mx.random.normal((sizes.experts, outputs), dtype)
        if rank:
            arrays["lora_a"] = mx.random.normal((sizes.experts, rank, inputs)) / inputs**0.5
            arrays["lora_b"] = mx.random.normal((sizes.experts, outputs, rank)) / rank**0.5 / scale
        return Projection(arrays, quantization, scale)

    firsts = [projection(sizes.hidden, sizes.width, scale) for scale in (2.0, 3.0)[: 1 + gated]]
    return [*firsts, projection(sizes.width, sizes.hidden, 4.0)]


def random_choices(tokens: int, sizes: Sizes, skew: float = 0.0) -> mx.array:
    """Distinct experts for each token. With a skew, the experts' loads are log-normal."""
    logits = mx.random.gumbel((tokens, sizes.experts)) + skew * mx.random.normal((sizes.experts,))
    return mx.contiguous(mx.argsort(logits, -1)[:, -sizes.choices :])


def ours(
    x: mx.array,
    indices: mx.array,
    scores: mx.array,
    projections: Sequence[Projection],
    activation: Activation = SWIGLU,
) -> mx.array:
    """The layer as a patched model runs it: by the kernels, wherever there are any."""
    if experts.supports(context := context_of(None), x, indices, projections):
        return experts.experts(context, x, indices, scores, projections, activation)
    return builtin(x, indices, scores, projections)


def builtin(
    x: mx.array, indices: mx.array, scores: mx.array, projections: Sequence[Projection]
) -> mx.array:
    """A SwiGLU layer without biases, by mlx-lm's method: a copy of a token for each slot."""
    order = mx.argsort(chosen := mx.stop_gradient(indices).flatten())

    def project(projection: Projection, rows: mx.array) -> mx.array:
        def times(rows: mx.array, weight: Weight) -> mx.array:
            return gathered_product(rows, weight, chosen[order], in_order=True)

        y, a = times(rows, projection.weight), projection.arrays
        if "lora_a" not in a:
            return y
        update = times(
            times(rows, Weight({"weight": a["lora_a"]})), Weight({"weight": a["lora_b"]})
        )
        return y + (projection.scale * update).astype(rows.dtype)

    gate, up, down = projections
    rows = x[:, None][order // indices.shape[-1]]
    rows = project(down, stock.swiglu(project(gate, rows), project(up, rows)))
    return (rows[mx.argsort(order)].reshape(*indices.shape, -1) * scores[..., None]).sum(-2)


def with_gradients(
    layer: Callable[..., mx.array], like: Sequence[Projection], parts: Sequence[str] = ()
) -> Callable[..., dict[Any, mx.array]]:
    """A function of the cotangent, `x`, the indices, the scores and each projection's arrays.

    Its results are named as the oracle's, with gradients for those of `parts` that there are.
    """
    keys = [(n, part) for n, each in enumerate(like) for part in parts if part in each.arrays]

    def run(g: mx.array, x: mx.array, indices: mx.array, scores: Any, arrays: Any) -> Any:
        primals = {"x": x, "scores": scores} | {key: arrays[key[0]][key[1]] for key in keys}
        primals = {key: array for key, array in primals.items() if array is not None}

        def function(*values: mx.array) -> mx.array:
            given = dict(zip(primals, values, strict=True))
            projections = [
                each._replace(arrays={p: given.get((n, p), a) for p, a in arrays[n].items()})
                for n, each in enumerate(like)
            ]
            return layer(given["x"], indices, given.get("scores"), projections)

        (out,), gradients = mx.vjp(function, list(primals.values()), [g])
        return dict(zip(("out", *primals), (out, *gradients), strict=True))

    return run
