"""Describes a row op, and writes the few lines that bind it to the engine in `kernels/rows/`."""

from typing import NamedTuple

from mlx_ops.ops.rows.grid import Staging
from mlx_ops.ops.rows.launch_configs import FILES, Tier
from mlx_ops.runtime.launch import SIMD
from mlx_ops.runtime.program import Kernel, struct


class RowOp(NamedTuple):
    """An op for the row engine. `kernels/rows/row.h` says what its struct provides.

    Attributes:
        name: The start of its kernels' names.
        file: The file of `kernels/` that defines it.
        type: Its struct, which may name `Config`.
        floats: The floats in its accumulator, or 0 if it reduces nothing.
        optional: The arrays that it names but may go without.
        skips_rows: Whether it leaves some rows unread, which must then not be prefetched.
        of_mask: Whether derivatives are with respect to an added mask instead of `x`.
        first_step: The struct that scores an element. `{}` in it stands for `ops::Scoring`.
    """

    name: str
    file: str
    type: str
    floats: int = 2
    optional: tuple[str, ...] = ()
    skips_rows: bool = False
    of_mask: bool = False
    first_step: str = "{}"


class Variant(NamedTuple):
    """What is compiled into an op's kernels, whatever the shape.

    Attributes:
        op: The op.
        x: The MSL type of `x`.
        y: That of the second array, or `Absent`.
        mask: That of the mask, or `Absent`.
        writes_rows: Whether it has an output `out` of the shape of `x`.
        capped: Whether there is a softcap.
        causal: Whether there is a causal mask.
        pack: The elements in one load.
    """

    op: RowOp
    x: str
    y: str
    mask: str
    writes_rows: bool
    capped: bool
    causal: bool
    pack: int


def _partial_words(op: RowOp, tier: Tier, pack: int) -> int:
    """The threadgroup memory that merging needs, rounded up to keep the cache after it aligned."""
    partials = 0 if tier.schedule in ("lanes", "staged") else SIMD + 2
    if tier.schedule == "strided":
        partials = (tier.threads // SIMD + 1) * tier.lanes * pack
    return -(-partials * op.floats // 32) * 32


def row_kernel(
    variant: Variant,
    entry: str,
    tier: Tier,
    looped: bool,
    staging: Staging | None,
    row_axes: int,
    large_array: bool,
    large_row: bool,
) -> Kernel:
    """The kernel that runs an op through the engine's function `entry`."""
    op, pack, masked = variant.op, variant.pack, variant.mask != "Absent"
    arrays = 1 if variant.y == "Absent" else 2
    caches = variant.writes_rows and op.floats and (looped or tier.schedule == "strided")
    cached_tiles, register_tiles = (tier.cached_tiles, tier.register_tiles) if caches else (0, 0)
    packs, partial_words = tier.values // pack, _partial_words(op, tier, pack)
    tiles_in_memory = 1 if tier.schedule == "staged" else cached_tiles
    prefetch = 0 if variant.causal or op.skips_rows else tier.prefetch
    scoring = f"ops::Scoring<X, {int(variant.capped)}, {int(op.of_mask)}>"
    types = {
        "X": variant.x,
        "Y": variant.y,
        "Mask": variant.mask,
        "Scoring": op.first_step.format(scoring),
        "Offset": "int64_t" if large_array else "int",
        "Column": "int64_t" if large_row else "int",
    }
    constants = {
        "WIDTH": pack,
        "PACKS": packs,
        "ROW_AXES": row_axes,
        "CAUSAL": variant.causal,
        "MASKED": variant.causal or masked,
        "SHORT_ROWS": tier.schedule == "lanes",
        "LOOPED": looped,
        "CACHED_TILES": cached_tiles,
        "REGISTER_TILES": register_tiles,
        "PREFETCH_DISTANCE": prefetch // arrays // (4 if variant.x == "float" else 2),
        "ACCUMULATOR_FLOATS": op.floats,
        "PARTIAL_WORDS": partial_words,
    }
    if staging is not None:
        constants |= {"THREADS": tier.threads, "LANES": staging.lanes}
        constants |= {"LANE_VALUES": staging.values, "MIN_VALUES": staging.min_values}
        constants |= {"ADJACENT_ROWS": staging.adjacent}
    return Kernel(
        op.name,
        (op.file, FILES[tier.schedule]),
        f"{struct('Config', types, constants)}typedef {op.type} Op;\n",
        f"ops::{entry}<ops::Config, ops::Op>(args, place, memory);\n",
        shapes=("x", "mask", "workspace") if entry == "merge_splits" else ("x", "mask"),
        strides=("mask",),
        optional=("y", "mask", "out", *op.optional),
        contiguous=not masked,
        memory_words=partial_words + 4 * tiles_in_memory * packs * arrays * tier.threads,
        threads=tier.threads,
        resident_groups=max(tier.resident // tier.threads, 1),
    )


# The small launch that gives a cooperative one its tag.
MAKE_TAG = Kernel("make_tag", (FILES["cooperative"],), "", "ops::make_tag(args);\n")
