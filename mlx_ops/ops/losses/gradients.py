"""Sums the gradients of a projection's inputs over tiles of its logits."""

import mlx.core as mx

from mlx_ops.ops.losses.heads import Projection
from mlx_ops.ops.tiling import accumulate
from mlx_ops.runtime.internals import Pacer
from mlx_ops.runtime.launch import Arrays


class Gradients:
    """Takes the tiles in either order: rows within classes, or classes within rows.

    Args:
        projection: What made the logits.
        inputs: Its whole inputs.
        dtypes: The type of each wanted gradient, by the number of its input.
        row_scales: Multiply the rows of every tile. They come with tiles in float16.
        run: For how many blocks of rows a dense weight's gradient may be summed inside the matmul,
            in its own type, before that sum joins one in float32.
    """

    def __init__(
        self,
        projection: Projection,
        inputs: Arrays,
        dtypes: dict[int, mx.Dtype],
        row_scales: mx.array | None,
        run: int = 1,
    ) -> None:
        self._projection, self._inputs, self._dtypes = projection, inputs, dtypes
        self._row_scales, self._run = row_scales, run if row_scales is None else 1
        self._weight = len(projection.features)  # the number of the head's first array
        self._totals: dict[int, dict[int, mx.array]] = {k: {} for k in dtypes}
        self._runs: dict[int, tuple[mx.array, int]] = {}

    def add(self, rows: slice, classes: slice, to_logits: mx.array) -> Arrays:
        """Take in a tile's gradient, and return the sums that it changed."""
        inputs = [a[rows if k < self._weight else classes] for k, a in enumerate(self._inputs)]
        scales = None if self._row_scales is None else self._row_scales[rows, None]
        changed = []
        for k, totals in self._totals.items():
            if k < self._weight:
                block, last = rows.start, classes.stop == len(self._inputs[-1])
                part = self._projection.gradient(k, inputs, to_logits)
            else:
                block, last = classes.start, rows.stop == len(self._inputs[0])
                part, steps = self._of_head(k, inputs, to_logits, scales, block)
                if k == self._weight and steps < self._run and not last:
                    self._runs[block] = part, steps
                    changed.append(part)
                    continue
            total = accumulate(totals.get(block), part, only=last)
            if last and k < self._weight and scales is not None:
                total = total * scales
            totals[block] = total.astype(self._dtypes[k]) if last else total
            changed.append(totals[block])
        return changed

    def _of_head(
        self, k: int, inputs: Arrays, to_logits: mx.array, scales: mx.array | None, block: int
    ) -> tuple[mx.array, int]:
        """The gradient of one of the head's arrays, and the blocks of rows that it covers."""
        if k == self._weight and block in self._runs:
            earlier, steps = self._runs.pop(block)
            return mx.addmm(earlier, to_logits.T, inputs[0]), steps + 1
        if scales is not None:  # A sum over many rows spans more than float16's range.
            to_logits = to_logits * scales
            inputs = [a.astype(mx.float32) if a.dtype == mx.float16 else a for a in inputs]
        return self._projection.gradient(k, inputs, to_logits), 1

    def whole(self, pacer: Pacer) -> Arrays:
        """The gradients, once every tile has been added.

        A head's is large, so the tiles are freed before it is joined, and its blocks after.
        """
        found = []
        for k, totals in self._totals.items():
            blocks = list(totals.values())
            if k == self._weight and len(blocks) > 1:
                pacer.finish(blocks, blocks[0], sum(block.nbytes for block in blocks))
                joined = mx.concatenate([pacer.wait(block) for block in blocks])
                pacer.finish([joined], joined, joined.nbytes)
                blocks = [pacer.wait(joined)]
            found.append(mx.concatenate(blocks))
        return found
