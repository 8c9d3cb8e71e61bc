"""Cuts a call into regions that are launched one by one.

macOS ends a dispatch that runs for seconds, so on Metal a long call must not be one launch.
"""

from collections.abc import Iterator
from typing import NamedTuple

from mlx_ops.ops.attention.arguments import SCALES_AND_BIASES, Options
from mlx_ops.runtime.launch import Named
from mlx_ops.runtime.passes import contiguous

_OF_QUERIES = ("q", "cotangent")
_OF_KEYS = ("k", "v", *SCALES_AND_BIASES)


class Region(NamedTuple):
    """Some queries of a call, and some keys."""

    queries: slice
    keys: slice

    @classmethod
    def whole(cls, a: Named) -> "Region":
        return cls(slice(0, a["q"].shape[2]), slice(0, a["k"].shape[2]))

    @property
    def lengths(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start

    def of(self, inputs: Named, by_keys: bool) -> Named:
        """The region's share of a kernel's inputs. With `by_keys`, `seen` is for the queries."""
        every, queries, keys = slice(None), self.queries, self.keys
        indices = dict.fromkeys(_OF_QUERIES, (every, every, queries))
        indices |= dict.fromkeys(_OF_KEYS, (every, every, keys))
        found = inputs | {name: inputs[name][indices[name]] for name in indices.keys() & inputs}
        if "mask" in inputs:
            found["mask"] = inputs["mask"][:, :, queries, keys]
        if "seen" in inputs:
            found["seen"] = inputs["seen"][:, :, queries if by_keys else keys]
        if "statistics" in inputs:
            found["statistics"] = contiguous(inputs["statistics"][:, queries])
        return found

    def shift(self, whole: "Region") -> int:
        """How far the region's queries stand beyond where a call of its lengths would put them."""
        return (self.queries.stop - whole.queries.stop) + (whole.keys.stop - self.keys.stop)


def by_queries(options: Options, whole: Region, max_scores: int, step: int) -> Iterator[Region]:
    """Regions with a multiple of `step` queries, and all keys up to the last that those see.

    Each has at most `max_scores` scores, or else only `step` queries.
    """
    (queries, keys), start = whole.lengths, 0

    def until(stop: int) -> Region:
        stop = min(stop, queries)
        return Region(
            slice(start, stop), slice(0, min(max(stop + keys - queries + options.after, 1), keys))
        )

    while start < queries:
        region = until(start + step)
        while region.queries.stop < queries:
            rows, columns = (longer := until(region.queries.stop + step)).lengths
            if rows * columns > max_scores:
                break
            region = longer
        yield region
        start = region.queries.stop


def by_keys(whole: Region, max_scores: int, step: int) -> list[Region]:
    """Regions with a multiple of `step` keys, and all queries."""
    queries, keys = whole.lengths
    each = max(max_scores // queries // step, 1) * step
    return [whole._replace(keys=slice(k, min(k + each, keys))) for k in range(0, keys, each)]
