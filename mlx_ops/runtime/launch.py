"""The launcher. Every kernel runs through it, and it takes their arrays by name."""

from array import array
from collections.abc import Callable, Mapping
from functools import cache, cached_property, lru_cache, partial
from typing import Any, TypeAlias, cast

import mlx.core as mx

from mlx_ops.runtime import source
from mlx_ops.runtime.backends import Context, state
from mlx_ops.runtime.internals import kernel_cache
from mlx_ops.runtime.passes import KernelName, add_step
from mlx_ops.runtime.prediction import graph
from mlx_ops.runtime.program import Fields, Kernel, header_and_body

Arrays = list[mx.array]
Named = dict[str, mx.array]
Function = Callable[[Arrays], Arrays]
Launch = Callable[..., Arrays]
Shape = tuple[int, ...]
Types = dict[str, mx.Dtype]
Outputs = Mapping[str, tuple[Shape, mx.Dtype]]

# The threads of a launch along three axes, and then those of one threadgroup.
Grid: TypeAlias = tuple[tuple[int, int, int], tuple[int, int, int]]

SIMD = 32  # lanes in a simdgroup
MAX_RANK = 10  # of an array whose shape a CUDA kernel is given

# Below this many elements, an offset plus any step of a kernel fits in 32 bits.
LARGE_ARRAY = 1 << 30

# A grid counts threads in 32-bit ints, so threadgroups beyond this many wrap into the next axis.
GRID_WIDTH = 1 << 20
GRID_HEIGHT = 1 << 15  # CUDA allows fewer along y and z.
ONE_THREAD: Grid = (1, 1, 1), (1, 1, 1)

# On CUDA, MLX keeps arrays of up to 8 bytes in memory that is slow for a GPU to read. An array that
# every thread reads is padded to this many 32-bit words.
SMALLEST_WORDS = 4


def needs_wide_offsets(size: int) -> bool:
    """Whether a kernel takes 64-bit offsets for an array with so many elements."""
    return size >= LARGE_ARRAY or state.wide_offsets


class Settings:
    """Run-time values, which a kernel reads as `args.NAME`. New values compile nothing.

    Attributes:
        fields: The name of each, and whether it is a float.
        array: The values, packed into 32-bit words.
    """

    def __init__(self, **values: float) -> None:
        self.fields = tuple((name, isinstance(value, float)) for name, value in values.items())
        packed = b"".join(
            bytes(array("f", [value]) if isinstance(value, float) else array("Q", [value % 2**64]))
            for value in values.values()
        )
        words = list(array("I", packed))
        self.array = mx.array(words + [0] * (SMALLEST_WORDS - len(words)), mx.uint32)


# For an op that would otherwise make the same settings on every call.
settings_of = lru_cache(4096, typed=True)(Settings)


class Launcher:
    """Runs one kernel, on arrays of fixed names and types. Its first launch compiles it.

    Each set of types needs a kernel of its own, since on CUDA MLX keeps the output types of a
    kernel's first call.
    """

    def __init__(self, context: Context, kernel: Kernel, settings: Fields, *signature: Any) -> None:
        """`signature` is the name and type of each input, then None, then those of the outputs."""
        end = signature.index(None)
        inputs, outputs = dict(signature[:end]), dict(signature[end + 1 :])
        self.kernel, self._stream, self.dtypes = kernel, context.stream, list(outputs.values())
        self.inputs, self._is_dry = tuple(inputs), context.is_dry
        files = (f"{context.backend}.h", "common/arguments.h", *kernel.includes)
        # Some MLX releases cache kernels by name alone, so the name stands for all of the source.
        name = f"{kernel.name}_{source.digest(files, kernel, settings, inputs, outputs)}"
        self._name = KernelName(kernel.name, name)
        self._definition = context.backend, name, files, kernel, settings, inputs, outputs

    @cached_property
    def _run(self) -> Callable[..., Arrays]:
        run = _stand_in if self._is_dry else _build(*self._definition)
        return partial(run, init_value=0) if self.kernel.zeroed else run

    @staticmethod
    def of(
        context: Context,
        kernel: Kernel,
        inputs: Types,
        outputs: Types,
        settings: Settings | None = None,
    ) -> "Launcher":
        """The one launcher for these names and types, and for settings with the names of these."""
        fields = () if settings is None else settings.fields
        return _launchers(context, kernel, fields, *inputs.items(), None, *outputs.items())

    def bound(self, shapes: list[Shape], grid: Grid, settings: Settings | None) -> Launch:
        """The launch as a function of its inputs. Inputs and shapes are in the launcher's order."""
        dtypes, stream, (threads, threadgroup) = self.dtypes, self._stream, grid
        last = () if settings is None else (settings.array,)
        return lambda *arrays: self._run(
            inputs=arrays + last,
            output_shapes=shapes,
            output_dtypes=dtypes,
            grid=threads,
            threadgroup=threadgroup,
            stream=stream,
        )

    def __call__(
        self, arrays: Arrays, shapes: list[Shape], grid: Grid, settings: Settings | None
    ) -> Arrays:
        """Launch the kernel or, on placeholders, add that launch to their pass."""
        bound = self.bound(shapes, grid, settings)
        if isinstance(arrays[0], mx.array):
            return bound(*arrays)
        return add_step(bound, arrays, zip(shapes, self.dtypes, strict=True), self._name)


# A compiled kernel is slow to find again, so launchers outlive the plans that use them.
_launchers = cache(Launcher)


def launch(
    context: Context,
    kernel: Kernel,
    inputs: Named,
    outputs: Outputs,
    grid: Grid,
    settings: Settings | None = None,
) -> Named:
    """Run a kernel. It is compiled once for each set of names and types of its arrays.

    Args:
        context: Where it runs.
        kernel: What runs. Its text knows each array and setting as `args.NAME`.
        inputs: The arrays that it reads, or their placeholders. None may be 0-d or empty.
        outputs: The shape and type of each array that it writes.
        grid: Its threads, as from `linear_grid` or `split_grid`.
        settings: Its run-time values.

    Returns:
        The outputs, which hold arbitrary values wherever the kernel wrote none.
    """
    launcher = Launcher.of(
        context,
        kernel,
        {name: each.dtype for name, each in inputs.items()},
        {name: dtype for name, (_, dtype) in outputs.items()},
        settings,
    )
    shapes = [shape for shape, _ in outputs.values()]
    return dict(zip(outputs, launcher([*inputs.values()], shapes, grid, settings), strict=True))


def _stand_in(inputs: Arrays, output_shapes: list[Shape], output_dtypes: Any, **_: Any) -> Arrays:
    return graph.kernel(inputs, zip(output_shapes, output_dtypes, strict=True))


def _build(
    backend: str,
    name: str,
    files: tuple[str, ...],
    kernel: Kernel,
    settings: Fields,
    inputs: Types,
    outputs: Types,
) -> Callable[..., Arrays]:
    """MLX's kernel. This is the one place that calls `mx.fast.metal_kernel` or `cuda_kernel`."""
    header, body = header_and_body(kernel, (*inputs, *outputs), settings)
    if settings:
        inputs = inputs | {"settings": mx.uint32}
    options: dict[str, Any] = {
        "input_names": list(inputs),
        "output_names": list(outputs),
        "source": body,
        "ensure_row_contiguous": kernel.contiguous,
    }
    create: Any
    if backend == "metal":
        create = mx.fast.metal_kernel
        return cast(Any, create(name=name, header=source.expanded(files) + header, **options))
    if kernel.resident_groups:  # MLX writes `__global__` into the signature, so we redefine that.
        bounds = f"__launch_bounds__({kernel.threads}, {kernel.resident_groups})"
        header += f"#undef __global__\n#define __global__ __attribute__((global)) {bounds}\n"
    options |= {"header": source.include_lines(files) + header}
    create = partial(
        cast(Any, mx.fast.cuda_kernel), shared_memory=4 * kernel.memory_words, **options
    )
    return kernel_cache.cached_kernel(create, name, files, [*inputs.values()], [*outputs.values()])


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def linear_grid(groups: int, width: int, height: int = 1) -> Grid:
    """At least `groups` threadgroups of `width` x `height` threads, for `Place.group()`."""
    if groups <= GRID_WIDTH:
        return (groups * width, height, 1), (width, height, 1)
    down = ceil_div(groups, GRID_WIDTH)
    return (ceil_div(groups, down) * width, down * height, 1), (width, height, 1)


def split_grid(rows: int, splits: int, threads: int) -> Grid:
    """`splits` threadgroups for each of at least `rows`, for `Place.split_group()`."""
    deep = ceil_div(rows, GRID_HEIGHT)
    return (splits * threads, ceil_div(rows, deep), deep), (threads, 1, 1)
