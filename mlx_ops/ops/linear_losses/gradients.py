"""Sums the gradients of a projection's inputs over tiles of its logits."""

import mlx.core as mx

from mlx_ops.ops.linear_losses.heads import Projection
from mlx_ops.ops.tiling import accumulate
from mlx_ops.runtime.launch import Arrays, Named
from mlx_ops.runtime.pacing import Pacer


class Gradients:
    """Takes the tiles in either order: rows within classes, or classes within rows.

    Args:
        projection: What made the logits.
        inputs: Its whole inputs.
        dtypes: The type of each wanted gradient, by the name of its input.
        row_scales: Multiply the rows of every tile. They come with tiles in float16.
        half_sums: How many blocks of rows a dense weight's gradient may sum inside the matmul, in
            its own type, before that sum is added to one in float32.
    """

    def __init__(
        self,
        projection: Projection,
        inputs: Named,
        dtypes: dict[str, mx.Dtype],
        row_scales: mx.array | None,
        half_sums: int = 1,
    ) -> None:
        self._projection, self._inputs, self._dtypes = projection, inputs, dtypes
        self._row_scales, self._half_sums = row_scales, half_sums if row_scales is None else 1
        # For each gradient, the sum so far of each block, by the block's first row or class.
        self._totals: dict[str, dict[int, mx.array]] = {name: {} for name in dtypes}
        # For each block of the weight, any sum in its own type, and the number of its terms.
        self._partials: dict[int, tuple[mx.array, int]] = {}

    def add(self, rows: slice, classes: slice, dlogits: mx.array) -> Arrays:
        """Take in a tile's gradient, and return the sums that it changed."""
        features = self._projection.features
        inputs = {n: a[rows if n in features else classes] for n, a in self._inputs.items()}
        scales = None if self._row_scales is None else self._row_scales[rows, None]
        changed = []
        for name, totals in self._totals.items():
            if name in features:
                block, last = rows.start, classes.stop == len(self._inputs["weight"])
                part = self._projection.gradient(name, inputs, dlogits)
            else:
                block, last = classes.start, rows.stop == len(self._inputs["hidden"])
                part, terms = self._of_head(name, inputs, dlogits, scales, block)
                if name == "weight" and terms < self._half_sums and not last:
                    self._partials[block] = part, terms
                    changed.append(part)
                    continue
            total = accumulate(totals.get(block), part, only=last)
            if last and name in features and scales is not None:
                total = total * scales
            totals[block] = total.astype(self._dtypes[name]) if last else total
            changed.append(totals[block])
        return changed

    def _of_head(
        self, name: str, inputs: Named, dlogits: mx.array, scales: mx.array | None, block: int
    ) -> tuple[mx.array, int]:
        """The gradient of one of the head's arrays, and the blocks of rows that it covers."""
        if name == "weight" and block in self._partials:
            earlier, terms = self._partials.pop(block)
            return mx.addmm(earlier, dlogits.T, inputs["hidden"]), terms + 1
        if scales is not None:  # A sum over many rows spans more than float16's range.
            dlogits = dlogits * scales
            inputs = {
                n: a.astype(mx.float32) if a.dtype == mx.float16 else a for n, a in inputs.items()
            }
        return self._projection.gradient(name, inputs, dlogits), 1

    def whole(self, pacer: Pacer) -> Arrays:
        """The gradients, once every tile has been added.

        The weight's is large. So the tiles are freed before its blocks are concatenated, and the
        blocks straight after.
        """
        found = []
        for name, totals in self._totals.items():
            blocks = list(totals.values())
            if name == "weight" and len(blocks) > 1:
                pacer.finish(blocks, blocks[0], sum(block.nbytes for block in blocks))
                joined = mx.concatenate([pacer.wait(block) for block in blocks])
                pacer.finish([joined], joined, joined.nbytes)
                blocks = [pacer.wait(joined)]
            found.append(mx.concatenate(blocks))
        return found
