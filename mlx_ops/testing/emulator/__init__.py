"""A strict Metal emulator: runs the exact source that MLX generates, on Linux.

It checks logic, memory safety and most of MSL's typing rules. It is not Apple's compiler, and
says nothing about speed.
"""

from mlx_ops.testing.emulator.compiler import CompileError
from mlx_ops.testing.emulator.context import emulate_metal
from mlx_ops.testing.emulator.device import Emulator, KernelFault

__all__ = ["CompileError", "Emulator", "KernelFault", "emulate_metal"]
