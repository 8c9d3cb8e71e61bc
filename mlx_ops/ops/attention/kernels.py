"""Describes the kernels of `kernels/attention/` to the runtime."""

from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.ops.attention import launch_configs as configs
from mlx_ops.ops.attention import slicing
from mlx_ops.ops.attention.launch_configs import Tiling
from mlx_ops.ops.attention.slicing import Slicing
from mlx_ops.runtime.launch import SIMD
from mlx_ops.runtime.matrix import WGMMA, MatrixUnits, padded_width
from mlx_ops.runtime.program import TYPE_NAMES, Kernel, struct

AnyPass = configs.Pass | slicing.Pass
FORWARD = (*configs.FORWARD, *slicing.FORWARD)
BY_KEYS = (*configs.BY_KEYS, *slicing.PRODUCTS[1:])

SCALES_AND_BIASES = ("k_scales", "k_biases", "v_scales", "v_biases")

# The inputs that the tiled kernels read in place, whatever their layout.
STRIDED = ("q", "k", "v", *SCALES_AND_BIASES, "cotangent")

_SEGMENT_INPUTS = ("row_ids", "row_summaries", "column_ids", "column_summaries")
_OTHER_OPTIONAL = ("mask", "seen", "sinks", "state", "dk", "dv", "earlier")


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
        shared_prompts: Whether those are the ids of `shared_prompts.py`.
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
    shared_prompts: bool
    mask: str | None
    quantization: tuple[int, int] | None

    @property
    def widths(self) -> tuple[int, int]:
        return padded_width(self.sizes[0]), padded_width(self.sizes[1])

    @property
    def additive(self) -> bool:
        return self.mask not in (None, "bool")


def grouped_heads(signature: Signature, kernel: AnyPass) -> int:
    """How many heads share a tile."""
    return 1 if kernel == "mask" else signature.group


def _whole_heads(
    s: Signature, kernel: Any, tiling: Tiling
) -> tuple[str, tuple[str, ...], dict[str, int]]:
    """The entry point, the files and the own choices of a kernel that holds whole heads."""
    words = configs.memory_words(s.units, kernel, tiling, s.widths, s.dtype.size)
    choices = {"KEY_COLUMNS": s.widths[0], "VALUE_COLUMNS": s.widths[1], "MEMORY_WORDS": words}
    hopper: tuple[str, ...] = ()
    if configs.has_interior_loop(s.units, kernel):
        hopper += ("attention/hopper/interior.h",) * (s.mask is None)
        hopper += ("attention/hopper/addresses.h",) * (s.units == WGMMA)
    entry = (
        "forward"
        if kernel in FORWARD
        else "backward_keys"
        if kernel in BY_KEYS
        else f"backward_{kernel}"
    )
    return entry, (*hopper, *configs.FILES[kernel]), choices


def _sliced(
    s: Signature, kernel: Any, config: Slicing
) -> tuple[str, tuple[str, ...], dict[str, int]]:
    """The entry point, the files and the own choices of a kernel that takes heads in slices."""
    choices = {
        "DEPTH": config.depth,
        "TERMS": config.terms,
        "OUT_COLUMNS": config.column_tiles(slicing.result_size(kernel, s.sizes))[1],
        "MEMORY_WORDS": slicing.memory_words(s.units, kernel, config, s.sizes, s.dtype),
    }
    if kernel in FORWARD:
        return "sliced_forward", ("attention/sliced/forward.h",), choices
    entry = "sliced_product" if kernel in slicing.PRODUCTS else kernel
    return entry, ("attention/sliced/backward.h",), choices


@cache
def tiled(signature: Signature, kernel: AnyPass, tiling: Tiling | Slicing, split: bool) -> Kernel:
    """One of the kernels that multiply tiles. A forward one may be `split` over the keys."""
    s, (bits, group_size) = signature, signature.quantization or (0, 0)
    entry, files, own = (
        _sliced(s, kernel, tiling)
        if isinstance(tiling, Slicing)
        else _whole_heads(s, kernel, tiling)
    )
    types = {"T": TYPE_NAMES[s.dtype], "Id": s.ids or "int"}
    types["Stored"] = TYPE_NAMES[slicing.stored_type(s.units, s.dtype)]
    choices = own | {
        "KEY_SIZE": s.sizes[0],
        "VALUE_SIZE": s.sizes[1],
        "GROUP": grouped_heads(s, kernel),
        "THREADS": tiling.simdgroups * SIMD,
        "ROWS": tiling.simdgroups * s.units.rows,
        "BLOCK": tiling.block,
        "STAGES": tiling.stages,
        "SPLIT": split,
        "BY_KEYS": kernel in BY_KEYS,
        "MAKES_DK": kernel in ("keys_and_values", "keys"),
        "MAKES_DV": kernel in ("keys_and_values", "values", "sliced_values"),
        "CAPPED": s.capped,
        "SINKS": s.sinks and kernel in FORWARD,
        "SEGMENTS": s.ids is not None,
        "SHARED_PROMPTS": s.shared_prompts,
        "MASKED": s.mask is not None,
        "ADDITIVE": s.additive,
        "BITS": bits,
        "GROUP_SIZE": group_size,
    }
    return Kernel(
        f"attention_{kernel}",
        (s.units.header, *files),
        struct("Config", types, choices),
        f"ops::attention_{entry}<ops::Config>(args, place, memory);\n",
        shapes=("q", "k"),
        strides=(*STRIDED, "mask", "seen", "factor"),
        optional=(*SCALES_AND_BIASES, *_SEGMENT_INPUTS, *_OTHER_OPTIONAL),
        memory_words=own["MEMORY_WORDS"],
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
def statistics(dtype: mx.Dtype, value_size: int, lanes: int) -> Kernel:
    return Kernel(
        "attention_statistics",
        ("attention/backward/statistics.h",),
        struct(
            "Config", {"T": TYPE_NAMES[dtype]}, {"VALUE_SIZE": value_size, "LANES_PER_ROW": lanes}
        ),
        "ops::attention_statistics<ops::Config>(args, place);\n",
        shapes=("output",),
        strides=("output", "cotangent"),
        optional=("logsumexp_cotangent",),
    )


@cache
def summarize_segments(ids: mx.Dtype) -> Kernel:
    body = f"ops::summarize_segments<{TYPE_NAMES[ids]}>(args, place);\n"
    return Kernel("summarize_segments", ("attention/segments.h",), "", body, shapes=("ids",))
