"""A matrix, or one for each group, that may be quantized."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.runtime.launch import Named
from mlx_ops.runtime.verification.examples import Maker

WEIGHT_FIELDS = ("weight", "scales", "biases", "global_scale")
RUN = 32  # The kernels dequantize this many columns at a time.
_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")  # in the order of kernels/matrix/dequantize.h
_NEUTRAL_GLOBAL_SCALE = 6 * 448  # the largest code of nvfp4 times its largest scale


class Quantization(NamedTuple):
    """The options of `mx.quantize`."""

    group_size: int
    bits: int
    mode: str

    def choices(self) -> dict[str, int]:
        """The compile-time choices of a kernel that dequantizes."""
        return {"BITS": self.bits, "GROUP_SIZE": self.group_size, "MODE": _MODES.index(self.mode)}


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
        """The weight whose arrays are among other arrays, as they are in a layer."""
        own = {name: arrays[name] for name in WEIGHT_FIELDS if arrays.get(name) is not None}
        return cls(own, quantization)

    @classmethod
    def of(cls, layer: Any) -> "Weight":
        """The weight of a linear layer of any kind, dense or quantized."""
        if layer.get("scales") is None:
            return cls({"weight": layer["weight"]})
        return cls.among(layer, Quantization(layer.group_size, layer.bits, layer.mode))

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of one matrix."""
        *_, rows, columns = self.arrays["weight"].shape
        return rows, columns * 32 // self.quantization.bits if self.quantization else columns

    @property
    def floats(self) -> tuple[str, ...]:
        """The names of the arrays whose type decides that of MLX's product."""
        if self.quantization is None:
            return ("weight",)
        return ("scales", "biases") if "biases" in self.arrays else ()

    def cast(self, dtype: mx.Dtype) -> "Weight":
        floats = {name: self.arrays[name].astype(dtype) for name in self.floats}
        return self._replace(arrays=self.arrays | floats)

    def supports(self, dtype: mx.Dtype) -> bool:
        """Whether the kernels can load it as `dtype`, and MLX's product would have that type."""
        has_whole_runs = self.quantization is None or self.shape[1] % RUN == 0
        return has_whole_runs and all(self.arrays[name].dtype == dtype for name in self.floats)

    def arguments(self) -> dict[str, Any]:
        """The keywords that describe it to MLX's functions for quantized matrices."""
        assert self.quantization is not None
        others = {name: array for name, array in self.arrays.items() if name != "weight"}
        return others | self.quantization._asdict()

    def dequantized(self, dtype: mx.Dtype | None = None) -> mx.array:
        """The weight as floats, by MLX's own op."""
        if self.quantization is None:
            return self.arrays["weight"]
        return mx.dequantize(self.arrays["weight"], **self.arguments(), dtype=dtype)

    def example(self, make: Maker, *shape: int) -> Named:
        """The arrays of a random weight of this kind and that shape, for verification."""
        dtype = self.arrays.get("biases", self.arrays["weight"]).dtype
        floats = make.normal(shape, mx.float32, shape[-1] ** -0.5)
        if self.quantization is None:
            return {"weight": floats.astype(dtype)}
        floats = floats.astype(dtype) if "biases" in self.arrays else floats
        found = dict(zip(WEIGHT_FIELDS, mx.quantize(floats, *self.quantization), strict=False))
        if (scale := self.arrays.get("global_scale")) is not None:
            found["global_scale"] = make.uniform(scale.shape, 0.5, 2) * _NEUTRAL_GLOBAL_SCALE
        return found
