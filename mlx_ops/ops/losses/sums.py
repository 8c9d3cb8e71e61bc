"""The four sums from which a row's cross entropy follows.

Those of slices of a vocabulary merge into those of the whole, whether the slices are tiles on one
machine or shards on several.
"""

from typing import NamedTuple

import mlx.core as mx


class Sums(NamedTuple):
    """One value of each for every row. Kernels keep them packed, along a last axis of four.

    Attributes:
        max: The largest score, which carries no gradient.
        sum: The sum of `exp(score - max)`.
        target_score: The target's score, or the mean score under the target's probabilities.
        score_sum: The sum of the scores.
    """

    max: mx.array
    sum: mx.array
    target_score: mx.array
    score_sum: mx.array

    @staticmethod
    def unpack(packed: mx.array) -> "Sums":
        return Sums(*(mx.squeeze(field, -1) for field in mx.split(packed, 4, -1)))

    def pack(self) -> mx.array:
        return mx.stack(list(self), -1)

    def raised_to(self, new_max: mx.array) -> "Sums":
        """The same sums, with `sum` measured from another max."""
        return self._replace(
            max=new_max, sum=self.sum * mx.stop_gradient(mx.exp(self.max - new_max))
        )

    def merged(self) -> "Sums":
        """The sums of the whole, from those of its slices along the first axis."""
        new_max = mx.stop_gradient(mx.max(self.max, 0))
        return Sums(new_max, *(mx.sum(field, 0) for field in self.raised_to(new_max)[1:]))
