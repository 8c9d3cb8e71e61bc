"""Tools for people who write kernels. The modules of this package are not public."""

from mlx_ops.testing.emulator import CompileError, KernelFault, emulate_metal
from mlx_ops.testing.maps import check_map

__all__ = ["CompileError", "KernelFault", "check_map", "emulate_metal"]
