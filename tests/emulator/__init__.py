"""A strict Metal emulator: runs the exact source that MLX generates, on Linux.

It checks logic, memory safety and most of MSL's typing rules. It is not Apple's compiler, and
says nothing about speed.
"""

from tests.emulator.compiler import CompileError
from tests.emulator.device import Emulator, KernelFault

__all__ = ["CompileError", "Emulator", "KernelFault"]
