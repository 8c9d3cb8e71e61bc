"""Compiles a generated MSL kernel for the host, and rejects what Metal's compiler would."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import mlx.core as mx

HERE = Path(__file__).parent
MAX_BUFFERS = 31

_SANITIZE = "-fsanitize=address,undefined"
_LANGUAGE = [
    *("-cl-std=clc++2021", "-cl-no-stdinc", "-nostdinc", "-march=native", "-fPIC"),
    *(
        "-Xclang",
        "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space,+__cl_clang_variadic_functions",
    ),
    *("-Wno-unknown-attributes", "-Wno-ignored-attributes", "-fno-color-diagnostics"),
    "-fintegrated-cc1",  # It saves starting a second process.
    *("-I", str(HERE / "include"), "-I", str(Path(mx.__file__).parent / "include")),
]
_CHECKS = [
    "-Dalways_inline=unused",  # Forced inlining doubles the time that a kernel takes to compile.
    *("-O0", "-fno-omit-frame-pointer", "-fstack-clash-protection"),
    *(_SANITIZE, "-fno-sanitize-recover=all", "-fno-sanitize=function,vptr,pointer-overflow"),
    *("-fsanitize-address-use-after-return=never", "-ftrivial-auto-var-init=pattern"),
]

# What clang accepts and Metal does not, as it shows in clang's syntax tree.
_FORBIDDEN = {
    "a pointer or reference names no address space": (
        r"Decl (?=.*__generic)(?:(?:(?<=VarDecl )|(?<=FieldDecl )).* (?!used )\w+ '[^']*__generic"
        r"|(?:(?<=FunctionDecl )|(?<=CXXMethodDecl ))(?!.* implicit )[^']*'[^'(]*__generic)"
    ),
    "a cast has no address space": r"-C(?:Style|XX\w+)CastExpr (?!.* xvalue )[^']*'[^']*__generic",
    "an implicit conversion to bfloat": r"ImplicitCastExpr .*[' ]__bf16' <FloatingCast>$",
    "a label or goto": r"LabelStmt",
    "the noexcept operator": r"CXXNoexceptExpr",
    "a vector component that only OpenCL has": r"ExtVectorElementExpr .* (?:lo|hi|even|odd|s\w+)$",
    "long long": r"'(?:[^' ]+ )*long long",
}
# What MSL 3.1, on the oldest macOS that MLX runs on, lacks besides.
_NOT_PORTABLE = {"a lambda": r"LambdaExpr", "a derived class": r"-(?:public|private|protected) '"}

# Attributes that are other names for a member of EmulatorThread.
_ALIASES = {"grid_size": "threads_per_grid", "thread_execution_width": "threads_per_simdgroup"}

_SIGNATURE = re.compile(r"\[\[kernel\]\] void (\w+)\((.*?\]\])\) \{", re.DOTALL)
_PARAMETER = re.compile(r"\s*(.+?) (\w+) \[\[(\w+)(?:\(\d+\))?\]\]")
_INSTANTIATION = re.compile(r"template \[\[host_name.*\]\] decltype\((.*?)\) .*;")
_THREADGROUP_ARRAY = re.compile(r"\bthreadgroup +([\w:]+(?:<[^;*&]*>)?) +(\w+) *((?:\[[^;]*\])?);")


class CompileError(Exception):
    """The source is not valid MSL, or it uses a feature that the emulator lacks."""


def _run(*command: str | Path, source: str | None = None) -> str:
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


def _for_host(source: str, portable: bool) -> str:
    """`source` with threadgroup arrays bound to the runner's memory, and an entry point."""
    name, parameters = _SIGNATURE.findall(source)[0]
    if instantiation := _INSTANTIATION.search(source):
        name, source = instantiation[1], source.replace(instantiation[0], "")
    arguments, buffers = [], 0
    for kind, _, attribute in _PARAMETER.findall(parameters.replace("]],", "]]")):
        if attribute != "buffer":
            arguments.append(f"emulator_attribute(self->{_ALIASES.get(attribute, attribute)})")
            continue
        arguments.append(f"{'*' * kind.endswith('&')}({kind[:-1]}*)buffers[{buffers}]")
        buffers += 1
    if buffers > MAX_BUFFERS:
        raise CompileError(f"{buffers} buffers, where Metal allows {MAX_BUFFERS}")
    source = _THREADGROUP_ARRAY.sub(
        r"typedef threadgroup \1 emulator_\2\3; emulator_\2& \2 = "
        r"*(emulator_\2*)emulator_threadgroup_memory(__COUNTER__, sizeof(emulator_\2));",
        source,
    )
    strict = '#pragma clang diagnostic error "-Wc++14-compat"\n' if portable else ""
    return (
        f'{strict}{source}\nextern "C" void emulator_entry('
        "device size_t* buffers, device EmulatorThread* self) {\n"
        "emulator_enter(size_t(__builtin_frame_address(0)));\n"
        f"{name}({', '.join(arguments)});\n}}\n"
    )


def _check_tools() -> None:
    if sys.platform != "linux":
        raise RuntimeError("[emulate_metal] the emulator runs only on Linux.")
    if find_spec("ziglang") is None:
        raise RuntimeError('[emulate_metal] clang is missing: pip install "mlx_ops[emulator]".')
    if not (shutil.which("c++") and shutil.which("ld")):
        raise RuntimeError(
            "[emulate_metal] a C++ compiler is missing. Install GCC with its sanitizers: "
            "apt install g++, or dnf install gcc-c++ libasan libubsan."
        )


class Compiler:
    """Builds the runner, and kernels as shared libraries, in a folder that processes may share."""

    def __init__(self, cache: str | Path, library: Path | None, portable: bool) -> None:
        _check_tools()
        self._portable = portable
        self._plain_clang = [str(files("ziglang") / "zig"), "clang", *_LANGUAGE]
        self._clang = [*self._plain_clang, *_CHECKS]
        tools = [*sorted((HERE / "include").iterdir()), HERE / "runner.cpp", Path(__file__)]
        if library is not None:
            self._clang.append(f'-DEMULATOR_LIBRARY="{library}"')
            tools.append(library)
        # Kernels are built for this processor, and a cache may be restored on another.
        features = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())[:1]
        version = hashlib.sha256(repr((self._clang, metadata.version("mlx"), features)).encode())
        for path in tools:
            version.update(path.read_bytes())
        self._folder = Path(cache, version.hexdigest()[:12])
        self._folder.mkdir(parents=True, exist_ok=True)
        self.runner = self._once("runner", self._build_runner)
        self._preamble = self._once("preamble.pch", self._build_preamble)

    def _once(self, name: str, build: Callable[[Path], None]) -> Path:
        path = self._folder / name
        if not path.exists():
            draft = path.with_name(f"{os.getpid()}-{name}")
            build(draft)
            draft.replace(path)
        return path

    def _build_runner(self, path: Path) -> None:
        # The runner switches stacks, so it is linked with the sanitizers but not built with them.
        flags = ("-std=c++17", "-O2", "-fcf-protection=none", "-U_FORTIFY_SOURCE")
        _run("c++", *flags, "-c", HERE / "runner.cpp", "-o", f"{path}.o")
        _run(
            "c++",
            _SANITIZE,
            "-rdynamic",
            f"{path}.o",
            "-Wl,--no-as-needed",
            "-lm",
            "-ldl",
            "-o",
            path,
        )

    def _build_preamble(self, path: Path) -> None:
        preamble = HERE / "include/preamble.h"
        _run(*self._clang, "-w", "-x", "clcpp", "-c", "-Xclang", "-emit-pch", preamble, "-o", path)

    def library(self, source: str) -> Path:
        """The path of `source` compiled, with the symbol `emulator_entry`."""
        name = hashlib.sha256(f"{self._portable}{source}".encode()).hexdigest()[:20]
        return self._once(f"{name}.so", lambda path: self._build_kernel(source, path))

    def optimized(self, source: str) -> str:
        """The LLVM assembly of `source`, inlined and unrolled as a GPU's compiler would have it."""
        flags = "-O2", "-fno-vectorize", "-fno-slp-vectorize", "-w", "-S", "-emit-llvm", "-o", "-"
        inputs = "-include", HERE / "include/preamble.h", "-x", "clcpp", "-"
        return _run(*self._plain_clang, *flags, *inputs, source=_for_host(source, False))

    def _build_kernel(self, source: str, path: Path) -> None:
        if self._portable and not source.isascii():
            raise CompileError("the source is not ASCII")
        source = _for_host(source, self._portable)
        clang = (
            *self._clang,
            "-Xclang",
            "-include-pch",
            "-Xclang",
            str(self._preamble),
            "-x",
            "clcpp",
            "-",
        )
        tree = _run(*clang, "-fsyntax-only", "-w", "-Xclang", "-ast-dump", source=source)
        for fault, pattern in (_FORBIDDEN | (_NOT_PORTABLE if self._portable else {})).items():
            if found := re.search(pattern, tree, re.MULTILINE):
                raise CompileError(f"{fault}: {found[0]}")
        _run(*clang, "-c", "-o", f"{path}.o", source=source)
        _run("ld", "-shared", f"{path}.o", "-o", path)
        Path(f"{path}.o").unlink()
