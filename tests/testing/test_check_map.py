"""check_map."""

import re

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.testing import check_map
from tests.ops.elementwise.test_define_map import SOFTPLUS, blend, softplus

POWER = {
    "inputs": ("x", "y"),
    "parameters": ("k",),
    "msl": "k * pow(x, y)",
    "derivative": ("k * y * pow(x, y - 1)", "k * pow(x, y) * log(x)"),
    "reference": lambda x, y, k: k * mx.exp(y * mx.log(x)),
}


@pytest.mark.kernels
def test_right_maps_pass(backend):
    steps = mlx_ops.define_map(
        "steps",
        msl="floor(x) + tan(x)",
        derivative="1 + tan(x) * tan(x)",
        reference=lambda x: mx.floor(x) + mx.tan(x),
    )
    for op in (softplus, blend, steps, mlx_ops.gelu, mlx_ops.log):
        check_map(op)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("definition", "part"),
    [
        (SOFTPLUS | {"msl": "1.001 * (max(x, 0) + log1p(exp(-fabs(x))))"}, "the value"),
        (SOFTPLUS | {"derivative": "sigmoid(-x)"}, "the derivative for x"),
        (
            POWER | {"derivative": (POWER["derivative"][0], "pow(x, y) * log(x)")},
            "the derivative for y",
        ),
    ],
)
def test_it_says_which_part_disagrees(backend, definition, part):
    with pytest.raises(AssertionError, match=rf"in wrong, {part} disagrees .* at x = -?\d"):
        check_map(mlx_ops.define_map("wrong", **definition))


def test_without_a_gpu_it_finds_an_overflow_in_the_emulator(emulator):
    with mx.stream(mx.cpu), pytest.raises(AssertionError, match="the kernel gives inf") as caught:
        check_map(mlx_ops.define_map("naive", **SOFTPLUS | {"msl": "log1p(exp(x))"}))
    assert 88 < float(re.search(r"x = (\S+):", str(caught.value))[1]) < 95


@pytest.mark.kernels
def test_given_parameters_are_used(backend):
    op = mlx_ops.define_map(
        "fixed", parameters=("k",), msl="2 * x", derivative="2", reference=lambda x, k: k * x
    )
    check_map(op, k=2)
    with pytest.raises(AssertionError, match=r"k = 0\.7"):
        check_map(op)


def test_another_function_is_refused():
    with pytest.raises(TypeError, match=r"\[check_map\] op must come from define_map"):
        check_map(mx.exp)
