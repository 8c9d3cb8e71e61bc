"""The forward and the backward pass of some adapted layers that read one input.

Adapters are mostly float32. So MLX's matmuls need float32 copies of the input, of the update and of
both gradients, where these kernels read and write the model's own type. All layers' adapters share
one pass over the input, and one over its gradient.
"""

from collections.abc import Sequence

import mlx.core as mx

from mlx_ops.ops.elementwise.gated import GATED_MAPS
from mlx_ops.ops.lora import dora, products
from mlx_ops.ops.lora.layer import Layer
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.factors import Factor, Partials
from mlx_ops.ops.quantized import matmul
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import Arrays, Named
from mlx_ops.runtime.pacing import flushed, is_paced
from mlx_ops.runtime.passes import apply


def saved_arrays(layer: Layer) -> int:
    """How many arrays a layer keeps for the backward pass: `x @ lora_a`, and three for DoRA."""
    return 4 if "m" in layer.names else 1


class Passes:
    """Runs on the arrays of one call, or on their placeholders.

    Args:
        context: Where it runs.
        inputs: `x` and any `dropped`, or the `gate` and `up` from which `activation` makes `x`.
            The backward pass then makes `x` again, so that it need not be kept.
        layers: Each layer with its arrays. Their adapters have one rank.
        activation: A key of `GATED_MAPS`, or None.
    """

    def __init__(
        self,
        context: Context,
        inputs: Named,
        layers: Sequence[tuple[Layer, Named]],
        activation: str | None,
    ) -> None:
        self._context, self._inputs, self._layers = context, inputs, layers
        self._activation, self._like = activation, inputs["gate" if activation else "x"]
        self._downs = [a["lora_a"].astype(mx.float32) for _, a in layers]
        self._ups = [a["lora_b"].astype(mx.float32) for _, a in layers]
        self._rank, self._rows = len(self._ups[0]), self._like.shape[:-1]

    def _all_downs(self, transposed: bool) -> Factor:
        return Factor(self._downs[0], transposed, scale=1.0, concatenated=self._downs[1:])

    def _paced(self, x: mx.array) -> mx.array:
        return flushed(self._context, x, x) if is_paced(self._context, x.size) else x

    def _floats(self, layer: Layer, a: Named, reader: mx.array) -> mx.array:
        """The layer's weight as floats, for a product with `reader`."""
        if layer.quantization is None:
            return a["weight"]
        return matmul.dequantized_for(self._context, layer.weight(a), reader)

    def _input(self) -> mx.array:
        if self._activation is None:
            return self._inputs["x"]
        gated = GATED_MAPS[self._activation].definition
        kernel = gated.kernel(self._context, self._like.dtype, gated.msl)
        return self._paced(kernel([self._inputs["gate"], self._inputs["up"]])[0])

    def forward(self) -> Arrays:
        """Each layer's result, and then what each keeps for the backward pass."""
        context, x, count = self._context, self._input(), len(self._layers)
        term = Factor(self._inputs.get("dropped", x)), self._all_downs(transposed=True)
        partials = products.narrow_product(
            context,
            "project_down",
            [term],
            count * self._rank,
            (*self._rows, self._rank),
            matrices=count,
        )
        found = [
            self._layer(k, x, low)
            for k, low in enumerate(products.as_left_factors(context, partials))
        ]
        return [out for out, *_ in found] + [array for _, *kept in found for array in kept]

    def _layer(self, number: int, x: mx.array, low: Partials) -> Arrays:
        """One layer's result and what it keeps, from `low`, which is `x @ lora_a`."""
        context, (layer, a), up = self._context, self._layers[number], self._ups[number]
        scaling: Arrays = []
        floats = self._floats(layer, a, x) if layer.dequantizes or "m" in a else None
        if floats is not None and layer.dequantizes:
            dense = layer._replace(quantization=None).base(a | {"weight": floats}, x)
            inputs = {"addend": matmul.freeing(context, dense, floats)}
        else:
            inputs = {"addend": layer.base(a, x)}
        if floats is not None and "m" in a:
            squares = products.squared_norms(context, floats, self._downs[number], up, layer.scale)
            scaling = apply(dora.factors_and_slopes, a["m"], squares)
            inputs["factors"] = scaling[0]
        term = Factor(low, scale=layer.scale), Factor(up, transposed=True, scale=1.0)
        found = products.project_up(context, term, inputs["addend"], **inputs)
        kept = [found.get("left0_sum", low.array), *scaling] + [found["out"]] * bool(scaling)
        return [found["out"], *kept]

    def _base_gradient(self, cotangents: Arrays) -> mx.array | None:
        """The gradient of `x` through the layers' own weights, if they have any."""
        total = None
        for (layer, a), g in zip(self._layers, cotangents, strict=True):
            if "addend" in a:
                continue
            if layer.quantization is not None and not layer.dequantizes:
                share = matmul.builtin(g, layer.weight(a), transpose=False)
                total = share if total is None else apply(mx.add, total, share)
                continue
            floats = self._floats(layer, a, g)
            total = (
                apply(mx.matmul, g, floats) if total is None else apply(mx.addmm, total, g, floats)
            )
            if layer.quantization is not None:
                total = matmul.freeing(self._context, total, floats)
        return total

    def _input_gradients(self, cotangents: Arrays) -> tuple[Named, mx.array, mx.array]:
        """The gradients of the inputs, what the adapters read, and the gradient of `x @ lora_a`."""
        context, inputs, width = self._context, self._inputs, len(self._layers) * self._rank
        terms = [
            (Factor(g), Factor(up, scale=layer.scale, shift=(k * self._rank, 0)))
            for k, ((layer, _), g, up) in enumerate(
                zip(self._layers, cotangents, self._ups, strict=True)
            )
        ]
        partials = products.narrow_product(
            context, "project_down", terms, width, (*self._rows, width)
        )
        (dlow,) = products.as_left_factors(context, partials)
        term, dx = (
            (Factor(dlow, scale=1.0), self._all_downs(False)),
            self._base_gradient(cotangents),
        )
        if self._activation is not None:
            addend = {} if dx is None else {"addend": self._paced(dx)}
            found = products.activation_gradients(
                context, term, Activation(self._activation), inputs | addend
            )
            gradients, read = {"gate": found["dgate"], "up": found["dup"]}, found["hidden"]
        elif "dropped" in inputs:
            found = products.project_up(context, term, read := inputs["dropped"])
            gradients = {
                "x": apply(mx.zeros_like, read) if dx is None else dx,
                "dropped": found["out"],
            }
        else:
            addend = {} if dx is None else {"addend": dx}
            found = products.project_up(context, term, read := inputs["x"], **addend)
            gradients = {"x": found["out"]}
        return gradients, read, found.get("left0_sum", dlow.array)

    def _weight_gradient(
        self, x: mx.array, low: mx.array, scale: float, matrices: int = 1, transpose: bool = False
    ) -> Partials:
        """`scale * x.T @ low`, cut into matrices of the adapters' rank."""
        term = Factor(x, transposed=True), Factor(low, transposed=True, scale=scale)
        shape = (x.shape[-1], self._rank)[:: -1 if transpose else 1]
        return products.narrow_product(
            self._context,
            "weight_gradient",
            [term],
            low.shape[-1],
            shape,
            None,
            transpose,
            matrices,
        )

    def backward(self, cotangents: Arrays, saved: Arrays) -> tuple[Named, list[Named]]:
        """The gradients of the inputs, and for each layer those of its adapter and any addend."""
        context, cotangents, remaining = self._context, [*cotangents], iter(saved)
        sums: dict[tuple[int, str], Partials] = {}
        slopes = {}
        for k, (layer, _) in enumerate(self._layers):
            low, g = next(remaining), cotangents[k]
            if "m" in layer.names:
                factors, slopes[k], out = next(remaining), next(remaining), next(remaining)
                sums[k, "m"] = dora.column_sums(context, g, out)
                g = cotangents[k] = products.project_up(context, (), g, addend=g, factors=factors)[
                    "out"
                ]
            sums[k, "lora_b"] = self._weight_gradient(g, low, layer.scale, transpose=True)
        of_inputs, read, dlow = self._input_gradients(cotangents)
        of_downs = products.each_matrix(self._weight_gradient(read, dlow, 1.0, len(self._layers)))
        sums |= {(k, "lora_a"): each for k, each in enumerate(of_downs)}

        of_layers = [{"addend": g} for g in cotangents]
        for (k, name), total in zip(sums, products.summed(context, [*sums.values()]), strict=True):
            total = apply(mx.multiply, total, slopes[k]) if name == "m" else total
            of_layers[k][name] = total.astype(self._layers[k][1][name].dtype)
        return of_inputs, of_layers
