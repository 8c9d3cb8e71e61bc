"""Describes a row op, and writes the few lines that bind it to the engine in `kernels/rows/`."""

from typing import NamedTuple

from mlx_ops.runtime.launch import SIMD, Program, struct
from mlx_ops.runtime.tuning import Tier

_ENGINE_FILES = {
    "lanes": "rows/whole.h",
    "threadgroup": "rows/whole.h",
    "split": "rows/split.h",
    "cooperative": "rows/cooperative.h",
    "strided": "rows/strided.h",
}


class Scoring(NamedTuple):
    """The first step of every row op: scale, cap, mask."""

    scale: float = 1.0
    cap: float | None = None
    causal: bool = False

    def settings(self) -> dict[str, float]:
        """What `kernels/common/scores.h` reads at run time."""
        cap = self.cap or 1.0
        return {"scale": self.scale, "cap": cap, "inverse_cap": 1 / cap}


class RowOp(NamedTuple):
    """An op for the row engine. `kernels/rows/row.h` says what its struct provides.

    Attributes:
        name: The start of its kernels' names.
        file: The file of `kernels/` that defines it.
        type: Its struct, which may name `Config`.
        floats: The size of its accumulator, or 0 if it reduces nothing.
        optional: The arrays that it names but may go without.
        skips_rows: Whether it leaves some rows unread, which must then not be prefetched.
        of_mask: Whether derivatives are with respect to an added mask instead of `x`.
        first_step: The struct that scores an element, around `{}` for the usual one.
    """

    name: str
    file: str
    type: str
    floats: int = 2
    optional: tuple[str, ...] = ()
    skips_rows: bool = False
    of_mask: bool = False
    first_step: str = "{}"


class Signature(NamedTuple):
    """What is compiled in whatever the shape. Arrays are pairs of a name and an MSL type."""

    op: RowOp
    inputs: tuple[tuple[str, str], ...]
    outputs: tuple[tuple[str, str], ...]
    settings: tuple[tuple[str, bool], ...]
    capped: bool
    causal: bool
    pack: int  # the elements in one load


def _partial_words(op: RowOp, tier: Tier, pack: int) -> int:
    """The threadgroup memory that merging needs, rounded up to keep the cache after it aligned."""
    partials = 0 if tier.schedule == "lanes" else SIMD + 2
    if tier.schedule == "strided":
        partials = (tier.threads // SIMD + 1) * tier.lanes * pack
    return -(-partials * op.floats // 32) * 32


def row_program(
    signature: Signature,
    entry: str,
    tier: Tier,
    looped: bool,
    row_axes: int,
    large_array: bool,
    large_row: bool,
) -> Program:
    """The program that runs an op through the engine's function `entry`."""
    op, pack = signature.op, signature.pack
    types = dict(signature.inputs + signature.outputs)
    inputs, outputs = ([name for name, _ in a] for a in (signature.inputs, signature.outputs))
    shapes, strides = (["x", "mask"], ["mask"]) if "mask" in types else (["x"], [])
    absent = [name for name in ("y", "mask", "out", *op.optional) if name not in types]
    if "mask" not in types:
        absent += ["mask_shape", "mask_strides"]
    if entry == "reduce_splits":
        outputs = ["workspace"]
    elif entry == "merge_splits":
        inputs, shapes = [*inputs, "workspace"], [*shapes, "workspace"]
    elif entry == "reduce_cooperatively":
        inputs, outputs = [*inputs, "tag"], [*outputs, "workspace"]

    arrays = 2 if "y" in types else 1
    caches = "out" in types and op.floats and (looped or tier.schedule == "strided")
    cached_tiles, register_tiles = (tier.cached_tiles, tier.register_tiles) if caches else (0, 0)
    packs, partial_words = tier.values // pack, _partial_words(op, tier, pack)
    prefetch = 0 if signature.causal or op.skips_rows else tier.prefetch
    scoring = f"ops::Scoring<X, {int(signature.capped)}, {int(op.of_mask)}>"
    config = struct(
        "Config",
        {
            **{name.title(): types.get(name, "Absent") for name in ("x", "y", "mask")},
            "Scoring": op.first_step.format(scoring),
            "Offset": "int64_t" if large_array else "int",
            "Column": "int64_t" if large_row else "int",
        },
        {
            "WIDTH": pack,
            "PACKS": packs,
            "ROW_AXES": row_axes,
            "CAUSAL": signature.causal,
            "MASKED": signature.causal or "mask" in types,
            "SHORT_ROWS": tier.schedule == "lanes",
            "LOOPED": looped,
            "CACHED_TILES": cached_tiles,
            "REGISTER_TILES": register_tiles,
            "PREFETCH_DISTANCE": prefetch // arrays // (4 if types["x"] == "float" else 2),
            "ACCUMULATOR_FLOATS": op.floats,
            "PARTIAL_WORDS": partial_words,
        },
    )
    return Program(
        op.name,
        (op.file, _ENGINE_FILES[tier.schedule]),
        f"{config}typedef {op.type} Op;\n",
        f"ops::{entry}<ops::Config, ops::Op>(args, place, memory);\n",
        tuple(inputs),
        tuple(outputs),
        tuple(shapes),
        tuple(strides),
        tuple(absent),
        signature.settings,
        contiguous="mask" not in types,
        memory_words=partial_words + 4 * cached_tiles * packs * arrays * tier.threads,
        threads=tier.threads,
        resident_groups=max(tier.resident // tier.threads, 1),
    )


def tag_program() -> Program:
    """The small launch that gives a cooperative one its tag."""
    body = "ops::make_tag(args);\n"
    return Program("make_tag", ("rows/cooperative.h",), "", body, ("after",), ("tag",))
