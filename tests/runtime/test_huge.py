"""Arrays past 32-bit offsets and grids. The last row must be right."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.measure.accuracy import exact
from mlx_ops.measure.timing import release
from tests.helpers import assert_close, normal, pull

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def room(backend):
    info = mx.device_info(mx.gpu)
    if info.get("total_memory", info.get("max_recommended_working_set_size")) < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    yield
    release()


def repeated(shape, seed=0):
    """An array whose rows repeat with a period of 7, so that a wrapped offset finds another."""
    pattern = normal((7, shape[1]), mx.bfloat16, seed=seed)
    x = mx.contiguous(mx.broadcast_to(pattern, (shape[0] // 7 + 1, *pattern.shape))).reshape(
        -1, shape[1]
    )
    return x[: shape[0]], exact(pattern[(shape[0] - 1) % 7])


def past_31_bits():
    x, last = repeated((80000, 36864))
    assert_close(mlx_ops.geglu(x, x)[-1], oracle.MAPS["gelu_approx"][0](last) * last)


def many_rows():
    x, last = repeated(((1 << 22) + 1, 1024))
    assert x.size > 1 << 32
    assert_close(mlx_ops.tanh(x)[-1], np.tanh(last))
    release()
    assert_close(mlx_ops.softmax(x, -1)[-1], oracle.softmax(last))
    release()
    centred = mlx_ops.fuse(lambda x: x - x.mean(-1, keepdims=True))
    assert_close(centred(x)[-1], last - last.mean(), atol=1e-5)
    cycles = oracle.logsumexp(exact(x[:7]), None) + np.log(len(x) / 7)
    assert_close(mlx_ops.logsumexp(x, dtype=mx.float32), cycles)


def long_rows():
    x, last = repeated((16385, 262144))
    assert_close(mlx_ops.softmax(x, -1)[-1], oracle.softmax(last))
    release()
    targets = mx.full((len(x),), 262143)
    loss, gradient = pull(lambda x: mlx_ops.cross_entropy(x, targets), [x], mx.ones((len(x),)))
    want = oracle.cross_entropy(last, np.array(262143))
    assert_close(loss[-1], want[0])
    assert_close(gradient[-1], want[1])


def test_last_rows(backend):
    """One test that frees as it goes, since parallel workers share the GPU's memory."""
    for check in (past_31_bits, many_rows, long_rows):
        release()
        check()
