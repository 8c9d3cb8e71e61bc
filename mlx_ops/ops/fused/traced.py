"""A function that has been traced on arrays of fixed shapes and types, and its op."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.fused import limits
from mlx_ops.ops.fused.kernel import Passes
from mlx_ops.runtime.autodiff import Pullback, pull_back
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.dtypes import HALVES, float_positions, is_float
from mlx_ops.runtime.launch import Arrays, Function
from mlx_ops.runtime.plan import Op, Plan
from mlx_ops.tracing.graph import CannotTraceError, Spec, results_of
from mlx_ops.tracing.program import Program, programs_of


def _in_float32(function: Function, results: Sequence[Spec], arrays: Arrays) -> Arrays:
    found = function([x.astype(mx.float32) if x.dtype in HALVES else x for x in arrays])
    return [y.astype(dtype) for y, (_, dtype) in zip(found, results, strict=True)]


class Traced(NamedTuple):
    """The programs of both passes.

    Attributes:
        reference: The function in plain MLX, with half types computed in float32.
    """

    inputs: list[Spec]
    results: list[Spec]
    forward: Program
    backward: Program
    reference: Function

    @classmethod
    def of(cls, name: str, function: Function, inputs: list[Spec]) -> "Traced":
        """It is traced in float32, so that no constant or step of it is rounded to a half type."""
        wide = [Spec(shape, mx.float32 if is_float(dtype) else dtype) for shape, dtype in inputs]
        try:
            results = results_of(function, inputs)
            forward, backward = programs_of(function, wide)
            limits.check(forward, "forward")
            limits.check(backward, "backward")
        except CannotTraceError as error:
            raise ValueError(f"[{name}] cannot be fused, as {error}.") from error.__cause__
        return cls(inputs, results, forward, backward, partial(_in_float32, function, results))

    def batched(self, size: int) -> "Traced":
        """The function of arrays that have a new first axis."""
        inputs, results = ([Spec((size, *shape), dtype) for shape, dtype in x] for x in self[:2])
        forward, backward = self.forward.batched(size), self.backward.batched(size)
        return Traced(inputs, results, forward, backward, mx.vmap(self.reference))

    def passes(self, context: Context) -> tuple[Passes, Passes]:
        gradients, cotangents = ([each[k] for k in float_positions(each)] for each in self[:2])
        return (
            Passes(context, "fused", self.forward, self.inputs, self.results),
            Passes(context, "fused_backward", self.backward, self.inputs + cotangents, gradients),
        )

    def plan(self, context: Context) -> Plan:
        (forward, backward), of = self.passes(context), float_positions(self.inputs)
        outputs = float_positions(self.results)
        mapped = cache(lambda n: self.batched(n).plan(context))

        def gradients(given: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
            return backward(given + [cotangents[k] for k in outputs])

        def batching(_: Function, batches: Arrays) -> Arrays:
            """The backward pass comes here too, with its cotangents after the inputs."""
            given, cotangents = batches[: len(self.inputs)], batches[len(self.inputs) :]
            whole = mapped(len(batches[0]))
            return pull_back(whole, given, cotangents, of) if cotangents else whole(given)

        pullbacks = [Pullback(tuple(of), gradients)] if self.backward.results else []
        return Plan(Op(context, forward, self.reference, pullbacks, 0, batching, replays=True))
