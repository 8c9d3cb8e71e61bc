"""A matrix, or one for each group, that may be quantized."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.runtime.launch import Named

WEIGHT_PARTS = ("weight", "scales", "biases", "global_scale")
RUN = 32  # The kernels dequantize this many columns at a time.
_NVFP4_RANGE = 6 * 448  # the largest code times the largest scale


class Quantization(NamedTuple):
    """The options of `mx.quantize`."""

    group_size: int
    bits: int
    mode: str


class Weight(NamedTuple):
    """An array of floats, or what `mx.quantize` makes of one. The last two axes are a matrix.

    Attributes:
        arrays: `weight`, and for a quantized one `scales` and any of `biases` and `global_scale`.
        quantization: None if it holds floats.
    """

    arrays: Named
    quantization: Quantization | None = None

    @classmethod
    def among(cls, arrays: Mapping[str, Any], quantization: Quantization | None) -> "Weight":
        """The weight whose parts are among other arrays, as they are in a layer."""
        parts = {name: arrays[name] for name in WEIGHT_PARTS if arrays.get(name) is not None}
        return cls(parts, quantization)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of one matrix."""
        *_, rows, columns = self.arrays["weight"].shape
        return rows, columns * 32 // self.quantization.bits if self.quantization else columns

    def supports(self, dtype: mx.Dtype) -> bool:
        """Whether the kernels can load it as `dtype`, and MLX's product would have that type."""
        if self.quantization is None:
            return self.arrays["weight"].dtype == dtype
        floats = [self.arrays[name] for name in ("scales", "biases") if "biases" in self.arrays]
        return self.shape[1] % RUN == 0 and all(array.dtype == dtype for array in floats)

    def arguments(self) -> dict[str, Any]:
        """The keywords that describe it to MLX's functions for quantized matrices."""
        assert self.quantization is not None
        others = {name: array for name, array in self.arrays.items() if name != "weight"}
        return others | self.quantization._asdict()

    def dequantized(self, dtype: mx.Dtype | None = None) -> mx.array:
        """Its floats, by MLX's own op."""
        if self.quantization is None:
            return self.arrays["weight"]
        return mx.dequantize(self.arrays["weight"], **self.arguments(), dtype=dtype)


def matrix_text(
    name: str, parts: tuple[str, ...], quantization: Quantization | None, index: str, rows: str
) -> str:
    """The expression for matrix number `index`, whose arrays a kernel has as `NAME_PART`."""
    size = f"{index}, {rows}, args.{name}_columns"
    if quantization is None:
        return f"ops::matrix_at(args.{name}_weight, {size})"
    biases = "biases" if "biases" in parts else "scales"
    has_factor = "global_scale" in parts
    factor = f"args.{name}_global_scale[{index}] / {_NVFP4_RANGE}.0f" if has_factor else "1.0f"
    group_size, bits, mode = quantization
    return (
        f"ops::quantized_at<{bits}, {group_size}, ops::{mode.upper()}>("
        f"args.{name}_weight, args.{name}_scales, args.{name}_{biases}, {size}, {factor})"
    )
