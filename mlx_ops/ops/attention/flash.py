"""Flash attention: the launches of the forward and backward kernels."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import mlx.core as mx

from mlx_ops.ops.attention import kernels, parts, reference, sliced_gradients, slicing
from mlx_ops.ops.attention import launch_configs as configs
from mlx_ops.ops.attention.arguments import Options
from mlx_ops.ops.attention.kernels import AnyPass
from mlx_ops.ops.attention.launch_configs import Pass
from mlx_ops.ops.attention.launches import Launches, threads
from mlx_ops.ops.attention.parts import Part
from mlx_ops.ops.scores import sum_to
from mlx_ops.runtime import matrix
from mlx_ops.runtime.autodiff import Pullback, differentiable, one_by_one, pull_back
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import (
    Arrays,
    Function,
    Named,
    ceil_div,
    launch,
    prepare,
)
from mlx_ops.runtime.matrix import MatrixUnits
from mlx_ops.runtime.program import TYPE_NAMES

_GRADIENTS: dict[Pass, str] = {"queries": "q", "keys_and_values": "kv", "keys": "k", "values": "v"}


def _joined(results: list[Arrays]) -> Arrays:
    """The results of a call, from those of its parts."""
    if len(results) == 1:
        return results[0]
    return [mx.concatenate([*each], 1) for each in zip(*results, strict=True)]


def units_for(
    context: Context, dtypes: tuple[mx.Dtype, ...], sizes: tuple[int, int]
) -> MatrixUnits | None:
    """The matrix units for a call on arrays of these types and head sizes, if kernels serve it."""
    if not context.has_kernels() or mx.float64 in dtypes or not slicing.has_kernels(*sizes):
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
            options.lookback is not None,
            types.get("mask"),
            quantization,
        )
        self._launches = Launches(context, options, signature)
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
        whole = partial(reference.definition, self._options)
        stream = self._context.stream
        return differentiable(stream, forward, whole, pullbacks, saved=saved, batching=one_by_one)

    def with_forward(self, forward: Function) -> Function:
        """`forward`, with our backward pass. That first runs our forward pass for its state."""
        return self._with_rules(forward, saved=0)

    def _forward_kernel(self, queries: int) -> AnyPass:
        s = self._signature
        few = queries * s.group <= configs.MAX_DECODE_ROWS
        if not cached(configs.takes_whole_heads, s.units, ("forward",), s.sizes, s.dtype.size):
            return slicing.FORWARD[few]
        return configs.FORWARD[2 * bool(s.quantization) + few]

    def _forward_of(
        self, a: Named, inputs: Named, part: Part, needs_state: bool
    ) -> Callable[[Named], Arrays]:
        """Gives a part's output and any state as `(B, L, heads, ...)`, from such `inputs`."""
        s, o, (batch, heads, length, _) = self._signature, self._options, a["q"].shape
        launches, (queries, keys) = self._launches, part.lengths
        kernel, rows = self._forward_kernel(length), (batch, queries, heads)
        # With one query the two layouts are the same, which saves the host a transpose.
        shape = (batch, heads, 1, s.sizes[1]) if length == 1 else (*rows, s.sizes[1])
        outputs = {"output": (shape, s.dtype), "state": ((*rows, 2), mx.float32)}
        groups, seen = launches.groups(kernel, a, part), min(keys, o.before + o.after + 1)
        splits = configs.splits_for(
            self._context.backend, launches.config(kernel), groups, queries * s.group, seen
        )
        if splits == 1:
            attend = launches.prepare(kernel, a, part, outputs, inputs, groups, splits=1)
            return lambda arrays: [*attend(arrays).values()]
        partials = {"output": ((splits, math.prod(rows), 2 + s.sizes[1]), mx.float32)}
        attend = launches.prepare(kernel, a, part, partials, inputs, groups * splits, splits=splits)
        merge = prepare(
            self._context,
            kernels.merge_splits(s.units.header, s.additive),
            {"workspace": mx.array(0.0)},
            outputs if needs_state else {"output": outputs["output"]},
            threads(math.prod(shape)),
        )
        return lambda arrays: [*merge({"workspace": attend(arrays)["output"]}).values()]

    def _part_of_forward(self, a: Named, part: Part, needs_state: bool) -> Arrays:
        inputs = self._launches.inputs(self._forward_kernel(a["q"].shape[2]), a, part)
        return self._forward_of(a, inputs, part, needs_state)(inputs)

    def decode_step(self, a: Named) -> Callable[[Named], Arrays]:
        """`output`, for arrays of these very shapes: one query, and no mask, sinks or segments."""
        return self._forward_of(a, a, Part.whole(a), needs_state=False)

    def _parts(self, a: Named, by_keys: bool = False) -> list[Part]:
        """The whole call or, if a launch of that might take too long, its parts."""
        whole, most = Part.whole(a), self._launches.max_scores(a)
        (queries, keys), reach = whole.lengths, self._options.before + self._options.after + 1
        if queries * min(keys, reach) <= most:
            return [whole]
        if by_keys:
            return parts.by_keys(whole, most, configs.PART_STEP)
        return [*parts.by_queries(self._options, whole, most, configs.PART_STEP)]

    def _output_and_state(self, a: Named, needs_state: bool = True) -> Arrays:
        """The output, and each query's max and sum as `(B, L, heads, 2)`."""
        each = self._parts(a)
        output, *state = _joined(
            [self._part_of_forward(a, part, needs_state or len(each) > 1) for part in each]
        )
        return [output if a["q"].shape[2] == 1 else output.swapaxes(1, 2), *state]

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
        lanes = configs.statistics_lanes(s.sizes[1] * s.dtype.size)
        statistics = launch(
            self._context,
            kernels.statistics(s.dtype, s.sizes[1], lanes),
            inputs,
            {"statistics": ((*state.shape[:3], 4), mx.float32)},
            threads(state.size // 2 * lanes),
        )
        return a | {"cotangent": cotangents[0]} | statistics

    def _input_gradients(self, a: Named) -> Arrays:
        """Those of q, k and v, as `(B, length, heads, features)`."""
        s, found = self._signature, []
        if not (passes := cached(configs.backward_passes, s.units, s.sizes, s.dtype.size)):
            return sliced_gradients.gradients(self._launches, a)
        for kernel in passes:
            by_keys, results = kernel in configs.BY_KEYS, []
            for part in self._parts(a, by_keys):
                outputs = {
                    f"d{name}": ((len(x), part.lengths[by_keys], x.shape[1], x.shape[3]), s.dtype)
                    for name, x in ((name, a[name]) for name in _GRADIENTS[kernel])
                }
                results.append([*self._launches.run(kernel, a, part, outputs).values()])
            found += _joined(results)
        return found

    def _gradients(self, arrays: Arrays, cotangents: Arrays, saved: Arrays) -> Arrays:
        """The gradients of q, k, v and any sinks."""
        a = self._backward_inputs(arrays, cotangents, saved)
        found = [gradient.swapaxes(1, 2) for gradient in self._input_gradients(a)]
        if "sinks" in a:
            row_max, normalizer, delta = (a["statistics"][..., i] for i in range(3))
            sinks = a["sinks"].astype(mx.float32) * (1 / self._to_natural)
            weights = mx.exp((sinks - row_max) * self._to_natural) * normalizer
            found.append(-mx.sum(weights * delta, (0, 1)).astype(a["sinks"].dtype))
        return found

    def _mask_gradient(self, arrays: Arrays, cotangents: Arrays, saved: Arrays) -> Arrays:
        s = self._signature
        if not cached(configs.takes_whole_heads, s.units, ("mask",), s.sizes, s.dtype.size):
            in_blocks = partial(reference.in_blocks, self._context, self._options)
            return pull_back(in_blocks, arrays, cotangents, [len(arrays) - 1])
        a = self._backward_inputs(arrays, cotangents, saved)
        mask = a["mask"]
        tiling, tile_rows = self._launches.config("mask"), self._launches.rows("mask")
        batch, heads, rows, columns = mask.shape
        shape = (batch, heads, rows if rows > 1 else tile_rows, columns)
        shape = (*shape[:3], columns if columns > 1 else tiling.block)
        results = self._launches.run(
            "mask",
            a,
            Part.whole(a),
            {"dmask": (shape, mask.dtype if shape == mask.shape else mx.float32)},
            groups=batch * heads * ceil_div(rows, tile_rows) * ceil_div(columns, tiling.block),
            one_batch=batch == 1,
            one_head=heads == 1,
            one_row=rows == 1,
            one_column=columns == 1,
        )
        return [sum_to(results["dmask"], mask)]
