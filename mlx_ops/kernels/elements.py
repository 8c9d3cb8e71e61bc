"""Runs elementwise expressions on the loop of `msl/elements.h`."""

import math
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.kernels.backends import KERNEL_FLOATS, Site
from mlx_ops.kernels.launch import (
    MAX_RANK,
    TYPE_NAMES,
    Arrays,
    Program,
    Shape,
    defines,
    launcher,
    text,
    typedefs,
)
from mlx_ops.kernels.tuning import tuning_for

# MSL has no double, so 0.5 is a float there. CUDA must be told.
_UNSUFFIXED_FLOAT = re.compile(
    r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])"
)


class Formula(NamedTuple):
    """MSL expressions, one for each output, in variables that are elements of the inputs.

    The variables are floats, or of the arrays' own type `Stored` if that is not a float type;
    `Unsigned` is then a type in which their arithmetic wraps. `setting.a` and `setting.b`
    are run-time values.
    """

    name: str
    variables: tuple[str, ...]
    results: tuple[str, ...]
    statements: str = ""  # run before the expressions


def _apply(formula: Formula, setting: mx.Dtype | None) -> str:
    lines = [f"const Number {name} = in[{k}];" for k, name in enumerate(formula.variables)]
    lines += [formula.statements]
    lines += [f"out[{k}] = Number(\n{result}\n);" for k, result in enumerate(formula.results)]
    body = _UNSUFFIXED_FLOAT.sub(r"\1f", "\n".join(lines))
    return (
        f"namespace ops {{\nstruct Setting {{ {TYPE_NAMES[setting or mx.float32]} a, b; }};\n"
        "inline void apply(thread const Number* in, thread Number* out, Setting setting) {\n"
        f"{body}\n}}\n}}\n"
    )


def _chunks(backend: str, formula: Formula) -> int:
    return max(tuning_for(backend).map_chunks // len(formula.variables), 1)


@cache
def _program(backend: str, formula: Formula, dtype: mx.Dtype, setting: mx.Dtype | None) -> Program:
    inputs = [f"in{k}" for k in range(len(formula.variables))]
    outputs = [f"out{k}" for k in range(len(formula.results))]
    constants: dict[str, int | str] = {
        "WIDTH": 16 // dtype.size,
        "CHUNKS": _chunks(backend, formula),
        "INPUTS": len(inputs),
        "OUTPUTS": len(outputs),
        "EACH_INPUT(f)": " ".join(f"f({k}, {name})" for k, name in enumerate(inputs)),
        "EACH_OUTPUT(f)": " ".join(f"f({k}, {name})" for k, name in enumerate(outputs)),
        "SHAPE": "in0_layout",
        "SETTING": "{}" if setting is None else "{args.settings[0], args.settings[1]}",
    }
    types = {
        "Stored": TYPE_NAMES[dtype],
        "Number": "float" if dtype in KERNEL_FLOATS else TYPE_NAMES[dtype],
        "Unsigned": "uint64_t" if dtype.size == 8 else "uint32_t",
    }
    library = ["cuda_math.h"] * (backend == "cuda") + ["strided.h", "softcap.h", "functions.h"]
    header = defines(constants) + typedefs(types) + "".join(map(text, library))
    return Program(
        formula.name,
        header + _apply(formula, setting) + text("elements.h"),
        text("elements.metal"),
        tuple((name, dtype) for name in inputs) + ((("settings", setting),) if setting else ()),
        tuple((name, dtype) for name in outputs),
        described=tuple(inputs),
    )


@lru_cache(1024)
def _prepare(
    site: Site, formula: Formula, shape: Shape, dtype: mx.Dtype, setting: mx.Dtype | None
) -> Callable[[Arrays], Arrays]:
    table = tuning_for(site.backend)
    span = table.map_threads * _chunks(site.backend, formula) * 16 // dtype.size
    program = _program(site.backend, formula, dtype, setting)
    groups = -(-math.prod(shape) // span)
    return launcher(site, program, [shape] * len(formula.results), groups, (table.map_threads, 1))


def evaluate(
    site: Site, formula: Formula, arrays: Arrays, setting: mx.array | None = None
) -> Arrays:
    """Apply `formula` to arrays of one shape and dtype, in any layout.

    `setting` holds the two values that the formula knows as `setting.a` and `setting.b`.
    """
    shape, dtype = arrays[0].shape, arrays[0].dtype
    if not 0 < len(shape) <= MAX_RANK:
        arrays = [mx.reshape(a, (-1, *shape[-2:]), stream=site.stream) for a in arrays]
    if setting is None:
        return _prepare(site, formula, shape, dtype, None)(arrays)
    return _prepare(site, formula, shape, dtype, setting.dtype)([*arrays, setting])
