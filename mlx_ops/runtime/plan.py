"""An op with its options fixed, and its plan for arrays of given shapes and types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import mlx.core as mx

from mlx_ops.runtime import backends
from mlx_ops.runtime.autodiff import Batching, Pullback, all_at_once, custom_function, pull_back
from mlx_ops.runtime.backends import Context, StreamOrDevice, under, verified
from mlx_ops.runtime.cache import lookup, plan_for, store
from mlx_ops.runtime.dtypes import float_positions
from mlx_ops.runtime.internals.transforms import may_be_transformed, replay_of
from mlx_ops.runtime.launch import Arrays, Function
from mlx_ops.runtime.passes import BoundPass, trace
from mlx_ops.runtime.verification.examples import Maker
from mlx_ops.runtime.verification.kernels import Verification, are_sound

# A trace costs about as much time as a few replays save, so a shape must recur before it gets one.
CALLS_BEFORE_REPLAY = 4


@dataclass(frozen=True, eq=False)
class Op:
    """A function of arrays with kernels for both passes. It takes any shapes and any transform.

    Attributes:
        context: Where it runs. That stream must be the default one when it is called.
        forward: The forward pass, written as `passes.py` describes.
        reference: The same function in plain MLX, without the saved outputs.
        pullbacks: The backward passes. An input that none covers has zero gradient. If there are
            None, all gradients come from `reference`.
        saved: How many of the last outputs are only for the pullbacks.
        batching: How to run on arrays with a new first axis.
        binds: Whether its passes take placeholders. If not, they run anew on each call, and
            `pullbacks` is read anew too.
        replays: Whether a trace of `forward` may stand for it, since `mx.compile` would fuse
            nothing. That pays where a call is so small that the host sets the pace.
        verification: How its kernels are verified, in a context that does that.
    """

    context: Context
    forward: Function
    reference: Function
    pullbacks: Sequence[Pullback] | None = None
    saved: int = 0
    batching: Batching = all_at_once
    binds: bool = True
    replays: bool = False
    verification: Verification | None = None

    def __call__(self, arrays: Arrays) -> Arrays:
        plan = plan_for(_plan, self.context, arrays, self) if self.binds else Plan(self)
        return plan(arrays)

    def backward(self, pullback: Pullback, inputs: int, cotangents: int) -> "Op":
        """A pullback as an op of inputs + cotangents + saved outputs, which can be transformed."""
        end = inputs + cotangents
        return Op(
            self.context,
            lambda a: pullback.run(a[:inputs], a[inputs:end], a[end:]),
            lambda a: pull_back(self.reference, a[:inputs], a[inputs:end], pullback.of),
            batching=self.batching,
            binds=self.binds,
        )

    @property
    def fallback(self) -> Function:
        """What takes the place of faulty kernels. It gives no saved outputs."""
        return verified((self.verification and self.verification.fallback) or self.reference)

    def is_sound(self, arrays: Arrays, pullback: Pullback | None = None) -> bool:
        """Whether the forward pass, or a pullback, may use its kernels on inputs like these."""
        if (how := self.verification) is None or not self.context.verifies:
            return True
        oracle, inputs = how.oracle or how.fallback or self.reference, len(arrays)

        def results(given: Arrays) -> Arrays:
            return self.forward(given)[: -self.saved or None]

        if pullback is None:
            return are_sound(self.context, results, oracle, how, arrays)

        def with_cotangents(given: Arrays, make: Maker) -> Arrays:
            return given + [make.normal(y.shape, y.dtype) for y in trace(results, given).results]

        def gradients(given: Arrays) -> Arrays:
            x, cotangents = given[:inputs], given[inputs:]
            return pullback.run(x, cotangents, self.forward(x)[len(cotangents) :])

        def right_gradients(given: Arrays) -> Arrays:
            x, cotangents, function = given[:inputs], given[inputs:], oracle
            if how.backward_oracle is not None:
                rounded = [wide.astype(real.dtype) for wide, real in zip(x, arrays, strict=True)]
                function = partial(how.backward_oracle, self.forward(rounded)[len(cotangents) :])
            return pull_back(function, x, cotangents, pullback.of)

        return are_sound(
            self.context,
            gradients,
            right_gradients,
            how._replace(
                example=lambda a, make: with_cotangents(how.example(a[:inputs], make), make)
            ),
            arrays + [mx.zeros(y.shape, y.dtype) for y in trace(results, arrays).results],
        )


def _plan(context: Context, arrays: Arrays, op: Op) -> "Plan":
    return Plan(op)


class Plan:
    """An op for arrays of one set of shapes and types. It holds the bound launches of its passes.

    Each pass is bound when it is first repeated or transformed. So a shape that comes only once, as
    that of a growing row does, costs little more than its launches.
    """

    _calls = 0
    replay: Callable[..., Any] | None = None  # MLX's trace of the forward pass

    def __init__(self, op: Op) -> None:
        self._op = op
        self._is_sound = not op.context.verifies

    def _verify(self, arrays: Arrays) -> bool:
        self._is_sound = self._op.is_sound(arrays)
        return self._is_sound

    def __call__(self, arrays: Arrays) -> Arrays:
        if self.replay is not None and (results := self.replay(*arrays)) is not None:
            return [results] if type(results) is mx.array else results
        return self.with_rules(arrays) if may_be_transformed() else self.without_rules(arrays)

    def function(self, transformed: bool) -> Function:
        """The plan, for a caller who has already asked whether a transform may be active."""
        return self.with_rules if transformed else self.without_rules

    def without_rules(self, arrays: Arrays) -> Arrays:
        if not (self._is_sound or self._verify(arrays)):
            return self._op.fallback(arrays)
        self._calls += 1
        if self._calls == 1:
            return self._op.forward(arrays)
        if self._calls == CALLS_BEFORE_REPLAY and self._op.replays:
            self.replay = replay_of(self._forward, arrays)
        return self._forward(arrays)

    def with_rules(self, arrays: Arrays) -> Arrays:
        if not (self._is_sound or self._verify(arrays)):
            return self._op.fallback(arrays)
        return self._custom_function(arrays)

    @cached_property
    def _forward(self) -> Function:
        return BoundPass(self._op.forward) if self._op.binds else self._op.forward

    @cached_property
    def _custom_function(self) -> Function:
        op = self._op
        planned: list[Pullback] = []

        def pullbacks(inputs: Arrays) -> list[Pullback]:
            if op.pullbacks is None:
                planned[:] = [Pullback.by_mlx(float_positions(inputs), op.reference)]
            elif not (planned and op.binds):
                planned[:] = [_in_context(op, _with_rules(op, each)) for each in op.pullbacks]
            return planned

        def batched(batches: Arrays) -> Arrays:
            return op.batching(op, batches)

        return custom_function(
            op.context, self._forward, op.reference, pullbacks, op.saved, batched
        )


def plan_of(function: Function) -> Function:
    """A new plan if `function` is an `Op`. Any other function is its own plan."""
    return Plan(function) if isinstance(function, Op) else function


def _with_rules(op: Op, pullback: Pullback) -> Pullback:
    """The pullback with a plan of its own, since a gradient may itself be transformed."""
    if pullback.plain:
        return pullback
    backward: Function | None = None

    def run(inputs: Arrays, cotangents: Arrays, saved: Arrays) -> Arrays:
        nonlocal backward
        if backward is None:
            if not op.is_sound(inputs, pullback):
                return pull_back(op.fallback, inputs, cotangents, pullback.of)
            backward = Plan(op.backward(pullback, len(inputs), len(cotangents))).with_rules
        return backward([*inputs, *cotangents, *saved])

    return pullback._replace(run=run)


def _in_context(op: Op, pullback: Pullback) -> Pullback:
    """The pullback, in which any other op follows the policy of the forward pass."""
    if (policy := op.context.policy) == "trusted":
        return pullback
    return pullback._replace(run=under(policy, pullback.run))


def run(
    build: Callable[..., Function], stream: StreamOrDevice, arrays: Arrays, *options: Any
) -> Arrays:
    """Call the function `build(context, arrays, *options)`, which `plan_for` makes only once."""
    if stream is not None:
        with mx.stream(stream):
            return run(build, None, arrays, *options)
    # A replay itself checks the stream and all shapes and types, so a shorter key finds it.
    state = backends.state
    key = arrays[0].shape, arrays[-1].shape, state.choice, state.policy, build, options
    if (replay := lookup(key)) is not None and (results := replay(*arrays)) is not None:
        return [results] if type(results) is mx.array else results
    plan = plan_for(build, backends.context_of(None), arrays, *options)
    if type(plan) is Plan and plan.replay is not None:
        store(key, plan.replay)
    return plan(arrays)
