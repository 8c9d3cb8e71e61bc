"""The MSL text of each of MLX's primitives. `{0}` is its first operand.

The functions that MSL lacks are in `kernels/elementwise/`. For integers, `{T}` is the result's
type, and `{U}` an unsigned type in which the arithmetic wraps.
"""

import mlx.core as mx

from mlx_ops.runtime.dtypes import HALVES, is_float
from mlx_ops.runtime.program import TYPE_NAMES
from mlx_ops.tracing.graph import CannotTraceError, Primitive

# These give their input's elements in the same order.
RESHAPES = {"Copy", "ExpandDims", "Flatten", "Full", "Reshape", "Squeeze", "StopGradient"}
RESHAPES |= {"Unflatten"}

# The first argument of these primitives says which of several functions they are.
_VARIANTS = {
    "BitwiseBinary": ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"),
    "Equal": ("Equal", "ArrayEqual"),
    "Log": ("Log2", "Log10", "Log"),
    "Reduce": ("All", "Any", "Sum", "Prod", "Min", "Max"),
    "Sqrt": ("Sqrt", "Rsqrt"),
}

_ANY_TYPE = {
    "Equal": "{0} == {1}",
    "NotEqual": "{0} != {1}",
    "Less": "{0} < {1}",
    "LessEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterEqual": "{0} >= {1}",
    "LogicalAnd": "{0} && {1}",
    "LogicalOr": "{0} || {1}",
    "LogicalNot": "!{0}",
    "Select": "{0} ? {1} : {2}",
    "Maximum": "larger({0}, {1})",
    "Minimum": "smaller({0}, {1})",
    "Sign": "sign_of({0})",
    "FloorDivide": "floor_divide({0}, {1})",
    "Remainder": "floor_remainder({0}, {1})",
}

_SAME_NAME = "Ceil Cos Cosh Erf Exp Expm1 Floor Log Log10 Log1p Log2 Rsqrt Sigmoid Sin Sinh Sqrt"
_FLOATS = {
    **{name: name.lower() + "({0})" for name in (*_SAME_NAME.split(), "Tan", "Tanh")},
    "Add": "{0} + {1}",
    "Subtract": "{0} - {1}",
    "Multiply": "{0} * {1}",
    "Divide": "{0} / {1}",
    "Negative": "-{0}",
    "Square": "{0} * {0}",
    "Abs": "fabs({0})",
    "Round": "rint({0})",
    "Power": "pow({0}, {1})",
    "LogAddExp": "logaddexp({0}, {1})",
    "ArcSin": "asin({0})",
    "ArcCos": "acos({0})",
    "ArcTan": "atan({0})",
    "ArcTan2": "atan2({0}, {1})",
    "ArcSinh": "asinh({0})",
    "ArcCosh": "acosh({0})",
    "ArcTanh": "atanh({0})",
}

_INTEGERS = {
    "Add": "{T}({U}({0}) + {U}({1}))",
    "Subtract": "{T}({U}({0}) - {U}({1}))",
    "Multiply": "{T}({U}({0}) * {U}({1}))",
    "Negative": "{T}(0 - {U}({0}))",
    "Square": "{T}({U}({0}) * {U}({0}))",
    "Abs": "{0} > 0 ? {0} : {T}(0 - {U}({0}))",
    "Round": "{0}",
    "Power": "integer_power({0}, {1})",
    "BitwiseAnd": "{T}({0} & {1})",
    "BitwiseOr": "{T}({0} | {1})",
    "BitwiseXor": "{T}({0} ^ {1})",
    "LeftShift": "{T}({U}({0}) << ({1} & (8 * sizeof({U}) - 1)))",
    "RightShift": "{T}({0} >> ({1} & (8 * sizeof({U}) - 1)))",
}

# `pow` is slow, and these are the usual exponents.
POWERS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "sqrt({0})",
    -0.5: "rsqrt({0})",
    -1: "1.0f / {0}",
}

# These products are never fused into an addition, so every use of one sees the same number.
ROUNDED_PRODUCTS = {"Multiply": "rounded_product({0}, {1})", "Square": "rounded_product({0}, {0})"}


def files_for(backend: str) -> tuple[str, ...]:
    """The files of `kernels/` that these texts need."""
    return (*["elementwise/cuda_math.h"] * (backend == "cuda"), "elementwise/primitives.h")


def name_of(primitive: Primitive) -> str:
    variants = _VARIANTS.get(primitive.name)
    return primitive.name if variants is None else variants[primitive.arguments[0]]


def type_of(dtype: mx.Dtype) -> str:
    """The type in which a kernel computes with elements of `dtype`."""
    if dtype == mx.complex64:
        raise CannotTraceError("it uses complex numbers")
    return "float" if is_float(dtype) else TYPE_NAMES[dtype]


def text_of(name: str, dtype: mx.Dtype) -> str:
    """The text of an elementwise primitive whose result has this type."""
    own = type_of(dtype)
    if name == "AsType":
        if dtype in HALVES:
            return f"float({TYPE_NAMES[dtype]}(float({{0}})))"
        return "{0} != 0" if dtype == mx.bool_ else own + "({0})"
    text = _ANY_TYPE.get(name) or (_FLOATS if is_float(dtype) else _INTEGERS).get(name)
    if text is None:
        raise CannotTraceError.uses(name)
    return text.replace("{T}", own).replace("{U}", "uint64_t" if dtype.size == 8 else "uint32_t")
