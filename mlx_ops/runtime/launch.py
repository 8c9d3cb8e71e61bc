"""Turns kernel text into MLX kernels. This is the one place that calls `mx.fast.*_kernel`."""

import hashlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, cast

import mlx.core as mx

from mlx_ops.runtime import source

Arrays = list[mx.array]
Function = Callable[[Arrays], Arrays]
Shape = tuple[int, ...]
Grid = tuple[int, int, int]

SIMD = 32  # lanes in a simdgroup
MAX_RANK = 10  # of an array whose shape a CUDA kernel is given

# Below this many elements, an offset plus any step of a kernel fits in 32 bits.
LARGE_ARRAY = 1 << 30

# A grid counts threads in 32-bit ints, so threadgroups beyond this many wrap into the next axis.
GRID_WIDTH = 1 << 20
GRID_HEIGHT = 1 << 15  # CUDA allows fewer along y and z.

# On CUDA, MLX keeps arrays of up to 8 bytes in memory that is slow for a GPU to read. An array that
# every thread reads is padded to this many 32-bit words.
SMALLEST_WORDS = 4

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
int(thread_index_in_simdgroup), int(simdgroup_index_in_threadgroup),
int(threads_per_threadgroup.x), int(threads_per_threadgroup.y),
threadgroup_position_in_grid.x, threadgroup_position_in_grid.y, threadgroup_position_in_grid.z,
threadgroups_per_grid.x, threadgroups_per_grid.y};
"""


class Settings:
    """Run-time values, which a kernel reads as `args.NAME`. New values compile nothing.

    Attributes:
        fields: The name of each, and whether it is a float. Any other is an int64.
        array: The values, packed, to be passed after the kernel's other inputs.
    """

    def __init__(self, **values: float) -> None:
        self.fields = tuple((name, isinstance(value, float)) for name, value in values.items())
        packed = b"".join(
            bytes(array("f", [value]) if isinstance(value, float) else array("Q", [value % 2**64]))
            for value in values.values()
        )
        words = list(array("I", packed))
        self.array = mx.array(words + [0] * (SMALLEST_WORDS - len(words)), mx.uint32)


class Program(NamedTuple):
    """All that decides a kernel's source. `kernels/common/arguments.h` says what the body gets.

    A kernel serves one set of array types. On CUDA, MLX keeps the output types of its first call.

    Attributes:
        name: The start of the kernel's name.
        includes: Files of `kernels/`.
        definitions: Text for the namespace `ops`, after those files.
        body: The statements. They may use `args`, `place` and the threadgroup array `memory`.
        inputs: The names of the input arrays.
        outputs: The names of the output arrays.
        shapes: The inputs whose shapes it reads.
        strides: The inputs whose strides it reads.
        absent: Members of `args` that stand for nothing in this kernel.
        settings: `Settings.fields`, if it has any.
        contiguous: Whether MLX first copies any input that is not row-contiguous.
        memory_words: The size of `memory`.
        threads: The most threads in a threadgroup.
        resident_groups: How many threadgroups must fit a CUDA multiprocessor, which caps their
            registers. With 0 the compiler decides.
    """

    name: str
    includes: tuple[str, ...]
    definitions: str
    body: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    shapes: tuple[str, ...] = ()
    strides: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    settings: tuple[tuple[str, bool], ...] = ()
    contiguous: bool = False
    memory_words: int = 0
    threads: int = 0
    resident_groups: int = 0


def struct(
    name: str, types: Mapping[str, str], constants: Mapping[str, int], more: str = ""
) -> str:
    """The text of a struct of compile-time choices."""
    typedefs = "".join(f"typedef {meaning} {alias};\n" for alias, meaning in types.items())
    values = ", ".join(f"{key} = {int(value)}" for key, value in constants.items())
    return f"struct {name} {{\n{typedefs}enum {{ {values} }};\n{more}}};\n"


def _arguments(program: Program) -> tuple[str, str]:
    """The declaration of `Args`, and the statement that fills it.

    It is a template because MLX chooses each input's address space by the array's size. MLX passes
    only the shapes and strides that the body names.
    """
    arrays = program.inputs + program.outputs
    members = [(f"P{i} {name}", name) for i, name in enumerate(arrays)]
    members += [(f"Shape {n}_shape", f"{{&{n}_shape[0], {n}_ndim}}") for n in program.shapes]
    members += [
        (f"constant const int64_t* {n}_strides", f"&{n}_strides[0]") for n in program.strides
    ]
    word = 0
    for name, is_float in program.settings:
        kind, read = ("float", "float_setting") if is_float else ("int64_t", "integer_setting")
        members.append((f"{kind} {name}", f"ops::{read}(settings + {word})"))
        word += 1 if is_float else 2
    members += [(f"Absent {name}", "{}") for name in program.absent]
    parameters = ", ".join(f"typename P{i}" for i in range(len(arrays)))
    types = ", ".join(f"decltype({name} + 0)" for name in arrays)
    return (
        f"template <{parameters}> struct Args {{ {' '.join(f'{m};' for m, _ in members)} }};\n",
        f"const ops::Args<{types}> args = {{{', '.join(value for _, value in members)}}};\n",
    )


def build(backend: str, program: Program) -> Callable[..., Arrays]:
    """MLX's kernel for `program`. It is compiled when it first runs."""
    declaration, statement = _arguments(program)
    files = (f"{backend}.h", "common/arguments.h", *program.includes)
    text = source.expanded(files)
    header = f"namespace ops {{\n{declaration}{program.definitions}}}\n"
    memory = f"THREADGROUP_MEMORY(memory, {max(program.memory_words, 1)})\n"
    body = statement + _PLACE + memory + program.body
    # Some MLX releases cache kernels by name alone.
    name = f"{program.name}_{hashlib.sha256(f'{text}{program}'.encode()).hexdigest()[:12]}"

    create: Callable[..., Any] = mx.fast.metal_kernel
    if backend == "cuda":
        create = partial(mx.fast.cuda_kernel, shared_memory=4 * program.memory_words)
        text = source.include_lines(files)
        if program.resident_groups:  # MLX writes the kernel's signature, so the bounds ride on it.
            bounds = f"__launch_bounds__({program.threads}, {program.resident_groups})"
            header += f"#undef __global__\n#define __global__ __attribute__((global)) {bounds}\n"
    made: Callable[..., Arrays] = create(
        name=name,
        input_names=[*program.inputs, *["settings"] * bool(program.settings)],
        output_names=list(program.outputs),
        source=body,
        header=text + header,
        ensure_row_contiguous=program.contiguous,
    )
    return made


@cache
def kernel(backend: str, describe: Callable[..., Program], *key: Any) -> Callable[..., Arrays]:
    """The cache of kernels: MLX's kernel for the program `describe(*key)`. No input may be 0-d."""
    return build(backend, describe(*key))


def linear_grid(groups: int, width: int, height: int = 1) -> Grid:
    """A grid of at least `groups` threadgroups of this shape, for `Place.group()`."""
    if groups <= GRID_WIDTH:
        return groups * width, height, 1
    down = -(-groups // GRID_WIDTH)
    return -(-groups // down) * width, down * height, 1


def split_grid(rows: int, splits: int, threads: int) -> Grid:
    """A grid of `splits` threadgroups for each of at least `rows`, for `Place.split_group()`."""
    deep = -(-rows // GRID_HEIGHT)
    return splits * threads, -(-rows // deep), deep


def after(value: mx.array, others: Sequence[mx.array]) -> mx.array:
    """`value`, but evaluated only once `others` are."""
    return cast(mx.array, mx.depends(value, others))
