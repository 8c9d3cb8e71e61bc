"""Describes a kernel, and writes the few lines of source that bind it to its arrays."""

from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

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

# The name of each run-time setting, and whether it is a float. Any other is an int64.
Fields = tuple[tuple[str, bool], ...]

_PLACE = """const ops::Place place = {
int(thread_index_in_simdgroup), int(simdgroup_index_in_threadgroup),
int(threads_per_threadgroup.x), int(threads_per_threadgroup.y),
threadgroup_position_in_grid.x, threadgroup_position_in_grid.y, threadgroup_position_in_grid.z,
threadgroups_per_grid.x, threadgroups_per_grid.y};
"""


class Kernel(NamedTuple):
    """A kernel's text and compile-time choices. Its arrays are named when it is launched.

    `kernels/common/arguments.h` says what the body gets.

    Attributes:
        name: The start of the compiled kernel's name.
        includes: Files of `kernels/`.
        definitions: Text for the namespace `ops`, after those files.
        body: The statements. They may use `args`, `place` and the threadgroup array `memory`.
        shapes: The inputs whose shapes it reads.
        strides: The inputs whose strides it reads.
        optional: The arrays that a launch may leave out. They are then `Absent` in `args`.
        structs: Prefixes. The arrays and settings named `PREFIX_NAME` become `args.PREFIX.NAME`.
        contiguous: Whether MLX first copies any input that is not row-contiguous.
        memory_words: The size of `memory`, in 32-bit words.
        threads: The most threads in a threadgroup.
        resident_groups: How many threadgroups must fit a CUDA multiprocessor, which caps their
            registers. With 0 the compiler decides.
        zeroed: Whether its outputs start as zeros.
    """

    name: str
    includes: tuple[str, ...]
    definitions: str
    body: str
    shapes: tuple[str, ...] = ()
    strides: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    structs: tuple[str, ...] = ()
    contiguous: bool = False
    memory_words: int = 0
    threads: int = 0
    resident_groups: int = 0
    zeroed: bool = False


def struct(
    name: str, types: Mapping[str, str], constants: Mapping[str, int], more: str = ""
) -> str:
    """The text of a struct of compile-time choices."""
    typedefs = "".join(f"typedef {meaning} {alias};\n" for alias, meaning in types.items())
    values = ", ".join(f"{key} = {int(value)}" for key, value in constants.items())
    return f"struct {name} {{\n{typedefs}enum {{ {values} }};\n{more}}};\n"


def _members(kernel: Kernel, arrays: tuple[str, ...], settings: Fields) -> list[tuple[str, str]]:
    """The declaration and the value of each member of `Args`."""
    members = [(f"P{i} {name}", name) for i, name in enumerate(arrays)]
    members += [(f"Absent {name}", "{}") for name in kernel.optional if name not in arrays]
    for name in kernel.shapes:
        shape = f"Shape {name}_shape", f"{{&{name}_shape[0], {name}_ndim}}"
        members.append(shape if name in arrays else (f"Absent {name}_shape", "{}"))
    for name in kernel.strides:
        strides = f"constant const int64_t* {name}_strides", f"&{name}_strides[0]"
        members.append(strides if name in arrays else (f"Absent {name}_strides", "{}"))
    word = 0
    for name, is_float in settings:
        kind, read = ("float", "float_setting") if is_float else ("int64_t", "integer_setting")
        members.append((f"{kind} {name}", f"ops::{read}(settings + {word})"))
        word += 1 if is_float else 2
    return members


def _with_struct(members: list[tuple[str, str]], prefix: str) -> list[tuple[str, str]]:
    """The members, with those whose names have this prefix moved into a struct of that name."""
    inner = [(text, value) for text, value in members if f" {prefix}_" in text]
    declarations = " ".join(f"{text.replace(f' {prefix}_', ' ')};" for text, _ in inner)
    whole = (
        f"struct {prefix.title()} {{ {declarations} }} {prefix}",
        f"{{{', '.join(v for _, v in inner)}}}",
    )
    return [*(each for each in members if each not in inner), whole]


def header_and_body(kernel: Kernel, arrays: tuple[str, ...], settings: Fields) -> tuple[str, str]:
    """The source that follows a kernel's includes, for a launch with arrays of these names.

    `Args` is a template because MLX chooses each input's address space by the array's size. MLX
    passes only the shapes and strides that the body names.
    """
    members = _members(kernel, arrays, settings)
    for prefix in kernel.structs:
        members = _with_struct(members, prefix)
    parameters = ", ".join(f"typename P{i}" for i in range(len(arrays)))
    types = ", ".join(f"decltype({name} + 0)" for name in arrays)
    declarations = " ".join(f"{declaration};" for declaration, _ in members)
    return (
        f"namespace ops {{\ntemplate <{parameters}> struct Args {{ {declarations} }};\n"
        f"{kernel.definitions}}}\n",
        f"const ops::Args<{types}> args = {{{', '.join(value for _, value in members)}}};\n"
        f"{_PLACE}THREADGROUP_MEMORY(memory, {max(kernel.memory_words, 1)})\n{kernel.body}",
    )
