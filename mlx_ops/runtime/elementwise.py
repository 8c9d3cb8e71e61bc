"""Launches elementwise expressions, on the loop of `kernels/elementwise/map.h`."""

from typing import NamedTuple

import mlx.core as mx

from mlx_ops.runtime import launch, tuned
from mlx_ops.runtime.backends import KERNEL_FLOATS, Context
from mlx_ops.runtime.launch import TYPE_NAMES, Arrays, Program, Settings
from mlx_ops.runtime.tuning import tuning_for

_MAX_AXES = 4  # `Layout::AXES`


class Formula(NamedTuple):
    """MSL expressions, one for each output, in variables that are elements of the inputs.

    The variables are floats, or of the arrays' own type `Stored` if that is not a float type.
    `Unsigned` is then a type in which their arithmetic wraps. `TO_HALF` says whether the results
    will be rounded to a half type.
    """

    name: str
    variables: tuple[str, ...]
    results: tuple[str, ...]
    statements: str = ""  # run before the expressions


def _program(
    backend: str,
    formula: Formula,
    dtype: mx.Dtype,
    settings: tuple[tuple[str, bool], ...],
    packs: int,
    prefetch: int,
    large_array: bool,
) -> Program:
    inputs = tuple(f"in{k}" for k in range(len(formula.variables)))
    outputs = tuple(f"out{k}" for k in range(len(formula.results)))
    lines = [f"const Number {name} = in[{k}];" for k, name in enumerate(formula.variables)]
    lines += [formula.statements]
    lines += [f"out[{k}] = Number(\n{result}\n);" for k, result in enumerate(formula.results)]
    definition = launch.struct(
        "Map",
        {
            "Stored": TYPE_NAMES[dtype],
            "Number": "float" if dtype in KERNEL_FLOATS else TYPE_NAMES[dtype],
            "Unsigned": "uint64_t" if dtype.size == 8 else "uint32_t",
            "Offset": "int64_t" if large_array else "int",
        },
        {
            "WIDTH": 16 // dtype.size,
            "PACKS": packs,
            "PREFETCH_DISTANCE": prefetch // (dtype.size * len(inputs)),
            "TO_HALF": dtype.size == 2,
        },
        "template <typename A> static inline void apply(\n"
        "thread const A& args, thread const Number* in, thread Number* out) {\n"
        + "\n".join(lines)
        + "\n}\n",
    )
    strided = ", ".join(f"{{args.{name}, args.{name}_strides}}" for name in inputs)
    body = (
        f"const ops::MapInput<decltype(args.in0)> inputs[] = {{{strided}}};\n"
        f"const decltype(args.out0) outputs[] = {{{', '.join(outputs)}}};\n"
        "ops::map_elements<ops::Map>(args, place, args.in0_shape, inputs, outputs);\n"
    )
    files = ["cuda_math.h"] * (backend == "cuda") + ["activations.h", "map.h"]
    includes = tuple(f"elementwise/{file}" for file in files)
    return Program(
        formula.name, includes, definition, body, inputs, outputs, inputs[:1], inputs, (), settings
    )


class MapKernel:
    """A formula, for arrays of type `dtype` that have one shape and any layout.

    The expressions know each of `settings` as `args.NAME`.
    """

    def __init__(
        self, context: Context, formula: Formula, dtype: mx.Dtype, **settings: float
    ) -> None:
        table, packed = tuning_for(context.backend), Settings(**settings)
        default = table.map_threads, table.map_packs
        threads, loads = tuned.family(context, "maps", dtype.size).get("any", default)
        packs = max(loads // len(formula.variables), 1)
        self._context, self._threads = context, threads
        self._settings = [packed.array] if settings else []
        self._dtypes = [dtype] * len(formula.results)
        self._group_elements = threads * packs * 16 // dtype.size
        self._key = (context.backend, formula, dtype, packed.fields, packs, table.map_prefetch)

    def __call__(self, arrays: Arrays) -> Arrays:
        shape, size, stream = arrays[0].shape, arrays[0].size, self._context.stream
        if size == 0:
            return [mx.zeros(shape, dtype, stream=stream) for dtype in self._dtypes]
        if not 0 < len(shape) <= _MAX_AXES:
            arrays = [mx.reshape(a, (-1, *shape[1 - _MAX_AXES :]), stream=stream) for a in arrays]
        large = size >= launch.LARGE_ARRAY
        return launch.kernel(self._context.backend, _program, *self._key, large)(
            inputs=arrays + self._settings,
            output_shapes=[shape] * len(self._dtypes),
            output_dtypes=self._dtypes,
            grid=launch.linear_grid(-(-size // self._group_elements), self._threads),
            threadgroup=(self._threads, 1, 1),
            stream=stream,
        )
