"""A real model's logits through the kernels. Runs with `--logits FILE`."""

import mlx.core as mx
import pytest

from tests.ops.losses.test_cross_entropy import check
from tests.rows import OPS, check_row_op


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
def test_values_and_gradients(backend, request, dtype):
    if (path := request.config.getoption("logits")) is None:
        pytest.skip("no --logits file")
    saved = mx.load(path)
    logits = saved["logits"].astype(dtype)
    for op in OPS:
        check_row_op(op, logits)
    check(logits, saved["targets"], softcap=30.0)
