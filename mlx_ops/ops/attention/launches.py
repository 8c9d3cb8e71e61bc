"""Launches one of the attention kernels that multiply tiles, on a region of a call."""

from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops.attention import kernels, slicing, visibility
from mlx_ops.ops.attention import launch_configs as configs
from mlx_ops.ops.attention.arguments import Options
from mlx_ops.ops.attention.kernels import AnyPass, Signature
from mlx_ops.ops.attention.launch_configs import Tiling
from mlx_ops.ops.attention.regions import Region
from mlx_ops.ops.attention.slicing import Slicing
from mlx_ops.ops.scores import Scoring
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import (
    SIMD,
    Grid,
    Named,
    Outputs,
    ceil_div,
    launch,
    linear_grid,
    settings_of,
)
from mlx_ops.runtime.passes import apply, broadcast, contiguous

_THREADS = 256  # in a threadgroup of the kernels that multiply no tiles


def threads(count: int) -> Grid:
    """At least this many threads, for a kernel that multiplies no tiles."""
    return linear_grid(ceil_div(count, _THREADS), _THREADS)


def _config(context: Context, s: Signature, kernel: Any) -> Tiling | Slicing:
    if kernel not in configs.FILES:
        return slicing.slicing_for(s.units, kernel)
    return configs.tiling_for(context, s.units, kernel, s.widths, s.dtype)


class Launches(NamedTuple):
    """What all launches for one kind of call have in common."""

    context: Context
    options: Options
    signature: Signature

    def config(self, kernel: AnyPass) -> Tiling | Slicing:
        return cached(_config, self.context, self.signature, kernel)

    def rows(self, kernel: AnyPass) -> int:
        """The rows of a kernel's tile."""
        return self.config(kernel).simdgroups * self.signature.units.rows

    def max_scores(self, a: Named) -> int:
        """The scores of one head that a launch may take."""
        work = a["q"].shape[0] * a["q"].shape[1] * sum(self.signature.sizes)
        return max(configs.MAX_PRODUCTS[self.context.backend] // work, 1)

    def groups(self, kernel: AnyPass, a: Named, region: Region) -> int:
        """The threadgroups for each split: one for each tile of a result."""
        s, config, (queries, keys) = self.signature, self.config(kernel), region.lengths
        tiles = ceil_div(
            keys if kernel in kernels.BY_KEYS else queries * s.group, self.rows(kernel)
        )
        if isinstance(config, Slicing) and kernel != "sliced_scores":
            tiles *= config.column_tiles(slicing.result_size(kernel, s.sizes))[0]  # type: ignore[arg-type]
        return a["k"].shape[0] * a["k"].shape[1] * tiles

    def _with_summaries(self, side: str, ids: mx.array, group: int, rows: int) -> Named:
        """`ids`, and a summary of every `rows` rows. Each id stands for `group` adjacent rows."""
        ids, count = contiguous(ids), ceil_div(ids.shape[1] * group, rows)
        if self.signature.shared_prompts:  # Its kernels read the ends of each run of rows instead.
            return {f"{side}_ids": ids}
        results = launch(
            self.context,
            kernels.summarize_segments(ids.dtype),
            {"ids": ids},
            {"summaries": ((len(ids), count, 3), ids.dtype)},
            threads(len(ids) * count * SIMD),
            settings_of(rows=rows, group=group),
        )
        return {f"{side}_ids": ids, f"{side}_summaries": results["summaries"]}

    def _seen(self, by_keys: bool, *arrays: mx.array) -> mx.array:
        """Which keys a mask array shows to any query or, `by_keys`, which queries see a key."""
        a = self.options.named([*arrays])
        shown, (q, k) = visibility.visible_under_mask(self.options, a), arrays[:2]
        seen = (
            visibility.seeing_queries(shown) if by_keys else visibility.seen_keys(shown, k.shape[1])
        )
        return mx.broadcast_to(seen, (*(q if by_keys else k).shape[:3], 1))

    def _inputs(self, kernel: AnyPass, a: Named, region: Region) -> Named:
        """What a kernel reads of the call's arrays."""
        q, k, by_keys, whole = a["q"], a["k"], kernel in kernels.BY_KEYS, Region.whole(a)
        inputs = {name: a[name] for name in kernels.STRIDED if name in a}
        if "mask" in a:
            inputs["mask"] = broadcast(a["mask"], (*q.shape[:3], k.shape[2]))
            inputs["seen"] = apply(
                partial(self._seen, by_keys), *map(a.__getitem__, self.options.names)
            )
        if "statistics" in a:
            inputs["statistics"] = a["statistics"]
        elif "sinks" in a:
            inputs["sinks"] = contiguous(a["sinks"])
        if region != whole:
            inputs = region.of(inputs, by_keys)
        if "segments" in a:
            ids, group = a["segments"], kernels.grouped_heads(self.signature, kernel)
            of_queries, of_keys = ids if q.shape[2] == k.shape[2] else ids[:, -q.shape[2] :], ids
            if region != whole:
                of_queries, of_keys = of_queries[:, region.queries], ids[:, region.keys]
            sides = [(of_queries, group), (of_keys, 1)]
            of_rows, of_columns = reversed(sides) if by_keys else sides
            inputs |= self._with_summaries("row", *of_rows, self.rows(kernel))
            inputs |= self._with_summaries("column", *of_columns, self.config(kernel).block)
        return inputs

    def run(
        self,
        kernel: AnyPass,
        a: Named,
        region: Region,
        outputs: Outputs,
        own: Named | None = None,
        groups: int = 0,
        **more: int,
    ) -> Named:
        """`a` has the call's arrays, `own` the kernel's further inputs and `more` its settings."""
        o, config = self.options, self.config(kernel)
        shift, splits = region.shift(Region.whole(a)), more.get("splits", 1)
        reach = {"before": o.before - shift, "after": o.after + shift, "lookback": o.lookback or 0}
        return launch(
            self.context,
            kernels.tiled(self.signature, kernel, config, splits > 1 and kernel in kernels.FORWARD),
            self._inputs(kernel, a, region) | (own or {}),
            outputs,
            linear_grid(
                groups or self.groups(kernel, a, region) * splits, config.simdgroups * SIMD
            ),
            settings_of(**Scoring(o.scale, o.cap).settings() | reach | more),
        )
