"""Kernel text, and the direction of imports."""

import re
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_ops
from mlx_ops.runtime import source

PACKAGE = Path(mlx_ops.__file__).parent
FOLDERS = ("lm", "testing", "tuner", "families", "measure", "patching", "ops", "tracing", "runtime")
HEADERS = sorted(
    path.relative_to(source.KERNELS).as_posix()
    for path in source.KERNELS.glob("*/**/*.h")
    if not re.search("cuda|addresses", path.relative_to(source.KERNELS).as_posix())
)


def test_each_file_is_expanded_once():
    text = source.expanded(("softmax/softmax.h", "rows/split.h", "rows/whole.h"))
    assert text.count("struct Score {") == text.count("struct Row {") == 1
    assert not re.search(r"#include|#pragma once|//", text)


@pytest.mark.parametrize("header", HEADERS)
def test_each_file_includes_what_it_uses(emulator, header):
    multiplies = (
        re.search('"[./]+(matrix|matmul)/', (source.KERNELS / header).read_text()) is not None
    )
    multiplies |= header.startswith(("attention", "matrix", "matmul", "recurrent"))
    # The launcher chooses among several forms of these two.
    chosen = ["matrix/metal.h"] * multiplies + ["recurrent/direct.h"] * ("recurrent" in header)
    text = source.expanded(("metal.h", *chosen, header))
    kernel = emulator.metal_kernel(
        name="alone", input_names=["x"], output_names=["y"], source="y[0] = x[0];", header=text
    )
    call = {"output_shapes": [(1,)], "output_dtypes": [mx.float32], "threadgroup": (1, 1, 1)}
    assert kernel(inputs=[mx.ones(1)], grid=(1, 1, 1), **call)[0].item() == 1


@pytest.mark.parametrize("folder", FOLDERS[1:])
def test_nothing_imports_what_is_above_it(folder):
    above = "|".join(FOLDERS[: FOLDERS.index(folder)])
    for path in (PACKAGE / folder).rglob("*.py"):
        assert not re.search(rf"mlx_ops(\.| import )({above})\b", _imports(path)), path
        assert not re.search("mlx_lm|mlx_vlm", _imports(path)), path


def _imports(path):
    return "\n".join(re.findall(r"^ *(?:from|import) .*|import_module.*", path.read_text(), re.M))


def test_the_runtime_names_no_op():
    """A dry run has a stand-in for MLX's own attention, which is no op of ours."""
    ops = "softmax|(?<!scaled_dot_product_)attention|lora|entropy|divergence|logsumexp|expert"
    for path in (PACKAGE / "runtime").rglob("*.py"):
        assert not re.search(ops, path.read_text(), re.IGNORECASE), path.name
