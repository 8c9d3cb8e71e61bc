"""A layer of experts as one function, with its derivative rules."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_ops.ops.experts.layer import Layer, Projection
from mlx_ops.ops.experts.passes import Passes
from mlx_ops.ops.experts.routing import Routing, sort_slots
from mlx_ops.ops.lora.linear import MAX_RANK
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.product import units_for
from mlx_ops.runtime import launch
from mlx_ops.runtime.autodiff import Pullback, one_by_one, pull_back
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.internals.transforms import may_be_transformed
from mlx_ops.runtime.launch import Arrays, Function, Named
from mlx_ops.runtime.plan import Op
from mlx_ops.runtime.verification.kernels import Verification

# With fewer choices of experts, as in decoding, MLX's products of a vector are the ones to take.
MIN_SLOTS = 256


def supports(
    context: Context, x: mx.array, indices: mx.array, projections: Sequence[Projection]
) -> bool:
    """Whether the kernels take these arguments of `experts`, and MLX would keep the type of `x`."""
    *first, down = weights = [each.weight for each in projections]
    biases = [each.arrays["bias"] for each in projections if "bias" in each.arrays]
    return (
        context.has_kernels(x.dtype)
        and units_for(context.backend, x.dtype) is not None
        and mx.issubdtype(indices.dtype, mx.integer)
        and 0 < indices.size < launch.LARGE_ARRAY
        and indices.ndim == x.ndim > 1
        and indices.shape[:-1] == x.shape[:-1]
        and all(each.shape == (down.shape[1], x.shape[-1]) for each in first)
        and all(each.supports(x.dtype) and each.arrays["weight"].size for each in weights)
        and all(bias.dtype == x.dtype for bias in biases)
        and all(
            p.arrays["lora_a"].shape[1] <= MAX_RANK for p in projections if "lora_a" in p.arrays
        )
    )


def experts(
    context: Context,
    x: mx.array,
    indices: mx.array,
    scores: mx.array | None,
    projections: Sequence[Projection],
    activation: Activation,
) -> mx.array:
    """`down(activation(gate(x), up(x)))` by each chosen expert. `supports` must hold.

    Args:
        context: Where it runs.
        x: The tokens, `(..., features)`.
        indices: The experts that each token has chosen, `(..., choices)`.
        scores: A float for each choice, by which the results are summed. None keeps them apart.
        projections: `gate`, `up` if the activation is gated, and `down`.
        activation: What lies between them.

    Returns:
        An array of shape `(..., outputs)`, or without scores `(..., choices, outputs)`.
    """
    with mx.stream(context.stream):
        if scores is not None and x.dtype == mx.float16:
            return _with_small_scores(context, x, indices, scores, projections, activation)
        return _experts(_op, context, x, indices, scores, projections, activation)


def experts_by_mlx(context: Context, *arguments: Any) -> mx.array:
    """`experts` by MLX's gathered products, for any arrays and under any transform."""
    return _experts(_op_by_mlx, context, *arguments)


def _with_small_scores(
    context: Context, x: mx.array, indices: mx.array, scores: mx.array, *layer: Any
) -> mx.array:
    """The kernels round each hidden activation times its score, which could overflow in float16.

    So they get a token's scores scaled to at most 1, and its result is scaled back.
    """
    wide = scores.astype(mx.float32)
    largest = mx.stop_gradient(mx.maximum(mx.abs(wide).max(-1, keepdims=True), 1))
    out = _experts(_op, context, x, indices, wide / largest, *layer) * largest
    return out.astype(mx.result_type(x, scores))


def _experts(
    op: Callable[..., Function],
    context: Context,
    x: mx.array,
    indices: mx.array,
    scores: mx.array | None,
    projections: Sequence[Projection],
    activation: Activation,
) -> mx.array:
    a = {"x": x, "indices": mx.stop_gradient(indices)}
    a |= {} if scores is None else {"scores": scores}
    named = dict(zip((*activation.inputs, "down"), projections, strict=True))
    for name, projection in named.items():
        for field, array in projection.arrays.items():
            a[f"{name}_{field}"] = array.astype(mx.float32) if "lora" in field else array
    if firsts := [a.pop(f"{n}_lora_a") for n in activation.inputs if f"{n}_lora_a" in a]:
        a["first_lora_a"] = mx.concatenate(firsts, 1)
    bias = a.pop("down_bias", None)

    quantizations = tuple(each.quantization for each in projections)
    layer = Layer(activation, quantizations, tuple(float(p.scale) for p in projections))
    trained = {f"{name}_{field}" for name, each in named.items() for field in each.trained}
    plan = context, layer, tuple(a), frozenset(trained & a.keys()), may_be_transformed()
    out = cached(op, *plan)(list(a.values()))[0]
    return out if bias is None else _with_bias(out, bias, a["indices"], scores)


def _with_bias(
    out: mx.array, bias: mx.array, indices: mx.array, scores: mx.array | None
) -> mx.array:
    if scores is None:
        return out + bias[indices]
    chosen = indices[..., None] == mx.arange(len(bias), dtype=indices.dtype)
    shares = mx.where(chosen, scores[..., None], 0).sum(-2)  # of each expert in each token
    return mx.addmm(out, shares.astype(out.dtype), bias.astype(out.dtype))


def _op_by_mlx(context: Context, layer: Layer, names: tuple[str, ...], *_: Any) -> Function:
    """MLX's gathered products have only a first VJP, so all else comes from the definition."""

    def forward(arrays: Arrays) -> Arrays:
        return [layer.by_mlx(dict(zip(names, arrays, strict=True)))]

    def definition(arrays: Arrays) -> Arrays:
        return [layer.definition(dict(zip(names, arrays, strict=True)))]

    def pullback(wanted: list[str]) -> Pullback:
        of = tuple(map(names.index, wanted))
        return Pullback(of, lambda arrays, g, _: pull_back(forward, arrays, g, of))

    if context.exporting:
        return forward
    usual = [name for name in names if name in ("x", "scores") or "lora" in name]
    weights = [name for name in names if name.endswith("_bias")]
    for name, quantization in zip(layer.projections, layer.quantizations, strict=True):
        affine = ("scales", "biases") if f"{name}_biases" in names else ()
        weights += [f"{name}_{field}" for field in (affine if quantization else ("weight",))]
    pullbacks = [pullback(each) for each in (usual, weights) if each]
    return Op(context, forward, definition, pullbacks, batching=one_by_one, binds=False)


def _op(
    context: Context, layer: Layer, names: tuple[str, ...], trained: frozenset[str], keeps: bool
) -> Op:
    lows = [f"{name}_low" for name in ("first", "down") if f"{name}_lora_a" in names]
    kept = (*layer.activation.inputs, *lows, *Routing._fields) if keeps else ()

    def named(arrays: Arrays) -> Named:
        return dict(zip(names, arrays, strict=True))

    def forward(arrays: Arrays) -> Arrays:
        a = named(arrays)
        x, indices, outputs = a["x"], a["indices"], a["down_weight"].shape[1]
        shape = (*x.shape[:-1], outputs) if "scores" in a else (*indices.shape, outputs)
        dtype = mx.result_type(x.dtype, a.get("scores", x).dtype)
        routing = sort_slots(context, indices, len(a["down_weight"]))
        found = Passes(context, layer, a, routing).forward(shape, dtype, keeps)
        return [(found | routing._asdict())[name] for name in ("out", *kept)]

    def definition(arrays: Arrays) -> Arrays:
        return [layer.definition(named(arrays))]

    def by_kernels(wanted: list[str]) -> Pullback:
        def backward(arrays: Arrays, cotangents: Arrays, saved: Arrays) -> Arrays:
            held = dict(zip(kept, saved, strict=True))
            routing = Routing(*(held[name] for name in Routing._fields))
            passes = Passes(context, layer, named(arrays), routing)
            found = passes.backward(cotangents[0], held, wanted)
            return [found[name] for name in wanted]

        return Pullback(tuple(map(names.index, wanted)), backward)

    def backward_oracle(saved: Arrays, arrays: Arrays) -> Arrays:
        held = dict(zip(kept, saved, strict=True))
        by_slot = {f"{name}_saved": held[name][held["rows"]] for name in layer.activation.inputs}
        return [layer.oracle(named(arrays) | by_slot)]

    # A gradient that is not expected has a pullback of its own, which MLX runs only if it is used.
    usual = [n for n in names if n in ("x", "scores") or "lora" in n or n in trained]
    floats = [n for n in names if n.endswith("_bias")]
    floats += [f"{p}_weight" for p in layer.projections if f"{p}_scales" not in names]
    frozen = [name for name in floats if name not in trained]
    pullbacks = [by_kernels(each) for each in (usual, frozen) if each]
    affine = [p for p in layer.projections if f"{p}_biases" in names]
    if of := tuple(names.index(f"{p}_{field}") for p in affine for field in ("scales", "biases")):
        pullbacks.append(Pullback.by_mlx(of, definition))
    how = Verification(
        lambda arrays, make: [*layer.example(named(arrays), make).values()],
        fallback=lambda arrays: [layer.by_mlx(named(arrays))],
        oracle=lambda arrays: [layer.oracle(named(arrays))],
        backward_oracle=backward_oracle if layer.activation.has_kinks else None,
    )
    return Op(context, forward, definition, pullbacks, len(kept), one_by_one, verification=how)
