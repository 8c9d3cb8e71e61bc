"""The derivative rules of a linear loss."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial

import mlx.core as mx

from mlx_ops.ops.linear_losses.tiled import ASSUMED_COTANGENT, Tiled
from mlx_ops.runtime.autodiff import Pullback, in_turn
from mlx_ops.runtime.backends import fused_on_gpu
from mlx_ops.runtime.internals.gradients import watch_cotangent, watch_gradients
from mlx_ops.runtime.internals.transforms import is_traced
from mlx_ops.runtime.launch import Arrays, Function, Named
from mlx_ops.runtime.plan import Op


@fused_on_gpu
def _scaled(gradient: mx.array, factor: mx.array, like: mx.array) -> mx.array:
    return (gradient * factor).astype(like.dtype)


class Rules:
    """The rules of one call, whose forward pass also makes the gradients named in `made`.

    All the wanted gradients of a side should come from one walk over the tiles, and an unwanted
    one should cost nothing. MLX does not tell a VJP which are wanted. We expect those of a module's
    trainable arrays. For a frozen or bare array, or a teacher's features, we watch MLX's backward
    pass. A wrong expectation only costs time, since every input has a pullback.
    """

    def __init__(self, tiled: Tiled, arrays: Named, made: tuple[str, ...] = ()) -> None:
        self._tiled, self._arrays, self._made = tiled, arrays, made
        self._names, self._use_made = list(arrays), True
        inputs = (name for side in tiled.sides for name in (*side.features, *side.head))
        self._floats = [name for name in inputs if mx.issubdtype(arrays[name].dtype, mx.floating)]
        self._wanted = set(tiled.sides[0].features)
        self._watched = [name for side in tiled.sides[1:] for name in side.features]
        for side in tiled.sides:
            for name in side.head:
                if side.trained is None:
                    self._watched.append(name)
                elif name in self._floats and is_traced(arrays[name]):
                    if name.removeprefix(side.prefix) in side.trained:
                        self._wanted.add(name)
                    elif not tiled.context.is_dry:  # In a dry run, frozen arrays are constants.
                        self._watched.append(name)
        self._pullbacks: list[Pullback] = []  # The op reads this list when its VJP runs.

    def apply(self, forward: Callable[[Named], Arrays]) -> Arrays:
        """The results of one of the forward passes of `Tiled`, with these rules."""
        saved = 1 + len(self._made)
        self._choose_pullbacks()
        function = Op(
            self._tiled.context,
            self._by_position(forward),
            self._by_position(self._tiled.reference),
            self._pullbacks,
            saved=saved,
            batching=in_turn,
            binds=False,
        )
        first, *more = watch_gradients(
            lambda arrays: function(arrays)[:-saved],
            list(self._arrays.values()),
            self._positions(self._watched),
            self._want,
        )
        return [first, *(watch_cotangent(result, self._discard_made) for result in more)]

    def _named(self, arrays: Arrays) -> Named:
        return dict(zip(self._names, arrays, strict=True))

    def _by_position(self, function: Callable[[Named], Arrays]) -> Function:
        """MLX's transforms know arrays by position."""
        return lambda arrays: function(self._named(arrays))

    def _positions(self, names: Iterable[str]) -> tuple[int, ...]:
        return tuple(map(self._names.index, names))

    def _want(self, position: int) -> None:
        self._wanted.add(self._names[position])
        self._choose_pullbacks()

    def _discard_made(self) -> None:
        """The gradients of the forward pass hold only if no later result has a cotangent."""
        self._use_made = False
        self._choose_pullbacks()

    def _choose_pullbacks(self) -> None:
        ready = tuple(name for name in self._made if self._use_made and name in self._wanted)
        found = {ready: partial(self._rescaled, ready)}
        remaining = self._wanted - set(ready)
        for number, side in enumerate(self._tiled.sides):
            names = tuple(name for name in (*side.features, *side.head) if name in remaining)
            found[names] = partial(self._recomputed, number, names)
        # No gradient is expected for the rest, so they get the pullback that is cheapest to build.
        rest = tuple(name for name in self._floats if name not in self._wanted)
        self._pullbacks[:] = [Pullback(self._positions(of), run) for of, run in found.items() if of]
        if rest:
            reference = self._by_position(self._tiled.reference)
            self._pullbacks.append(Pullback.by_mlx(self._positions(rest), reference))

    def _recomputed(
        self, side: int, of: tuple[str, ...], arrays: Arrays, cotangents: Arrays, saved: Arrays
    ) -> Arrays:
        return self._tiled.backward(side, of, self._named(arrays), cotangents, saved[0])

    def _rescaled(
        self, of: tuple[str, ...], arrays: Arrays, cotangents: Arrays, saved: Arrays
    ) -> Arrays:
        """The gradients of the forward pass, scaled from the assumed cotangent to the true one."""
        if of != self._made:
            warnings.warn(
                "[linear_cross_entropy] training=True made a gradient for the head, which was not "
                "asked for. Freeze the head, or pass it through mx.stop_gradient inside the "
                "function that you differentiate.",
                stacklevel=1,
            )
        named, gradients = self._named(arrays), dict(zip(self._made, saved[1:], strict=True))
        assumed, features = named[ASSUMED_COTANGENT], self._tiled.sides[0].features
        factors = mx.where(assumed == 0, 0, cotangents[0] / assumed)
        common = factors[mx.argmax(mx.abs(assumed))]
        return [
            _scaled(
                gradients[name],
                factors[:, None] if name in features else common,
                mx.zeros((), named[name].dtype),
            )
            for name in of
        ]
