"""`fit`, and the plan that it returns."""

import gc
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from mlx_ops.lm import model_patch
from mlx_ops.lm.layers.examples import has_a_tower
from mlx_ops.lm.memory import ladder, search, sizes
from mlx_ops.lm.memory.layers import layers_of
from mlx_ops.lm.memory.step import Step
from mlx_ops.ops import checks as check
from mlx_ops.ops.optimizers.adam import Adam
from mlx_ops.patching.levers import model_levers
from mlx_ops.patching.model_patch import check_model
from mlx_ops.runtime import device

_OP = "fit"
# Where the host must wait for the device, it may still run ahead by this share of the peak.
_LEAD = 0.08
# How far the host runs ahead varies, so a budget within this factor of the peak is enforced too.
_NEAR = 1.25


class Plan:
    """How a training step keeps within some memory. It prints as a few lines.

    Attributes:
        peak: The bytes that a step takes at most, with the weights and the optimizer's state.
        memory: The budget, in bytes.
        fits: Whether the peak is within it. If not, the plan is the one that saves most.
        levers: What the losses do to save memory.
        limit: The memory from which MLX must wait for the work in flight, or 0 if it need not.
    """

    def __init__(
        self, model: nn.Module, step: Step, shape: tuple[int, int], memory: int, checkpoints: bool
    ) -> None:
        """With `checkpoints`, every layer runs again however much memory there is."""
        self._step, self._shape, self.memory = step, shape, memory
        self._layers, self._takes_images = layers_of(model), has_a_tower(model)
        self.levers = search.cheapest(step, self._layers, *shape, memory, checkpoints)
        free, paced, _, largest, _ = step.peaks(*shape, self.levers)
        self.fits, self.peak, self.limit = paced <= memory, free, 0
        if free * _NEAR > memory:
            self.peak = max(min(int(paced * (1 + _LEAD)), free, memory), paced)
            # MLX checks its limit only after an op. On CUDA it may then encode one more, since it
            # stops waiting for a command buffer just before that buffer's arrays are freed.
            self.limit = self.peak - 2 * largest
        # On an M5, rows that are shorter than planned would keep their scores, if there is room.
        elif (
            device.has_neural_accelerators() and (most := free + device.gpu_memory() // 4) <= memory
        ):
            self.peak, self.levers = most, self.levers._replace(must_fuse=False)

    @cached_property
    def longest(self) -> int:
        """The longest row that could fit at this batch size, to within 8%. It is 0 if none can."""
        found = search.longest(self._step, self._layers, *self._shape, self.memory)
        return max(found, self._shape[1]) if self.fits else found

    def record(self) -> dict[str, Any]:
        """The plan's facts, without `longest`. Sizes are in bytes."""
        step, (rows, length), chosen = self._step, self._shape, self.levers.layers
        held = {"weights": step.weights, "gradients": step.gradients, "optimizer": step.state}
        differentiated = {layer.path: layer.size for layer in self._layers if layer.has_gradient}
        trained = min(step.gradients / max(sum(differentiated.values()), 1), 1)
        return {
            "batch_size": rows,
            "length": length,
            "memory": self.memory,
            "fits": self.fits,
            "peak": self.peak,
            **held,
            "activations": max(self.peak - sum(held.values()), 0),
            "rows_at_a_time": self.levers.rows,
            "layers": len(differentiated),
            "recomputed_layers": sum(each.recomputes for each in chosen),
            "recomputed_mlps": sum(e.path in differentiated and not e.recomputes for e in chosen),
            "group": max((each.grouped for each in chosen), default=0),
            "tile": self.levers.tile * (self.levers.tile < length and any(e.mlps for e in chosen)),
            "extra_arithmetic": round(ladder.extra_arithmetic(self._layers, chosen, trained), 3),
        }

    def __str__(self) -> str:
        r = self.record()
        shares = (f"{name} {sizes.text(r[name])}" for name in _SHARES)
        measures = {
            f"the batch runs {r['rows_at_a_time']} of its rows at a time": r["rows_at_a_time"]
            < r["batch_size"],
            f"{r['recomputed_layers']} of {r['layers']} layers run again": r["recomputed_layers"],
            f"some do so in groups of up to {r['group']}": r["group"],
            f"the MLPs of {r['recomputed_mlps']} layers run again": r["recomputed_mlps"],
            f"MLPs take {r['tile']:,} tokens at a time": r["tile"],
        }
        extra = r["extra_arithmetic"]
        cost = f"that is up to {extra:.0%} more matmuls" if extra else "nothing is recomputed"
        lines = (
            f"a step of {r['batch_size']} x {r['length']:,} tokens takes at most "
            f"{sizes.text(self.peak)} of {sizes.text(self.memory)}",
            ", ".join(shares),
            "; ".join([*(text for text, applies in measures.items() if applies), cost]),
        )
        images = ["the work on images is not counted"] * self._takes_images
        return "mlx_ops: " + "\n  ".join([*lines, *images])

    def what_would_fit(self) -> str:
        """Why a step does not fit, and what to change."""
        (rows, length), step = self._shape, self._step
        start = (
            f"a step of {rows} x {length:,} tokens needs {sizes.text(self.peak)} at the least, and "
            f"there is {sizes.text(self.memory)}."
        )
        if self.longest:
            return f"{start} Rows of up to {self.longest:,} tokens would fit."
        return (
            f"{start} No row fits beside {sizes.text(step.weights)} of weights and "
            f"{sizes.text(step.gradients + step.state)} of gradients and optimizer state. Take a "
            "smaller or quantized model, or train fewer weights."
        )

    def apply(self, model: nn.Module) -> None:
        model_levers.install(
            model, self.levers, self.limit and self.limit + _held_beside(self._step)
        )


_SHARES = ("weights", "gradients", "optimizer", "activations")


def _held_beside(step: Step) -> int:
    """The bytes that MLX holds for other things than this model and its optimizer."""
    gc.collect()  # Arrays that are freed later would otherwise leave the limit too high.
    return max(mx.get_active_memory() - step.weights - step.state, 0)


def plan_for(
    model: nn.Module,
    step: Step,
    shape: tuple[int, int],
    memory: int | None,
    checkpoints: bool = False,
) -> Plan:
    """The plan for batches of this shape, which may not fit. The model is not changed."""
    return Plan(model, step, shape, memory or sizes.available() - _held_beside(step), checkpoints)


def fit(
    model: nn.Module,
    batch_size: int,
    length: int,
    *,
    memory: int | str | None = None,
    optimizer: Optimizer | None = None,
) -> Plan:
    """Make a training step of this one model fit some memory, recomputing as little as it can.

    It holds for `loss` and the other functions of this module, whose results stay the same within
    rounding. Add adapters and freeze weights first. A model that is not patched yet gets patched.
    If the budget is tight, this lowers MLX's memory limit. `unpatch` undoes all of it.

    Args:
        model: A model of mlx-lm or of mlx-vlm. The work of a vision tower is not counted.
        batch_size: The most rows in a batch.
        length: The most tokens in a row.
        memory: Bytes, or a text such as `"11GB"`, for the step with its weights and its optimizer.
            The default is what the device recommends or has free.
        optimizer: The one that will train it. By default it is taken to be an Adam.

    Returns:
        The plan. It has the `peak` in bytes and the `longest` row that could fit, and prints as a
        few lines.

    Raises:
        ValueError: No plan fits. It says what would.

    Example:
        >>> from mlx_lm.models import llama
        >>> model = llama.Model(llama.ModelArgs("llama", 32, 1, 64, 2, 1e-5, 100))
        >>> mlx_ops.lm.fit(model, 4, 128, memory="1GB").peak < 10**9
        True
    """
    check_model(_OP, model)
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"[{_OP}] optimizer must be an Optimizer, got {type(optimizer).__name__}.")
    for name, value, least in (("batch_size", batch_size, 1), ("length", length, 2)):
        if check.integer(_OP, name, value) < least:
            raise ValueError(f"[{_OP}] {name} must be at least {least}, got {value}.")
    memory = None if memory is None else sizes.parse(_OP, memory)
    if not model_patch.has_been_patched(model):
        model_patch.patch(model)
    plan = plan_for(
        model, Step(model, optimizer or Adam(0.0)), (int(batch_size), int(length)), memory
    )
    if not plan.fits:
        raise ValueError(f"[{_OP}] {plan.what_would_fit()}")
    plan.apply(model)
    return plan
