"""Describes the kernels of `kernels/attention/` to the runtime."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.runtime.attention_tuning import BY_KEYS, FORWARD, Kernel, Tiling, memory_words
from mlx_ops.runtime.launch import SIMD, TYPE_NAMES, Program, struct
from mlx_ops.runtime.matrix import MatrixUnits, padded_width

Fields = tuple[tuple[str, bool], ...]

SCALES_AND_BIASES = ("k_scales", "k_biases", "v_scales", "v_biases")
SEGMENT_INPUTS = ("row_ids", "row_summaries", "column_ids", "column_summaries")

# For each kernel, its file and its outputs.
_KERNELS: dict[Kernel, tuple[str, tuple[str, ...]]] = {
    **dict.fromkeys(FORWARD, ("forward", ("output", "state"))),
    "queries": ("backward_queries", ("to_q",)),
    "keys_and_values": ("backward_keys", ("to_k", "to_v")),
    "keys": ("backward_keys", ("to_k",)),
    "values": ("backward_keys", ("to_v",)),
    "mask": ("backward_mask", ("to_mask",)),
}


class Signature(NamedTuple):
    """What is fixed when a call's kernels are compiled. Lengths, scale, cap and window are not.

    Attributes:
        units: How tiles are multiplied.
        dtype: That of the queries, keys and values.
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


def typed(
    describe: Callable[..., Program], key: tuple[Any, ...], dtypes: tuple[mx.Dtype, ...]
) -> Program:
    """`describe(*key)`, as a kernel of its own for each set of array types."""
    program, names = describe(*key), ", ".join(TYPE_NAMES[dtype] for dtype in dtypes)
    return program._replace(definitions=f"// The arrays hold {names}.\n{program.definitions}")


def grouped_heads(signature: Signature, kernel: Kernel) -> int:
    """How many heads share a tile."""
    return 1 if kernel == "mask" else signature.group


def tiled(
    signature: Signature, kernel: Kernel, tiling: Tiling, settings: Fields, split: bool
) -> Program:
    """One of the kernels that multiply tiles. A forward one may be `split` over the keys."""
    s, (file, outputs) = signature, _KERNELS[kernel]
    outputs = ("output",) if split else outputs
    words = memory_words(s.units, kernel, tiling, s.widths, s.dtype.size)
    backward, (bits, group_size) = kernel not in FORWARD, s.quantization or (0, 0)
    sinks = s.sinks and not backward
    loader = "QuantizedLoader" if bits else "QueryLoader" if kernel in BY_KEYS else "KeyLoader"
    types = {"T": TYPE_NAMES[s.dtype], "Id": s.ids or "int", "Loader": f"{loader}<Config>"}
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
        "TO_K": "to_k" in outputs,
        "TO_V": "to_v" in outputs,
        "CAPPED": s.capped,
        "SINKS": sinks,
        "SEGMENTS": s.ids is not None,
        "ADDITIVE": s.additive,
        "BITS": bits,
        "GROUP_SIZE": group_size,
    }
    strided = ("q", "k", "v") + SCALES_AND_BIASES * bool(bits) + ("cotangent",) * backward
    strided += ("mask",) * bool(s.mask)
    inputs = strided + ("statistics",) * backward + ("sinks",) * sinks
    inputs += SEGMENT_INPUTS * bool(s.ids)
    optional = ("mask", "sinks", *SEGMENT_INPUTS, "state", "to_k", "to_v")
    return Program(
        f"attention_{kernel}",
        (s.units.header, f"attention/{file}.h") + ("attention/quantized.h",) * bool(bits),
        struct("Config", types, choices),
        f"ops::attention_{file}<ops::Config>(args, place, memory);\n",
        inputs,
        outputs,
        shapes=("q", "k"),
        strides=strided,
        absent=tuple(name for name in optional if name not in inputs + outputs),
        settings=settings,
        memory_words=words,
        threads=tiling.simdgroups * SIMD,
        resident_groups=tiling.resident,
    )


def merge_splits(header: str, additive: bool, with_state: bool) -> Program:
    return Program(
        "merge_splits",
        (header, "attention/merge_splits.h"),
        struct("Config", {}, {"ADDITIVE": additive}),
        "ops::merge_splits<ops::Config>(args, place);\n",
        ("workspace",),
        ("output",) + ("state",) * with_state,
        shapes=("workspace",),
        absent=("state",) * (not with_state),
    )


def statistics(dtype: mx.Dtype, value_size: int, logsumexp: bool) -> Program:
    return Program(
        "attention_statistics",
        ("attention/statistics.h",),
        struct("Config", {"T": TYPE_NAMES[dtype]}, {"VALUE_SIZE": value_size}),
        "ops::attention_statistics<ops::Config>(args, place);\n",
        ("output", "cotangent", "state") + ("to_logsumexp",) * logsumexp,
        ("statistics",),
        shapes=("output",),
        strides=("output", "cotangent"),
        absent=("to_logsumexp",) * (not logsumexp),
    )


def summarize_segments(ids: str, settings: Fields) -> Program:
    return Program(
        "summarize_segments",
        ("attention/segments.h",),
        "",
        f"ops::summarize_segments<{ids}>(args, place);\n",
        ("ids",),
        ("summaries",),
        shapes=("ids",),
        settings=settings,
    )
