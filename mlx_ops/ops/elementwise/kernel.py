"""Launches elementwise expressions, on the loop of `kernels/elementwise/map.h`."""

from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.elementwise.launch_configs import FILES, config_for, prefetch_bytes
from mlx_ops.runtime import launch
from mlx_ops.runtime.backends import KERNEL_FLOATS, Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.launch import Arrays, Launcher, Settings
from mlx_ops.runtime.passes import apply
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct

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


def _numbered(prefix: str, count: int) -> tuple[str, ...]:
    """The names of a kernel's arrays. A user's own, such as `x_shape`, might clash with MLX's."""
    return tuple(f"{prefix}{k}" for k in range(count))


def _kernel(
    backend: str, formula: Formula, dtype: mx.Dtype, packs: int, large_array: bool
) -> Kernel:
    inputs, outputs = (
        _numbered("in", len(formula.variables)),
        _numbered("out", len(formula.results)),
    )
    lines = [f"const Number {name} = in[{k}];" for k, name in enumerate(formula.variables)]
    lines += [formula.statements]
    lines += [f"out[{k}] = Number(\n{result}\n);" for k, result in enumerate(formula.results)]
    definition = struct(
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
            "PREFETCH_DISTANCE": prefetch_bytes(backend) // (dtype.size * len(inputs)),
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
    includes = ("elementwise/cuda_math.h",) * (backend == "cuda") + FILES
    return Kernel(formula.name, includes, definition, body, shapes=inputs[:1], strides=inputs)


class MapKernel:
    """A formula, for arrays of type `dtype` that have one shape and any layout.

    The expressions know each of `settings` as `args.NAME`.
    """

    def __init__(
        self, context: Context, formula: Formula, dtype: mx.Dtype, **settings: float
    ) -> None:
        threads, loads = config_for(context, dtype)
        packs = max(loads // len(formula.variables), 1)
        self._context, self._threads, self._dtype = context, threads, dtype
        self._settings = Settings(**settings) if settings else None
        self._formula, self._packs = formula, packs
        self._group_elements = threads * packs * 16 // dtype.size

    def _launcher(self, large_array: bool) -> Launcher:
        context, formula, dtype = self._context, self._formula, self._dtype
        return Launcher.of(
            context,
            _kernel(context.backend, formula, dtype, self._packs, large_array),
            dict.fromkeys(_numbered("in", len(formula.variables)), dtype),
            dict.fromkeys(_numbered("out", len(formula.results)), dtype),
            self._settings,
        )

    def __call__(self, arrays: Arrays) -> Arrays:
        """The formula's results, from an array for each of its variables."""
        shape, size, count = arrays[0].shape, arrays[0].size, len(self._formula.results)
        if size == 0:
            return [apply(mx.zeros_like, arrays[0]) for _ in range(count)]
        if not 0 < len(shape) <= _MAX_AXES:
            arrays = [a.reshape(-1, *shape[1 - _MAX_AXES :]) for a in arrays]
        launcher = cached(MapKernel._launcher, self, launch.needs_wide_offsets(size))
        grid = launch.linear_grid(-(-size // self._group_elements), self._threads)
        return launcher(arrays, [shape] * count, grid, self._settings)
