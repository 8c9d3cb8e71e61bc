"""Describes a row op, and assembles its kernel text from `msl/`."""

from functools import cache
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.kernels.launch import TYPE_NAMES, Program, Shape, defines, text, typedefs
from mlx_ops.kernels.tuning import Tier

_TEAMS = {"LANES": 0, "GROUP": 1, "PEERS": 2, "SPLIT": 3, "COLUMNS": 4}
FULL_SIZE = ("x", "other", "mask", "out")
Named = tuple[tuple[str, mx.Dtype], ...]


class Scoring(NamedTuple):
    """The first step of every row op: scale, cap, mask."""

    scale: float = 1.0
    cap: float | None = None
    causal: bool = False


class Span(NamedTuple):
    """A row is `axes` adjacent axes, followed by `trailing` others."""

    axes: int = 1
    trailing: int = 0

    def split(self, shape: Shape) -> tuple[Shape, Shape, Shape]:
        stop = len(shape) - self.trailing
        return shape[: stop - self.axes], shape[stop - self.axes : stop], shape[stop:]


class RowOp(NamedTuple):
    """A file of `msl/rows/`. `msl/scores.h` gives the meaning of each field."""

    name: str
    extras: int = 0
    weighted: int = 0
    reduces: bool = True
    skips_rows: bool = False
    to_mask: bool = False
    needs: tuple[str, ...] = ()


class Output(NamedTuple):
    """`out` has the shape of `x`. Any other has a value of shape `each` for every row."""

    name: str
    dtype: mx.Dtype
    each: Shape = ()


class Variant(NamedTuple):
    """What is compiled in. Lengths, scales and caps are not."""

    op: RowOp
    capped: bool
    causal: bool
    span: Span
    tier: Tier
    width: int
    chunks: int
    looped: bool
    long_index: bool


@cache
def row_program(variant: Variant, inputs: Named, outputs: Named) -> Program:
    op, tier, dtypes = variant.op, variant.tier, dict(inputs + outputs)
    first_pass = "partials" in dict(outputs)
    stashed = tier.stashed if variant.looped else 0
    stash_bytes = stashed * variant.chunks * (1 + ("other" in dtypes)) * tier.threads * 16
    constants: dict[str, int | str] = {
        **_TEAMS,
        "TEAM": tier.team,
        "THREADS": tier.threads,
        "PARTS": tier.parts,
        "WIDTH": variant.width,
        "CHUNKS": variant.chunks,
        "LOOPED": variant.looped,
        "STASHED": stashed,
        "HELD": tier.held and stashed > 0,
        "STASH_WORDS": max(stash_bytes // 4, 1),
        "AHEAD": 0 if variant.causal or op.skips_rows else tier.ahead,
        "FIRST_PASS": first_pass,
        "AXES": variant.span.axes,
        "TRAILING": variant.span.trailing,
        "CAPPED": variant.capped,
        "CAUSAL": variant.causal,
        "EXTRAS": op.extras,
        "WEIGHTED": op.weighted,
        "REDUCES": op.reduces,
        "SKIPS_ROWS": op.skips_rows,
        "TO_MASK": op.to_mask,
        "WRITES": "out" in dtypes,
        **{name.upper(): name in dtypes for name in ("other", "mask", "sinks")},
    }
    types = {name.title(): TYPE_NAMES[dtypes[name]] for name in FULL_SIZE if name in dtypes}
    types["Index"] = "int64_t" if variant.long_index else "int"
    engine = "columns" if tier.team == "COLUMNS" else "rows"
    headers = ["softcap.h"] * variant.capped + ["strided.h"] * ("mask" in dtypes)
    headers += ["scores.h", *(f"rows/{name}.h" for name in (*op.needs, op.name))]
    headers += ["absorb.h", *["teams.h"] * (engine == "rows"), *["peers.h"] * ("board" in dtypes)]
    headers += [f"{engine}.h"]
    attributes = f"__launch_bounds__({tier.threads}, {max(tier.resident // tier.threads, 1)})"
    return Program(
        op.name,
        defines(constants) + typedefs(types) + "".join(map(text, headers)),
        text(f"{engine}.metal"),
        inputs,
        outputs,
        described=tuple(name for name in ("x", "mask", "board") if name in dtypes),
        contiguous="mask" not in dtypes,
        cuda_attributes=attributes,
        stash_bytes=stash_bytes,
    )
