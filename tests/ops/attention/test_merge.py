"""merge_attention."""

import mlx.core as mx
import pytest

import mlx_ops
from tests.helpers import coins, normal
from tests.ops.attention.checking import check, qkv


def in_two_parts(q, k, v, mask, sinks=None, **options):
    first, second = slice(13), slice(13, None)
    a, b = (
        mlx_ops.attention(q, k[:, :, keys], v[:, :, keys], mask=mask[:, keys], sinks=s, **options)
        for keys, s in ((first, sinks), (second, None))
    )
    return mlx_ops.merge_attention(a, b)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
@pytest.mark.parametrize("sinks", [None, normal((4,), std=1.0)], ids=["plain", "sinks"])
def test_two_parts_give_the_whole_and_its_gradients(backend, dtype, sinks):
    mask = coins((20, 30))
    mask[0], mask[1, :13], mask[2, 13:] = False, False, False
    arrays = qkv(20, 30, dtype=dtype)
    check(arrays, attention=in_two_parts, mask=mask, sinks=sinks, return_logsumexp=True)


def test_a_far_larger_logsumexp_takes_all_the_weight(backend):
    a, b = (mx.ones((1, 2)), mx.array([1e30])), (mx.zeros((1, 2)), mx.array([-1e30]))
    output, logsumexp = mlx_ops.merge_attention(a, b)
    assert output.tolist() == [[1, 1]]
    assert logsumexp.tolist() == a[1].tolist()


def test_empty(backend):
    pair = mx.zeros((0, 4, 3, 8), mx.float16), mx.zeros((0, 4, 3))
    merged = mlx_ops.merge_attention(pair, pair)
    assert [(a.shape, a.dtype) for a in merged] == [(a.shape, a.dtype) for a in pair]


@pytest.mark.parametrize(
    ("b", "error", "message"),
    [
        (mx.ones((2, 3)), TypeError, "b must be a pair"),
        ((mx.ones((2, 3)), mx.ones((2, 1))), ValueError, "the logsumexp of b"),
        ((mx.ones((2, 4)), mx.ones(2)), ValueError, "a and b must have one shape"),
        ((mx.ones((2, 3), mx.int32), mx.ones(2)), TypeError, "b must hold floats"),
    ],
)
def test_bad_arguments(backend, b, error, message):
    with pytest.raises(error, match=rf"^\[merge_attention\] {message}"):
        mlx_ops.merge_attention((mx.ones((2, 3)), mx.ones(2)), b)
