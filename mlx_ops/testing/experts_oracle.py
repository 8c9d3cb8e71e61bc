"""A layer of experts and its gradients in NumPy float64, as a loop over the experts."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_ops.ops.experts.layer import Projection
from mlx_ops.ops.grouped.activation import Activation
from mlx_ops.ops.grouped.weight import Weight
from mlx_ops.testing.oracle import MAPS, Floats, exact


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
    """One projection, with its adapter merged, and the sums that make its gradients."""

    def __init__(self, projection: Projection) -> None:
        self.arrays = {name: exact(array) for name, array in projection.arrays.items()}
        self.scale, self.weight = projection.scale, floats_of(projection.weight)
        if "lora_a" in self.arrays:
            self.weight = self.weight + self.scale * self.arrays["lora_b"] @ self.arrays["lora_a"]
        self.bias = self.arrays.get("bias", np.zeros(self.weight.shape[:2]))
        self.dweight, self.dbias = np.zeros_like(self.weight), np.zeros_like(self.bias)

    def forward(self, expert: int, x: Floats) -> Floats:
        y: Floats = x @ self.weight[expert].T + self.bias[expert]
        return y

    def backward(self, expert: int, x: Floats, dy: Floats) -> Floats:
        self.dweight[expert], self.dbias[expert] = dy.T @ x, dy.sum(0)
        dx: Floats = dy @ self.weight[expert]
        return dx

    def gradients(self) -> dict[str, Floats]:
        found = {"weight": self.dweight, "bias": self.dbias}
        if "lora_a" in self.arrays:
            found["lora_a"] = self.scale * self.arrays["lora_b"].swapaxes(1, 2) @ self.dweight
            found["lora_b"] = self.scale * self.dweight @ self.arrays["lora_a"].swapaxes(1, 2)
        return found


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
        inputs = [layer.forward(expert, rows) for layer in firsts]
        hidden = activate(activation, *inputs)
        outputs[chosen] = down.forward(expert, hidden)
        dhidden = down.backward(expert, hidden, each[chosen] * weights[chosen][:, None])
        for layer, slope in zip(firsts, slopes(activation, *inputs), strict=True):
            dx[chosen] += layer.backward(expert, rows, dhidden * slope)
    out = outputs if scores is None else (outputs * scores[..., None]).sum(-2)
    found: dict[Any, Floats] = {"out": out, "x": dx.sum(-2), "scores": (outputs * each).sum(-1)}
    for number, layer in enumerate(layers):
        found |= {(number, part): value for part, value in layer.gradients().items()}
    return found
