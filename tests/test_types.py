"""What an editor and a type checker see of the public functions."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

import mlx_ops
from tests.pages import ROOT

PROGRAM = """
import mlx.core as mx
import mlx_ops
x = mx.zeros((1, 1, 2, 8))
mlx_ops.attention(x, x, x, scale=1.0, mask="causal")
mlx_ops.attention(x, x, x, scale=1.0, mask="casual")  # wrong
mlx_ops.softmax(x, mask="casual")  # wrong
mlx_ops.cross_entropy(x, x, reduction="mean")
mlx_ops.cross_entropy(x, x, reduction="avg")  # wrong
mlx_ops.linear_divergence(x, x, x, x, kind="kl")  # wrong
mlx_ops.exp(x, stream=mx.cpu).sum()
mlx_ops.exp(x, x)  # wrong
"""


@pytest.mark.parametrize("name", sorted(set(mlx_ops.__all__) - {"optimizers"}))
def test_its_name_and_its_docstring_are_in_the_source(name):
    (node,) = ast.parse(inspect.getsource(getattr(mlx_ops, name))).body
    assert node.name == name
    assert ast.get_docstring(node)


def test_the_type_checker_refuses_a_wrong_option():
    pytest.importorskip("mypy")
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--config-file=",
        "--follow-imports=silent",
        "-c",
        PROGRAM,
    ]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}
    assert set(map(int, re.findall(r"<string>:(\d+): error", printed))) == wrong, printed
