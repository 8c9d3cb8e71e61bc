"""Predicts the memory of a training step, from the graph of a copy of the model without weights."""

from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from mlx_ops.lm.losses.head import find_head
from mlx_ops.lm.losses.loss import loss
from mlx_ops.lm.model_patch import prepare_for_packing
from mlx_ops.lm.packing.check import check_packable
from mlx_ops.ops.attention import builtin
from mlx_ops.patching import forward
from mlx_ops.patching.copies import without_weights
from mlx_ops.patching.levers.layers import with_weights
from mlx_ops.patching.levers.model_levers import ATTRIBUTE, Levers
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.prediction import graph
from mlx_ops.runtime.prediction.dry_run import dry
from mlx_ops.runtime.prediction.peaks import Peaks
from mlx_ops.runtime.prediction.splice import peaks_of
from mlx_ops.runtime.trees import arrays_in, flattened, size_of

# Primitives have scratch memory that their graph does not show, such as copies of their inputs.
_MARGIN = 1.03
# Nor does it show a GPU library's workspace, or that allocations are rounded up.
SPARE_BYTES = {"cpu": 1 << 18, "metal": 32 << 20, "cuda": 32 << 20}
# A compiled step fuses ops, so its command buffers do not end quite where the graph's would. This
# is the margin on what those keep alive in a paced step.
_IN_FLIGHT_MARGIN = 0.15


class CannotPredictError(ValueError):
    """A model's graph cannot be read, for the reason in `cause`."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"[fit] the memory of a step cannot be predicted, as {self.cause}."


def local_device() -> str:
    if mx.default_device().type == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def _blank(x: Any) -> Any:
    return mx.zeros(x.shape, x.dtype) if isinstance(x, mx.array) else x


class Step:
    """A step of `lm.loss` and of an optimizer. Its peaks include the weights and the state.

    Attributes:
        weights: The bytes of all the model's arrays.
        gradients: The bytes of those that are trained.
        state: The bytes of the optimizer's state.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        packs: bool = False,
        accumulates: bool = False,
        device: str | None = None,
    ) -> None:
        """With `accumulates`, the gradients of several steps are summed before an update.

        On a CPU, `device` may be `"metal"` for the step that a Mac would take.
        """
        if packs:  # This may change the model's classes, which its copy must have.
            prepare_for_packing(model)
        find_head(model)  # Its search evaluates arrays, which a dry run cannot.
        self._real, self._model, self._packs = model, without_weights(model).train(), packs
        self._optimizer = copy(optimizer)
        # These are never evaluated, and so keep no old state alive.
        self._optimizer.state = tree_map(_blank, optimizer.state)
        self._optimizer.init(trained := self._model.trainable_parameters())
        self.weights, self.gradients = size_of(model.state), size_of(trained)
        self.state = size_of(self._optimizer.state)
        self._fixed = self.weights + self.gradients * (2 * accumulates - 1)
        mx.eval(arrays := arrays_in(self._model.state))
        frozen = {id(x): x for x in arrays}
        for array in arrays_in(trained):
            frozen.pop(id(array), None)
        self.device = device or local_device()
        self._fixed += SPARE_BYTES[self.device]
        self._run = graph.DryRun(frozen, self.device)
        self._known: dict[tuple[int, int, Levers | None], Peaks] = {}

    def _of_the_graph(self, rows: int, length: int, levers: Levers | None) -> Peaks:
        batch = [np.zeros((rows, length), np.int32), np.tile([0, length], (rows, 1))]
        if self._packs:
            check_packable("fit", self._real, length)
            batch.append(batch[0])
        given = [mx.array(each) for each in batch]
        inputs, with_inputs = flattened((self._model.trainable_parameters(), self._optimizer.state))

        def step(arrays: Arrays) -> Arrays:
            weights, state = with_inputs(arrays)
            (optimizer := copy(self._optimizer)).state = state
            model = with_weights(self._model, weights)
            vars(model)[ATTRIBUTE] = levers
            trained, with_trained = flattened(weights)

            def mean(*own: mx.array) -> mx.array:
                return loss(with_weights(model, with_trained(own)), *given)[0]

            value, gradients = mx.vjp(mean, trained, [mx.array(1.0)])
            new = optimizer.apply_gradients(with_trained(gradients), weights)
            return value + arrays_in([new, state])

        with dry(self._run, [(builtin, "mlx_attention")]), forward.apart():
            try:
                return peaks_of(step, inputs)
            except (ValueError, RuntimeError) as error:
                raise CannotPredictError(f"its graph cannot be read ({error})") from error

    def peaks(self, rows: int, length: int, levers: Levers | None) -> Peaks:
        if (key := (rows, length, levers)) not in self._known:
            found = self._of_the_graph(*key)
            held = self.gradients + self.state  # The graph has these as its inputs.
            free, paced, needed = (
                self._fixed + held + int((n - held) * _MARGIN) for n in found[:3]
            )
            paced = min(paced + int(_IN_FLIGHT_MARGIN * (paced - needed)), free)
            self._known[key] = found._replace(free=free, paced=paced, needed=needed)
        return self._known[key]
