"""Launches one of the attention kernels that multiply tiles, on a part of a call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops.attention import kernels, slicing, visibility
from mlx_ops.ops.attention import launch_configs as configs
from mlx_ops.ops.attention.arguments import Options
from mlx_ops.ops.attention.kernels import AnyPass, Signature
from mlx_ops.ops.attention.launch_configs import Tiling
from mlx_ops.ops.attention.parts import Part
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
    prepare,
    settings_of,
)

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
        found: Tiling | Slicing = cached(_config, self.context, self.signature, kernel)
        return found

    def rows(self, kernel: AnyPass) -> int:
        """Those of a kernel's tile."""
        return self.config(kernel).simdgroups * self.signature.units.rows

    def max_scores(self, a: Named) -> int:
        """The scores of one head that a launch may take."""
        work = a["q"].shape[0] * a["q"].shape[1] * sum(self.signature.sizes)
        return max(configs.MAX_PRODUCTS[self.context.backend] // work, 1)

    def groups(self, kernel: AnyPass, a: Named, part: Part) -> int:
        """The threadgroups for each split: one for each tile of rows and each part of a result."""
        s, config, (queries, keys) = self.signature, self.config(kernel), part.lengths
        tiles = ceil_div(
            keys if kernel in kernels.BY_KEYS else queries * s.group, self.rows(kernel)
        )
        if isinstance(config, Slicing) and kernel != "sliced_scores":
            tiles *= config.parts(slicing.result_size(kernel, s.sizes))[0]  # type: ignore[arg-type]
        return a["k"].shape[0] * a["k"].shape[1] * tiles

    def _with_summaries(self, side: str, ids: mx.array, group: int, rows: int) -> Named:
        """`ids`, and a summary of every `rows` rows. Each id stands for `group` adjacent rows."""
        ids, count = mx.contiguous(ids), ceil_div(ids.shape[1] * group, rows)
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

    def inputs(self, kernel: AnyPass, a: Named, part: Part) -> Named:
        """What a kernel reads of the call's arrays."""
        q, k, by_keys, whole = a["q"], a["k"], kernel in kernels.BY_KEYS, Part.whole(a)
        inputs = {name: a[name] for name in kernels.STRIDED if name in a}
        if "mask" in a:
            inputs["mask"] = mx.broadcast_to(a["mask"], (*q.shape[:3], k.shape[2]))
            shown = visibility.visible_under_mask(self.options, a)
            seen = (
                visibility.seeing_queries(shown)
                if by_keys
                else visibility.seen_keys(shown, k.shape[1])
            )
            inputs["seen"] = mx.broadcast_to(seen, (*(q if by_keys else k).shape[:3], 1))
        if "statistics" in a:
            inputs["statistics"] = a["statistics"]
        elif "sinks" in a:
            inputs["sinks"] = mx.contiguous(a["sinks"])
        if part != whole:
            inputs = part.of(inputs, by_keys)
        if "segments" in a:
            ids, group = a["segments"], kernels.grouped_heads(self.signature, kernel)
            of_queries, of_keys = ids[:, -q.shape[2] :], ids
            if part != whole:
                of_queries, of_keys = of_queries[:, part.queries], ids[:, part.keys]
            sides = [(of_queries, group), (of_keys, 1)]
            of_rows, of_columns = reversed(sides) if by_keys else sides
            inputs |= self._with_summaries("row", *of_rows, self.rows(kernel))
            inputs |= self._with_summaries("column", *of_columns, self.config(kernel).block)
        return inputs

    def prepare(
        self,
        kernel: AnyPass,
        a: Named,
        part: Part,
        outputs: Outputs,
        inputs: Named,
        groups: int = 0,
        **more: int,
    ) -> Callable[[Named], Named]:
        """The launch, as a function of arrays like `inputs`. `more` has its own settings."""
        o, config = self.options, self.config(kernel)
        shift, splits = part.shift(Part.whole(a)), more.get("splits", 1)
        reach = {"before": o.before - shift, "after": o.after + shift, "lookback": o.lookback or 0}
        return prepare(
            self.context,
            kernels.tiled(self.signature, kernel, config, splits > 1 and kernel in kernels.FORWARD),
            inputs,
            outputs,
            linear_grid(groups or self.groups(kernel, a, part) * splits, config.simdgroups * SIMD),
            settings_of(**Scoring(o.scale, o.cap).settings() | reach | more),
        )

    def run(
        self,
        kernel: AnyPass,
        a: Named,
        part: Part,
        outputs: Outputs,
        own: Named | None = None,
        groups: int = 0,
        **more: int,
    ) -> Named:
        """`a` has the call's arrays, and `own` the kernel's further inputs."""
        inputs = self.inputs(kernel, a, part) | (own or {})
        return self.prepare(kernel, a, part, outputs, inputs, groups, **more)(inputs)
