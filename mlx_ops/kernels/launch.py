"""Turns kernel text into MLX kernels: the one place that calls `mx.fast.*_kernel`."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple, cast

import mlx.core as mx

from mlx_ops.kernels.backends import Site

Arrays = list[mx.array]
Shape = tuple[int, ...]

MAX_RANK = 10  # of an array whose layout a CUDA kernel is given

# A grid counts threads in 32-bit ints, so threadgroups beyond this many wrap into a second axis.
_GRID_WIDTH = 1 << 20

TYPE_NAMES = {
    mx.float32: "float",
    mx.float16: "half",
    mx.bfloat16: "bfloat",
    mx.bool_: "bool",
    mx.int8: "int8_t",
    mx.int16: "int16_t",
    mx.int32: "int32_t",
    mx.int64: "int64_t",
    mx.uint8: "uint8_t",
    mx.uint16: "uint16_t",
    mx.uint32: "uint32_t",
    mx.uint64: "uint64_t",
}

_PLACE = """const ops::Place place = {
int64_t(threadgroup_position_in_grid.y) * threadgroups_per_grid.x + threadgroup_position_in_grid.x,
int(thread_position_in_threadgroup.x), int(thread_position_in_threadgroup.y),
int(threads_per_threadgroup.x), int(threads_per_threadgroup.y)};
"""


class Program(NamedTuple):
    """All that decides a kernel's source.

    The body gets `args`, a struct of every array (and `NAME_layout` for those `described`),
    and `place`, the thread's position.
    """

    name: str
    header: str
    body: str
    inputs: tuple[tuple[str, mx.Dtype], ...]
    outputs: tuple[tuple[str, mx.Dtype], ...]
    described: tuple[str, ...] = ()
    contiguous: bool = False  # have MLX copy any input that is not row-contiguous
    cuda_attributes: str = ""
    stash_bytes: int = 0  # of the threadgroup array `stash`; on CUDA it may pass the static limit


@cache
def text(name: str) -> str:
    """A file of `msl/`, less comments and padding: MLX copies the source at each call."""
    source = files(__package__).joinpath("msl").joinpath(name).read_text("ascii")
    lines = (re.sub(r"//.*", "", line).strip() for line in source.splitlines())
    return "".join(line + "\n" for line in lines if line)


def defines(values: Mapping[str, int | str]) -> str:
    """Preprocessor definitions. Cheaper for MLX to handle at each call than template arguments."""
    return "".join(
        f"#define {name} {value if isinstance(value, str) else int(value)}\n"
        for name, value in values.items()
    )


def typedefs(types: Mapping[str, str]) -> str:
    """Type names for our namespace."""
    lines = "".join(f"typedef {meaning} {name};\n" for name, meaning in types.items())
    return f"namespace ops {{\n{lines}}}\n"


def _bundle(program: Program) -> tuple[str, str]:
    """The declaration of `Args`, and the statement that fills it.

    It is a template because MLX chooses each input's address space by the array's size.
    """
    names = [name for name, _ in program.inputs + program.outputs]
    parameters = ", ".join(f"typename P{i}" for i in range(len(names)))
    members = [f"P{i} {name};" for i, name in enumerate(names)]
    members += [f"Layout {name}_layout;" for name in program.described]
    # MLX passes only what the body names, and each argument adds to the cost of a call.
    strides = "nullptr" if program.contiguous else "&NAME_strides[0]"
    layout = f"{{&NAME_shape[0], {strides}, NAME_ndim}}"
    values = names + [layout.replace("NAME", name) for name in program.described]
    types = ", ".join(f"decltype({name} + 0)" for name in names)
    return (
        f"namespace ops {{\ntemplate <{parameters}> struct Args {{ {' '.join(members)} }};\n}}\n",
        f"const ops::Args<{types}> args = {{{', '.join(values)}}};\n",
    )


@cache
def _build(backend: str, program: Program) -> Callable[..., Any]:
    declaration, statement = _bundle(program)
    header = text(f"{backend}.h") + text("layout.h") + declaration + program.header
    body = statement + _PLACE + program.body
    # Some MLX releases cache kernels by name alone.
    name = f"{program.name}_{hashlib.sha256(repr(program).encode()).hexdigest()[:12]}"
    create: Callable[..., Any] = mx.fast.metal_kernel
    if backend == "cuda":
        create = partial(mx.fast.cuda_kernel, shared_memory=program.stash_bytes)
        body = re.sub(
            r"threadgroup uint stash\[\w+\]", "extern __shared__ __align__(16) uint stash[]", body
        )
        # MLX writes the kernel's signature; a macro on its name slips the attributes in.
        symbol = f"custom_kernel_{name}"
        header += f"#define {symbol} {program.cuda_attributes} {symbol}\n"
        body = f"#undef {symbol}\n" + re.sub(r"(?m)^threadgroup ", "__shared__ ", body)
    kernel: Callable[..., Any] = create(
        name=name,
        input_names=[name for name, _ in program.inputs],
        output_names=[name for name, _ in program.outputs],
        source=body,
        header=header,
        ensure_row_contiguous=program.contiguous,
    )
    return kernel


def launcher(
    site: Site,
    program: Program,
    shapes: Sequence[Shape],
    groups: int,
    threads: tuple[int, int],
) -> Callable[[Arrays], Arrays]:
    """A function that runs `program` on its inputs, none of them 0-d.

    Args:
        site: Where to run.
        program: What to run. It must let threadgroups beyond `groups` do nothing.
        shapes: Those of the outputs.
        groups: How many threadgroups. With none, the outputs are empty and nothing is launched.
        threads: The width and height of a threadgroup.
    """
    dtypes, stream = [dtype for _, dtype in program.outputs], site.stream
    if groups == 0:
        return lambda _: [
            mx.zeros(s, t, stream=stream) for s, t in zip(shapes, dtypes, strict=True)
        ]
    down = -(-groups // _GRID_WIDTH)
    across = -(-groups // down)
    grid, threadgroup = (across * threads[0], down * threads[1], 1), (*threads, 1)
    kernel = _build(site.backend, program)

    def launch(inputs: Arrays) -> Arrays:
        outputs: Arrays = kernel(
            inputs=inputs,
            output_shapes=shapes,
            output_dtypes=dtypes,
            grid=grid,
            threadgroup=threadgroup,
            stream=stream,
        )
        return outputs

    return launch


def after(array: mx.array, others: Arrays) -> mx.array:
    """`array`, but evaluated only once `others` are."""
    return cast(mx.array, mx.depends(array, others))
