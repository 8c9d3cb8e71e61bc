"""The passes of a linear loss, which makes its logits a tile at a time.

Each tile depends on the one before, so that lazy evaluation takes them in turn. There are three
ways to get a gradient, and `linear.py` chooses:

- Make each tile again. This is the default, and keeps nothing.
- Sum the head's rows online under the softmax, as attention sums values. This serves cross entropy
  and log-probabilities with a frozen head, and keeps a running total for each row.
- Go over a block of rows twice. This serves any other `training=True`, and keeps its logits.

The last two finish their gradients within the forward pass. If the backward pass shared its logits
instead, evaluating the loss first would hold them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops.linear_losses.gradients import Gradients
from mlx_ops.ops.linear_losses.heads import Projection
from mlx_ops.ops.linear_losses.launch_configs import TileLimits, online_limits
from mlx_ops.ops.losses.likelihood import GAIN, Likelihood, Sums, corrected_sum
from mlx_ops.ops.losses.objective import Objective, Tile, definition, whole_sums
from mlx_ops.ops.losses.verification import context_for, online_is_sound
from mlx_ops.ops.tiling import blocks
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.launch import Arrays, Named
from mlx_ops.runtime.pacing import Pacer

ASSUMED_COTANGENT = "assumed_cotangent"  # the name of an array of `forward_and_gradients`

MIN_KEPT_ROWS = 256  # With fewer, a matmul mostly waits for the head to be read.
_KEPT_TILES = 4
_TILES_IN_FLIGHT = 4
_ALIGNMENT = 128  # of a tile's edges, for the matmul kernels' sake
_HALF_SUMS = 4  # How many terms of a head's gradient may be summed in a half type.


class Side(NamedTuple):
    """The model's projection or the teacher's.

    Attributes:
        projection: How it makes logits.
        prefix: Comes before the names of its arrays, among those of the whole loss.
        trained: As in `Head`.
    """

    projection: Projection
    prefix: str
    trained: frozenset[str] | None

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(self.prefix + name for name in self.projection.features)

    @property
    def head(self) -> tuple[str, ...]:
        return tuple(self.prefix + name for name in self.projection.head)

    def inputs(self, arrays: Named) -> Named:
        """The projection's arrays, by the names that it knows."""
        names = self.projection.features + self.projection.head
        return {name: arrays[self.prefix + name] for name in names}

    def sliced(self, arrays: Named, rows: slice, classes: slice) -> Named:
        """The projection's arrays, cut to one tile."""
        features = self.projection.features
        return {n: a[rows if n in features else classes] for n, a in self.inputs(arrays).items()}


def _targets(arrays: Named, rows: slice = slice(None)) -> Arrays:
    return [arrays["targets"][rows]] if "targets" in arrays else []


@dataclass(frozen=True)
class Tiled:
    """A loss of named arrays: the inputs of each side, and any `targets`.

    Each forward pass returns the results, the sums of the rows, and any gradients that it made.

    Attributes:
        context: Where it runs.
        objective: The loss.
        sides: The model's projection, and then any teacher's.
        shape: The rows and classes of the logits on this rank.
        group: The ranks over which the classes are split.
        limits: The largest tiles.
    """

    context: Context
    objective: Objective
    sides: Sequence[Side]
    shape: tuple[int, int]
    group: mx.distributed.Group | None
    limits: TileLimits

    @property
    def _elements(self) -> int:
        """The size of a tile. The reference makes dozens of float64 arrays of each."""
        size = self.shape[0] * self.shape[1]
        if self.context.has_kernels():
            return min(max(size // 8, 1 << 24), self.limits.elements)
        return min(max(size // 256, 1 << 14), 1 << 22, self.limits.elements)

    def _blocks(self, max_rows: int) -> tuple[list[slice], list[slice]]:
        if not self.context.has_kernels():
            max_rows = min(max_rows, max(self._elements // _ALIGNMENT, 1))
        max_rows = min(max_rows, self.limits.rows)
        rows = blocks(self.shape[0], max_rows, min(_ALIGNMENT, max_rows))
        most = max(self._elements // rows[0].stop, 1)
        return rows, blocks(self.shape[1], most, min(_ALIGNMENT, most))

    def _pacer(self, tiles: int, *start: mx.array) -> Pacer:
        return Pacer(self.context, tiles * 2 * self._elements, *start)

    def _tile(self, arrays: Named, rows: slice, classes: slice, pacer: Pacer | None) -> Tile:
        logits = []
        for side in self.sides:
            inputs = side.sliced(arrays, rows, classes)
            if pacer is not None:
                inputs |= {name: pacer.wait(inputs[name]) for name in side.projection.features}
            logits.append(side.projection.logits(inputs))
        first = classes.start + (self.group.rank() * self.shape[1] if self.group else 0)
        return Tile(logits, _targets(arrays, rows), first)

    def _tile_sums(self, tile: Tile, earlier: mx.array | None) -> mx.array:
        return self.objective.sums(context_for(self.context, self.objective, tile), tile, earlier)

    def _tile_gradient(self, tile: Tile, side: int, cotangents: Arrays, sums: mx.array) -> mx.array:
        context = context_for(self.context, self.objective, tile, side)
        return self.objective.gradient(context, tile, side, cotangents, sums)

    def _whole(self, arrays: Named) -> Tile:
        return self._tile(arrays, slice(0, None), slice(0, None), None)

    def reference(self, arrays: Named) -> Arrays:
        """The results in plain MLX, from all the logits at once."""
        return definition(self.objective, self._whole(arrays), self.group)

    def _results(self, arrays: Named, sums: Arrays) -> Arrays:
        joined = mx.concatenate(sums)
        return [*self.objective.results(joined, _targets(arrays)), joined]

    def _sums(
        self, arrays: Named, rows: slice, all_classes: list[slice], pacer: Pacer, kept: bool
    ) -> tuple[mx.array, list[Tile]]:
        """The sums of some rows, and their tiles, which are `kept` if they will be used again."""
        tiles: list[Tile] = []

        def one_pass(earlier: mx.array | None) -> Arrays:
            if earlier is not None:
                return [self._tile_sums(tile, earlier) for tile in tiles]
            found = []
            for classes in all_classes:
                tiles.append(tile := self._tile(arrays, rows, classes, pacer))
                found.append(self._tile_sums(tile, None))
                # Kept tiles stay alive anyway, so they are paced only until the tiles of the
                # previous rows have been freed.
                paced = not kept or len(tiles) < _TILES_IN_FLIGHT
                pacer.finish(found[-1:], tile.logits[0], sum(a.nbytes for a in tile.logits) * paced)
            return found

        sums = whole_sums(self.objective, one_pass, self.group)
        pacer.finish([sums], sums, 0)
        return sums, tiles

    def _kept_rows(self, least: int = 0) -> int:
        """How many rows keep their logits for another pass. It is at most half of a large call."""
        rows, classes = self.shape
        fitting = _KEPT_TILES * self._elements // classes
        return max(fitting, min(max(least, MIN_KEPT_ROWS), -(-rows // 4)))

    def forward(self, arrays: Named) -> Arrays:
        keeps = self.objective.passes > 1
        all_rows, all_classes = self._blocks(self._kept_rows() if keeps else self.limits.rows)
        pacer = self._pacer(_TILES_IN_FLIGHT)
        return self._results(
            arrays, [self._sums(arrays, r, all_classes, pacer, keeps)[0] for r in all_rows]
        )

    def _gradients(
        self,
        arrays: Named,
        side: int,
        cotangents: Arrays,
        dtypes: dict[str, mx.Dtype],
        half_sums: int,
    ) -> tuple[Gradients, Arrays]:
        """The sums for the gradients of one side, and the cotangents to make their tiles with.

        In float16 a small cotangent times a small probability would be 0. So each row's tile is
        made for a cotangent of a fixed size, and scaled back after the matmul.
        """
        own, scales = self.sides[side], None
        if self._whole(arrays).logits[side].dtype == mx.float16:
            sizes = mx.concatenate([mx.abs(c).reshape(len(c), -1) for c in cotangents], 1).sum(1)
            sizes = sizes * (abs(self.objective.scoring.scale) / GAIN)
            scales = mx.where(sizes > 0, sizes, 1)
            cotangents = [(cotangent.T / scales).T for cotangent in cotangents]
        dtypes = {name.removeprefix(own.prefix): dtype for name, dtype in dtypes.items()}
        return Gradients(own.projection, own.inputs(arrays), dtypes, scales, half_sums), cotangents

    def backward(
        self, side: int, of: Sequence[str], arrays: Named, cotangents: Arrays, sums: mx.array
    ) -> Arrays:
        """The gradients of some inputs of one side, from recomputed logits."""
        all_rows, all_classes = self._blocks(self.limits.rows)
        # A lone tile need not wait, which lets mx.compile reuse the one from the forward pass.
        alone = len(all_rows) == len(all_classes) == 1
        pacer = self._pacer(_TILES_IN_FLIGHT + 1, *([] if alone else [*cotangents, sums]))
        dtypes = {name: arrays[name].dtype for name in of}
        gradients, cotangents = self._gradients(arrays, side, cotangents, dtypes, 1)
        for classes in all_classes:
            for rows in all_rows:
                tile = self._tile(arrays, rows, classes, pacer)
                mine = [cotangent[rows] for cotangent in cotangents]
                dlogits = self._tile_gradient(tile, side, mine, sums[rows])
                changed = gradients.add(rows, classes, dlogits)
                scratch = [*tile.logits, dlogits, *changed, *changed]
                pacer.finish(changed, dlogits, sum(array.nbytes for array in scratch))
        return gradients.whole(pacer)

    def forward_and_gradients(self, of: Sequence[str], arrays: Named) -> Arrays:
        """Also the model's gradients `of`, from logits that are made once and kept for some rows.

        They are for `ASSUMED_COTANGENT` as the cotangent of the first result, and none for others.
        """
        model = self.sides[0]
        trained = any(name in model.head for name in of)
        # A head of width D has a gradient as large as the logits of D rows, so that many may stay.
        all_rows, all_classes = self._blocks(self._kept_rows(arrays["hidden"].shape[1] * trained))
        pacer, sums = self._pacer(_TILES_IN_FLIGHT), []
        unused = [mx.zeros_like(result) for result in self.reference(arrays)[1:]]
        # They will be multiplied by the true cotangent, so they need the range of float32.
        narrow = [name for name in of if name in model.head and arrays[name].dtype == mx.bfloat16]
        dtypes = {name: mx.result_type(arrays[name], mx.float32) for name in of}
        dtypes |= dict.fromkeys(narrow, mx.bfloat16)
        cotangents = [arrays[ASSUMED_COTANGENT], *unused]
        gradients, cotangents = self._gradients(arrays, 0, cotangents, dtypes, _HALF_SUMS)
        for rows in all_rows:
            found, tiles = self._sums(arrays, rows, all_classes, pacer, True)
            sums.append(found)
            for classes, tile in zip(all_classes, tiles, strict=True):
                mine = [cotangent[rows] for cotangent in cotangents]
                dlogits = self._tile_gradient(tile, 0, mine, pacer.wait(found))
                changed = gradients.add(rows, classes, dlogits)
                pacer.finish(changed, dlogits, sum(a.nbytes for a in [dlogits, *changed]))
        return self._results(arrays, sums) + gradients.whole(pacer)

    def serves_online(self, arrays: Named) -> bool:
        """Whether `forward_online` takes this loss."""
        o, dtype = self.objective, self._whole(arrays).logits[0].dtype
        plain = isinstance(o, Likelihood) and not o.smoothing and not o.z_loss
        if not (plain and self.group is None and self.context.has_kernels(dtype)):
            return False
        return not self.context.verifies or self._online()._is_sound_online(arrays, dtype)

    def _online(self) -> "Tiled":
        return replace(self, limits=online_limits(self.context, self.limits))

    def _is_sound_online(self, arrays: Named, dtype: mx.Dtype) -> bool:
        """Whether the online kernels pass verification for each shape of tile."""
        assert isinstance(self.objective, Likelihood)
        heights, widths = (
            {s.stop - s.start for s in each} for each in self._blocks(self.limits.rows)
        )
        features = [arrays[name] for name in self.sides[0].features]
        return all(
            online_is_sound(
                self.context,
                self.objective,
                Tile([mx.zeros((rows, classes), dtype)], [arrays["targets"][:rows]]),
                [x[:rows].astype(mx.result_type(x, dtype)) for x in features],
            )
            for rows in heights
            for classes in widths
        )

    def forward_online(self, arrays: Named) -> Arrays:
        """Also the gradient of each row's cross entropy for its features, keeping no logits.

        That is the mean of the head's rows under the softmax, less the target's row. The mean is
        attention over the head, and is summed online in the same way.
        """
        online = self._online()
        all_rows, all_classes = online._blocks(online.limits.rows)
        (model,), pacer = self.sides, online._pacer(_TILES_IN_FLIGHT)
        objective, features = self.objective, model.features
        assert isinstance(objective, Likelihood)
        all_sums, means = [], []
        for rows in all_rows:
            sums: Any = None
            totals: list[Any] = [None] * len(features)
            for classes in all_classes:
                tile = self._tile(arrays, rows, classes, pacer)
                weights, sums, correction = objective.step(self.context, tile, sums)
                inputs = model.sliced(arrays, rows, classes)
                parts = [model.projection.gradient(name, inputs, weights) for name in features]
                totals = [
                    corrected_sum(self.context, t, correction, p)
                    for t, p in zip(totals, parts, strict=True)
                ]
                pacer.finish(totals, weights, sum(a.nbytes for a in [weights, weights, *totals]))
            all_sums.append(sums)
            means.append(totals)

        found, targets = self._results(arrays, all_sums), arrays["targets"]
        (scale, cap, _), kept = objective.scoring, objective.kept(targets)
        of_target = mx.expm1(-found[0]) * scale
        if cap is not None:
            of_target = of_target * (1 - mx.square(Sums.unpack(found[-1]).target_score / cap))
        classes_of_targets = mx.clip(targets.astype(mx.int64), 0, self.shape[1] - 1)
        target_rows = model.projection.head_rows(arrays, classes_of_targets).values()
        for each, target_row in zip(zip(*means, strict=True), target_rows, strict=True):
            gradient = mx.concatenate(list(each)) * (scale / GAIN) + of_target[:, None] * target_row
            found.append(gradient if kept is None else mx.where(kept[:, None], gradient, 0))
        return found
