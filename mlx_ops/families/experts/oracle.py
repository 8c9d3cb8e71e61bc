"""A layer of experts and its gradients in NumPy float64, as a loop over the experts."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_ops.families.oracle import MAPS
from mlx_ops.measure.accuracy import Floats, exact
from mlx_ops.ops.experts.layer import Projection
from mlx_ops.ops.matmul.activation import Activation
from mlx_ops.ops.matmul.weight import Weight


def floats_of(weight: Weight) -> Floats:
    """The values of a weight. A quantized one is not rounded to the type of its scales."""
    if weight.quantization is None:
        return exact(weight.arrays["weight"])
    options = weight.arguments()
    factor = exact(options.pop("global_scale", mx.array(6.0 * 448))) / (6 * 448)
    if "biases" in options:
        options |= {name: options[name].astype(mx.float32) for name in ("scales", "biases")}
    values = mx.dequantize(weight.arrays["weight"], **options, dtype=mx.float32, stream=mx.cpu)
    return exact(values) * factor[..., None, None]


def activate(a: Activation, gate: Floats, up: Floats | None = None) -> Floats:
    x, sigmoid = np.minimum(gate, a.gate_limit), MAPS["sigmoid"][0]
    if a.function in ("silu", "capped_silu"):
        capped = x if a.gate_cap == math.inf else a.gate_cap * np.tanh(x / a.gate_cap)
        y = capped * sigmoid(a.alpha * x)
    elif a.function in ("relu", "relu2"):
        y = np.maximum(x, 0) ** (2 if a.function == "relu2" else 1)
    else:
        y = MAPS[a.function][0](x)
    if up is None:
        return np.minimum(y, a.limit)
    up = up if a.up_cap == math.inf else a.up_cap * np.tanh(up / a.up_cap)
    return np.minimum(y, a.limit) * (np.clip(up, -a.up_limit, a.up_limit) + a.up_offset)


def slopes(a: Activation, *inputs: Floats) -> list[Floats]:
    """The derivative by each input, from central differences."""

    def moved(k: int, by: float) -> Floats:
        return activate(a, *(x + by * (j == k) for j, x in enumerate(inputs)))

    return [(moved(k, 1e-6) - moved(k, -1e-6)) / 2e-6 for k in range(len(inputs))]


class _Linear:
    """One projection, and its gradients. `chosen` says which slots are an expert's."""

    def __init__(self, projection: Projection) -> None:
        self.scale, self.weight = projection.scale, floats_of(projection.weight)
        experts, outputs, inputs = self.weight.shape
        given = {name: exact(array) for name, array in projection.arrays.items()}
        self.bias = given.get("bias", np.zeros((experts, outputs)))
        self.a = given.get("lora_a", np.zeros((experts, 0, inputs)))
        self.b = given.get("lora_b", np.zeros((experts, outputs, 0)))
        self.kept = given.get("kept")
        parts = {"weight": self.weight, "bias": self.bias, "lora_a": self.a, "lora_b": self.b}
        self.gradients = {name: np.zeros_like(array) for name, array in parts.items()}

    def _dropout(self, chosen: Any, x: Floats) -> Floats:
        return x if self.kept is None else x * self.kept[chosen]

    def forward(self, e: int, chosen: Any, x: Floats) -> Floats:
        update = self.scale * self._dropout(chosen, x) @ self.a[e].T @ self.b[e].T
        y: Floats = x @ self.weight[e].T + self.bias[e] + update
        return y

    def backward(self, e: int, chosen: Any, x: Floats, dy: Floats) -> Floats:
        d, dropped, dlow = self.gradients, self._dropout(chosen, x), self.scale * dy @ self.b[e]
        d["weight"][e], d["bias"][e], d["lora_a"][e] = dy.T @ x, dy.sum(0), dlow.T @ dropped
        d["lora_b"][e] = self.scale * dy.T @ dropped @ self.a[e].T
        dx: Floats = dy @ self.weight[e] + self._dropout(chosen, dlow @ self.a[e])
        return dx


def experts(
    cotangent: Floats,
    x: Floats,
    indices: Any,
    scores: Floats | None,
    projections: Sequence[Projection],
    activation: Activation,
) -> dict[Any, Floats]:
    """`"out"`, and the gradients of `"x"`, `"scores"` and each `(projection number, part)`."""
    *firsts, down = layers = [_Linear(each) for each in projections]
    outputs = np.zeros((*indices.shape, down.weight.shape[1]))
    weights = np.ones(indices.shape) if scores is None else scores
    each = np.broadcast_to(cotangent if scores is None else cotangent[..., None, :], outputs.shape)
    dx = np.zeros((*indices.shape, x.shape[-1]))
    for expert in range(len(down.weight)):
        chosen = indices == expert
        rows = np.broadcast_to(x[..., None, :], dx.shape)[chosen]
        inputs = [layer.forward(expert, chosen, rows) for layer in firsts]
        hidden = activate(activation, *inputs)
        outputs[chosen] = down.forward(expert, chosen, hidden)
        dhidden = down.backward(expert, chosen, hidden, each[chosen] * weights[chosen][:, None])
        for layer, slope in zip(firsts, slopes(activation, *inputs), strict=True):
            dx[chosen] += layer.backward(expert, chosen, rows, dhidden * slope)
    out = outputs if scores is None else (outputs * scores[..., None]).sum(-2)
    found: dict[Any, Floats] = {"out": out, "x": dx.sum(-2), "scores": (outputs * each).sum(-1)}
    for number, layer in enumerate(layers):
        found |= {(number, part): value for part, value in layer.gradients.items()}
    return found
