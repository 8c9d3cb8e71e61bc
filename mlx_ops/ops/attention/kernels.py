"""Describes the kernels of `kernels/attention/` to the runtime."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlx_ops.ops.attention.launch_configs import BY_KEYS, FILES, FORWARD, Pass, Tiling, memory_words
from mlx_ops.runtime.launch import SIMD
from mlx_ops.runtime.matrix import MatrixUnits, padded_width
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct

SCALES_AND_BIASES = ("k_scales", "k_biases", "v_scales", "v_biases")

# The inputs that the tiled kernels read in place, whatever their layout.
STRIDED = ("q", "k", "v", *SCALES_AND_BIASES, "cotangent")

_SEGMENT_INPUTS = ("row_ids", "row_summaries", "column_ids", "column_summaries")


class Signature(NamedTuple):
    """What is fixed when a call's kernels are compiled. Lengths, scale, cap and window are not.

    Attributes:
        units: How tiles are multiplied.
        dtype: The type of the queries, keys and values.
        sizes: The features of a key and of a value.
        group: The query heads for each KV head.
        capped: Whether there is a softcap.
        sinks: Whether there are sinks.
        ids: The type of the segment ids, if there are any.
        mask: The type of the mask array, if there is one.
        quantization: The bits and the group size of the keys and values, if they are quantized.
    """

    units: MatrixUnits
    dtype: mx.Dtype
    sizes: tuple[int, int]
    group: int
    capped: bool
    sinks: bool
    ids: str | None
    mask: str | None
    quantization: tuple[int, int] | None

    @property
    def widths(self) -> tuple[int, int]:
        return padded_width(self.sizes[0]), padded_width(self.sizes[1])

    @property
    def additive(self) -> bool:
        return self.mask not in (None, "bool")


def grouped_heads(signature: Signature, kernel: Pass) -> int:
    """How many heads share a tile."""
    return 1 if kernel == "mask" else signature.group


@cache
def tiled(signature: Signature, kernel: Pass, tiling: Tiling, split: bool) -> Kernel:
    """One of the kernels that multiply tiles. A forward one may be `split` over the keys."""
    s, (bits, group_size) = signature, signature.quantization or (0, 0)
    words = memory_words(s.units, kernel, tiling, s.widths, s.dtype.size)
    types = {"T": TYPE_NAMES[s.dtype], "Id": s.ids or "int"}
    choices = {
        "KEY_SIZE": s.sizes[0],
        "VALUE_SIZE": s.sizes[1],
        "KEY_COLUMNS": s.widths[0],
        "VALUE_COLUMNS": s.widths[1],
        "GROUP": grouped_heads(s, kernel),
        "THREADS": tiling.simdgroups * SIMD,
        "ROWS": tiling.simdgroups * s.units.rows,
        "BLOCK": tiling.block,
        "STAGES": tiling.stages,
        "MEMORY_WORDS": words,
        "SPLIT": split,
        "BY_KEYS": kernel in BY_KEYS,
        "MAKES_DK": kernel in ("keys_and_values", "keys"),
        "MAKES_DV": kernel in ("keys_and_values", "values"),
        "CAPPED": s.capped,
        "SINKS": s.sinks and kernel in FORWARD,
        "SEGMENTS": s.ids is not None,
        "MASKED": s.mask is not None,
        "ADDITIVE": s.additive,
        "BITS": bits,
        "GROUP_SIZE": group_size,
    }
    entry = f"attention_{Path(FILES[kernel][0]).stem}"
    return Kernel(
        f"attention_{kernel}",
        (s.units.header, *FILES[kernel]),
        struct("Config", types, choices),
        f"ops::{entry}<ops::Config>(args, place, memory);\n",
        shapes=("q", "k"),
        strides=(*STRIDED, "mask", "seen"),
        optional=("k_scales", "mask", "seen", "sinks", *_SEGMENT_INPUTS, "state", "dk", "dv"),
        memory_words=words,
        threads=tiling.simdgroups * SIMD,
        resident_groups=tiling.resident,
    )


@cache
def merge_splits(header: str, additive: bool) -> Kernel:
    return Kernel(
        "merge_splits",
        (header, "attention/merge_splits.h"),
        struct("Config", {}, {"ADDITIVE": additive}),
        "ops::merge_splits<ops::Config>(args, place);\n",
        shapes=("workspace",),
        optional=("state",),
    )


@cache
def statistics(dtype: mx.Dtype, value_size: int) -> Kernel:
    return Kernel(
        "attention_statistics",
        ("attention/statistics.h",),
        struct("Config", {"T": TYPE_NAMES[dtype]}, {"VALUE_SIZE": value_size}),
        "ops::attention_statistics<ops::Config>(args, place);\n",
        shapes=("output",),
        strides=("output", "cotangent"),
        optional=("logsumexp_cotangent",),
    )


@cache
def summarize_segments(ids: mx.Dtype) -> Kernel:
    body = f"ops::summarize_segments<{TYPE_NAMES[ids]}>(args, place);\n"
    return Kernel("summarize_segments", ("attention/segments.h",), "", body, shapes=("ids",))
