"""Flash attention: the launches of the forward and backward kernels."""

import math
from functools import cached_property, partial

import mlx.core as mx

from mlx_ops.ops.attention import kernels, visibility
from mlx_ops.ops.attention import launch_configs as configs
from mlx_ops.ops.attention.arguments import Options
from mlx_ops.ops.attention.launch_configs import Pass, Tiling
from mlx_ops.ops.attention.reference import definition
from mlx_ops.ops.scores import Scoring, sum_to
from mlx_ops.runtime import matrix
from mlx_ops.runtime.autodiff import Pullback, differentiable, one_by_one
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import (
    SIMD,
    Arrays,
    Function,
    Grid,
    Named,
    Outputs,
    Settings,
    launch,
    linear_grid,
    pieces,
)
from mlx_ops.runtime.matrix import MatrixUnits
from mlx_ops.runtime.program import TYPE_NAMES

_THREADS = 256  # in a threadgroup of the kernels that multiply no tiles
_STATISTICS_LANES = 8  # `LANES_PER_ROW` in statistics.h


def _settings(*values: tuple[str, float]) -> Settings:
    return Settings(**dict(values))


def _threads(count: int) -> Grid:
    """At least this many threads, for a kernel that multiplies no tiles."""
    return linear_grid(pieces(count, _THREADS), _THREADS)


def units_for(
    context: Context, dtypes: tuple[mx.Dtype, ...], sizes: tuple[int, int]
) -> MatrixUnits | None:
    """The matrix units for a call on arrays of these types and head sizes, if kernels serve it."""
    if not context.has_kernels() or mx.float64 in dtypes or max(sizes) > matrix.WIDTHS[-1]:
        return None
    return matrix.units_for(context.backend, dtypes[0])


class Flash:
    """The kernels for one kind of call, at any batch size and lengths.

    They write `(B, length, heads, features)`, and the results are transposed views of that.
    With `quantization`, the bits and group size, there is only the forward pass.
    """

    def __init__(
        self,
        context: Context,
        options: Options,
        units: MatrixUnits,
        dtypes: tuple[mx.Dtype, ...],
        sizes: tuple[int, int],
        group: int,
        quantization: tuple[int, int] | None = None,
    ) -> None:
        self._context, self._options, self._dtypes = context, options, dtypes
        types = {name: TYPE_NAMES[t] for name, t in zip(options.names, dtypes, strict=True)}
        self._signature = signature = kernels.Signature(
            units,
            dtypes[0],
            sizes,
            group,
            options.cap is not None,
            "sinks" in types,
            types.get("segments"),
            types.get("mask"),
            quantization,
        )
        # The kernels' scores are in base 2, unless a mask is added to them.
        self._to_natural = 1.0 if signature.additive else math.log(2)

    @cached_property
    def run(self) -> Function:
        """The op, with its derivative rules."""
        return self._with_rules(self._forward, saved=2)

    @cached_property
    def decode(self) -> Function:
        """The op for a single query. A gradient is unlikely there, so nothing is saved for one."""
        return self.with_forward(self.output)

    def output(self, arrays: Arrays) -> Arrays:
        """The output alone, with no rules."""
        return self._output_and_state(self._options.named(arrays), needs_state=False)[:1]

    def _with_rules(self, forward: Function, saved: int) -> Function:
        groups = self._options.gradient_groups(self._dtypes)
        rules = (self._gradients, self._mask_gradient)
        pullbacks = [Pullback(of, rule) for of, rule in zip(groups, rules, strict=False)]
        reference = partial(definition, self._options)
        stream = self._context.stream
        return differentiable(
            stream, forward, reference, pullbacks, saved=saved, batching=one_by_one
        )

    def with_forward(self, forward: Function) -> Function:
        """`forward`, with our backward pass. That first runs our forward pass for its state."""
        return self._with_rules(forward, saved=0)

    def _tiling(self, kernel: Pass) -> tuple[Tiling, int]:
        """A kernel's tiling, and the rows of its tile."""
        s = self._signature
        tiling = cached(configs.tiling_for, self._context, s.units, kernel, s.widths, s.dtype)
        return tiling, tiling.simdgroups * s.units.rows

    def _with_summaries(self, side: str, ids: mx.array, group: int, rows: int) -> Named:
        """`ids`, and a summary of every `rows` rows. Each id stands for `group` adjacent rows."""
        ids, count = mx.contiguous(ids), pieces(ids.shape[1] * group, rows)
        results = launch(
            self._context,
            kernels.summarize_segments(ids.dtype),
            {"ids": ids},
            {"summaries": ((len(ids), count, 3), ids.dtype)},
            _threads(len(ids) * count),
            cached(_settings, ("rows", rows), ("group", group)),
        )
        return {f"{side}_ids": ids, f"{side}_summaries": results["summaries"]}

    def _tiled(self, kernel: Pass, a: Named, outputs: Outputs, groups: int, **more: int) -> Named:
        """Launch one of the kernels that multiply tiles. `more` are its own settings."""
        o, (tiling, rows) = self._options, self._tiling(kernel)
        q, k = a["q"], a["k"]
        inputs = {name: a[name] for name in kernels.STRIDED if name in a}
        if "mask" in a:
            inputs["mask"] = mx.broadcast_to(a["mask"], (*q.shape[:3], k.shape[2]))
            shown = visibility.visible_under_mask(o, a)
            seen, columns = visibility.seen_keys(shown, k.shape[1]), k
            if kernel in configs.BY_KEYS:
                seen, columns = visibility.seeing_queries(shown), q
            inputs["seen"] = mx.broadcast_to(seen, (*columns.shape[:3], 1))
        if "statistics" in a:
            inputs["statistics"] = a["statistics"]
        elif "sinks" in a:
            inputs["sinks"] = mx.contiguous(a["sinks"])
        if "segments" in a:
            group = kernels.grouped_heads(self._signature, kernel)
            sides = [(a["segments"][:, -q.shape[2] :], group), (a["segments"], 1)]
            of_rows, of_columns = reversed(sides) if kernel in configs.BY_KEYS else sides
            inputs |= self._with_summaries("row", *of_rows, rows)
            inputs |= self._with_summaries("column", *of_columns, tiling.block)
        values = Scoring(o.scale, o.cap).settings() | {"before": o.before, "after": o.after} | more
        return launch(
            self._context,
            kernels.tiled(self._signature, kernel, tiling, more.get("splits", 1) > 1),
            inputs,
            outputs,
            linear_grid(groups, tiling.simdgroups * SIMD),
            cached(_settings, *values.items()),
        )

    def _groups(self, kernel: Pass, a: Named) -> int:
        """The number of tiles of rows, over all batches and KV heads."""
        batch, kv_heads, keys, _ = a["k"].shape
        rows = keys if kernel in configs.BY_KEYS else a["q"].shape[2] * self._signature.group
        return batch * kv_heads * pieces(rows, self._tiling(kernel)[1])

    def _output_and_state(self, a: Named, needs_state: bool = True) -> Arrays:
        """The output, and each query's max and sum as `(B, L, heads, 2)`."""
        s, o, (batch, heads, queries, _) = self._signature, self._options, a["q"].shape
        kernel: Pass = "quantized" if s.quantization else "forward"
        if queries * s.group <= configs.MOST_DECODE_ROWS:
            kernel = "quantized_decode" if s.quantization else "decode"
        groups, rows = self._groups(kernel, a), (batch, queries, heads)
        # With one query the two layouts are the same, which saves the host a transpose.
        shape = (batch, heads, 1, s.sizes[1]) if queries == 1 else (*rows, s.sizes[1])
        outputs = {"output": (shape, s.dtype), "state": ((*rows, 2), mx.float32)}
        seen = min(a["k"].shape[2], o.before + o.after + 1)
        tiling = self._tiling(kernel)[0]
        splits = configs.splits_for(self._context.backend, tiling, groups, queries * s.group, seen)
        if splits == 1:
            results = self._tiled(kernel, a, outputs, groups, splits=1)
        else:
            partials = {"output": ((splits, math.prod(rows), 2 + s.sizes[1]), mx.float32)}
            workspace = self._tiled(kernel, a, partials, groups * splits, splits=splits)["output"]
            results = launch(
                self._context,
                kernels.merge_splits(s.units.header, s.additive),
                {"workspace": workspace},
                outputs if needs_state else {"output": outputs["output"]},
                _threads(math.prod(shape)),
            )
        output, *state = results.values()
        return [output if queries == 1 else output.swapaxes(1, 2), *state]

    def _forward(self, arrays: Arrays) -> Arrays:
        output, state = self._output_and_state(self._options.named(arrays))
        if not self._options.logsumexp:
            return [output, output, state]
        logsumexp = state[..., 0] * self._to_natural + mx.log(state[..., 1])
        return [output, logsumexp.swapaxes(1, 2), output, state]

    def _backward_inputs(self, arrays: Arrays, cotangents: Arrays, saved: Arrays) -> Named:
        s, a = self._signature, self._options.named(arrays)
        output, state = saved or self._output_and_state(a)
        inputs = {"output": output, "cotangent": cotangents[0], "state": state}
        if self._options.logsumexp:
            inputs["logsumexp_cotangent"] = mx.contiguous(cotangents[1].swapaxes(1, 2))
        statistics = launch(
            self._context,
            kernels.statistics(s.dtype, s.sizes[1]),
            inputs,
            {"statistics": ((*state.shape[:3], 4), mx.float32)},
            _threads(state.size // 2 * _STATISTICS_LANES),
        )
        return a | {"cotangent": cotangents[0]} | statistics

    def _gradients(self, arrays: Arrays, cotangents: Arrays, saved: Arrays) -> Arrays:
        """The gradients of q, k, v and any sinks."""
        a = self._backward_inputs(arrays, cotangents, saved)
        launches: dict[Pass, str] = {"queries": "q", "keys_and_values": "kv"}
        if sum(self._signature.widths) > configs.MOST_JOINT_COLUMNS:
            launches = {"queries": "q", "keys": "k", "values": "v"}
        found = []
        for kernel, names in launches.items():
            outputs = {}
            for name in names:
                batch, heads, length, size = a[name].shape
                outputs[f"d{name}"] = (batch, length, heads, size), self._signature.dtype
            gradients = self._tiled(kernel, a, outputs, self._groups(kernel, a))
            found += [gradient.swapaxes(1, 2) for gradient in gradients.values()]
        if "sinks" in a:
            row_max, normalizer, delta = (a["statistics"][..., i] for i in range(3))
            sinks = a["sinks"].astype(mx.float32) * (1 / self._to_natural)
            weights = mx.exp((sinks - row_max) * self._to_natural) * normalizer
            found.append(-mx.sum(weights * delta, (0, 1)).astype(a["sinks"].dtype))
        return found

    def _mask_gradient(self, arrays: Arrays, cotangents: Arrays, saved: Arrays) -> Arrays:
        a = self._backward_inputs(arrays, cotangents, saved)
        mask, (tiling, tile_rows) = a["mask"], self._tiling("mask")
        batch, heads, rows, columns = mask.shape
        shape = (batch, heads, rows if rows > 1 else tile_rows, columns)
        shape = (*shape[:3], columns if columns > 1 else tiling.block)
        results = self._tiled(
            "mask",
            a,
            {"dmask": (shape, mask.dtype if shape == mask.shape else mx.float32)},
            batch * heads * pieces(rows, tile_rows) * pieces(columns, tiling.block),
            one_batch=batch == 1,
            one_head=heads == 1,
            one_row=rows == 1,
            one_column=columns == 1,
        )
        return [sum_to(results["dmask"], mask)]
