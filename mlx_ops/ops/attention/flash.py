"""Flash attention: the launches of the forward and backward kernels."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import mlx.core as mx

from mlx_ops.ops.attention import kernels
from mlx_ops.ops.attention.arguments import Named, Options
from mlx_ops.ops.attention.reference import definition
from mlx_ops.ops.scores import sum_to
from mlx_ops.runtime import attention_tuning as tuning
from mlx_ops.runtime import launch, matrix, tuned
from mlx_ops.runtime.attention_tuning import Kernel
from mlx_ops.runtime.autodiff import Pullback, differentiable, one_by_one
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import SIMD, TYPE_NAMES, Arrays, Function, Program, Settings, Shape
from mlx_ops.runtime.matrix import MatrixUnits
from mlx_ops.runtime.row_program import Scoring

Outputs = Sequence[tuple[Shape, mx.Dtype]]

_THREADS = 256  # in a threadgroup of the kernels that multiply no tiles
_STATISTICS_LANES = 8  # `LANES_PER_ROW`


def _pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def _settings(*values: tuple[str, float]) -> Settings:
    return Settings(**dict(values))


def _tiling(
    context: Context, units: MatrixUnits, kernel: Kernel, widths: tuple[int, int], itemsize: int
) -> tuning.Tiling:
    chosen = tuned.family(context, f"attention {kernel}", itemsize).get(tuned.width_class(*widths))
    return tuning.Tiling(**chosen) if chosen else tuning.tiling_for(units, kernel, widths, itemsize)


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
        """The same for few queries. A gradient is unlikely there, so nothing is saved for one."""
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
        """Our backward pass behind another forward pass, which saves nothing for it."""
        return self._with_rules(forward, saved=0)

    def _launch(
        self,
        program: tuple[Callable[..., Program], tuple[Any, ...]],
        inputs: Arrays,
        outputs: Outputs,
        groups: int,
        threads: int = _THREADS,
    ) -> Arrays:
        dtypes = [dtype for _, dtype in outputs]
        types = (*[array.dtype for array in inputs], *dtypes)
        return launch.kernel(self._context.backend, kernels.typed, *program, types)(
            inputs=inputs,
            output_shapes=[shape for shape, _ in outputs],
            output_dtypes=dtypes,
            grid=launch.linear_grid(groups, threads),
            threadgroup=(threads, 1, 1),
            stream=self._context.stream,
        )

    def _tiling(self, kernel: Kernel) -> tuple[tuning.Tiling, int]:
        """A kernel's tiling, and the rows of its tile."""
        s = self._signature
        tiling = cached(_tiling, self._context, s.units, kernel, s.widths, s.dtype.size)
        return tiling, tiling.simdgroups * s.units.rows

    def _with_summaries(self, ids: mx.array, group: int, rows: int) -> Arrays:
        """`ids`, and a summary of each `rows` rows, where `group` rows in turn share an id."""
        ids, count = mx.contiguous(ids), _pieces(ids.shape[1] * group, rows)
        settings = cached(_settings, ("rows", rows), ("group", group))
        program = kernels.summarize_segments, (self._signature.ids, settings.fields)
        outputs = [((len(ids), count, 3), ids.dtype)]
        groups = _pieces(len(ids) * count, _THREADS)
        return [ids, *self._launch(program, [ids, settings.array], outputs, groups)]

    def _tiled(
        self, kernel: Kernel, a: Named, outputs: Outputs, groups: int, **more: int
    ) -> Arrays:
        """Launch one of the kernels that multiply tiles. `more` are its own settings."""
        o, (tiling, rows) = self._options, self._tiling(kernel)
        q, k = a["q"], a["k"]
        strided = ("q", "k", "v", *kernels.SCALES_AND_BIASES, "cotangent")
        inputs = [a[name] for name in strided if name in a]
        if "mask" in a:
            inputs.append(mx.broadcast_to(a["mask"], (*q.shape[:3], k.shape[2])))
        if "statistics" in a:
            inputs.append(a["statistics"])
        elif "sinks" in a:
            inputs.append(mx.contiguous(a["sinks"]))
        if "segments" in a:
            group = kernels.grouped_heads(self._signature, kernel)
            sides = [(a["segments"][:, -q.shape[2] :], group), (a["segments"], 1)]
            of_rows, of_columns = reversed(sides) if kernel in tuning.BY_KEYS else sides
            inputs += self._with_summaries(*of_rows, rows)
            inputs += self._with_summaries(*of_columns, tiling.block)
        scoring = Scoring(o.scale, o.cap).settings()
        values = scoring | {"before": o.before, "after": o.after} | more
        settings = cached(_settings, *values.items())
        split = more.get("splits", 1) > 1
        program = kernels.tiled, (self._signature, kernel, tiling, settings.fields, split)
        inputs.append(settings.array)
        return self._launch(program, inputs, outputs, groups, tiling.simdgroups * SIMD)

    def _groups(self, kernel: Kernel, a: Named) -> int:
        """The number of tiles of rows, over all batches and KV heads."""
        batch, kv_heads, keys, _ = a["k"].shape
        rows = keys if kernel in tuning.BY_KEYS else a["q"].shape[2] * self._signature.group
        return batch * kv_heads * _pieces(rows, self._tiling(kernel)[1])

    def _output_and_state(self, a: Named, needs_state: bool = True) -> Arrays:
        """The output, and each query's max and sum as `(B, L, heads, 2)`."""
        s, o, (batch, heads, queries, _) = self._signature, self._options, a["q"].shape
        kernel: Kernel = "quantized" if s.quantization else "forward"
        if queries * s.group <= tuning.MOST_DECODE_ROWS:
            kernel = "quantized_decode" if s.quantization else "decode"
        groups = self._groups(kernel, a)
        rows = (batch, queries, heads)
        outputs = [((*rows, s.sizes[1]), s.dtype), ((*rows, 2), mx.float32)]
        seen = min(a["k"].shape[2], o.before + o.after + 1)
        splits = tuning.splits_for(self._tiling(kernel)[0], groups, queries * s.group, seen)
        if queries == 1:  # The two layouts are then one, which saves the host a transpose.
            outputs[0] = ((batch, heads, 1, s.sizes[1]), s.dtype)
        if splits == 1:
            output, *state = self._tiled(kernel, a, outputs, groups, splits=1)
        else:
            workspace = [((splits, math.prod(rows), 2 + s.sizes[1]), mx.float32)]
            output, *state = self._launch(
                (kernels.merge_splits, (s.units.header, s.additive, needs_state)),
                self._tiled(kernel, a, workspace, groups * splits, splits=splits),
                outputs[: 1 + needs_state],
                _pieces(math.prod(outputs[0][0]), _THREADS),
            )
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
        to_logsumexp = [mx.contiguous(c.swapaxes(1, 2)) for c in cotangents[1:]]
        (statistics,) = self._launch(
            (kernels.statistics, (s.dtype, s.sizes[1], self._options.logsumexp)),
            [output, cotangents[0], state, *to_logsumexp],
            [((*state.shape[:3], 4), mx.float32)],
            _pieces(state.size // 2 * _STATISTICS_LANES, _THREADS),
        )
        return a | {"cotangent": cotangents[0], "statistics": statistics}

    def _gradients(self, arrays: Arrays, cotangents: Arrays, saved: Arrays) -> Arrays:
        """Those of q, k, v and any sinks."""
        a = self._backward_inputs(arrays, cotangents, saved)
        launches: dict[Kernel, str] = {"queries": "q", "keys_and_values": "kv"}
        if sum(self._signature.widths) > tuning.MOST_JOINT_COLUMNS:
            launches = {"queries": "q", "keys": "k", "values": "v"}
        found = []
        for kernel, names in launches.items():
            shapes = [a[name].shape for name in names]
            outputs = [((b, n, h, d), self._signature.dtype) for b, h, n, d in shapes]
            found += self._tiled(kernel, a, outputs, self._groups(kernel, a))
        found = [gradient.swapaxes(1, 2) for gradient in found]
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
        (gradient,) = self._tiled(
            "mask",
            a,
            [(shape, mask.dtype if shape == mask.shape else mx.float32)],
            batch * heads * _pieces(rows, tile_rows) * _pieces(columns, tiling.block),
            one_batch=batch == 1,
            one_head=heads == 1,
            one_row=rows == 1,
            one_column=columns == 1,
        )
        return [sum_to(gradient, mask)]
