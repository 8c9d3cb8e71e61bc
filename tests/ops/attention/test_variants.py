"""`score_mod`, block masks, and the blocks that any mask lets the kernels skip."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.ops.attention import reference, summaries
from mlx_ops.runtime.backends import context_of
from mlx_ops.runtime.matrix import units_for
from tests.helpers import assert_close, coins, normal, pull
from tests.ops.attention.checking import Bias, check, documents, qkv


def grid(queries, keys, batch=1, heads=4):
    return np.ogrid[:batch, :heads, :queries, :keys]


def tempered(score, b, h, i, j, gain, table):
    """It is not linear in the score, reads `table` twice, and is NaN where `stripes` hides it."""
    return mx.tanh(score * gain) * 3 + table[h][(i + j) % 7] * mx.sqrt(j - 2.0) + table[0, b - 1]


def stripes(b, h, i, j, shown):
    return shown[h, i // 64, j // 64] & (j > 2) & ((i + j != 100) | (h != 1))


def every_option(queries, keys, dtype=mx.float32, **more):
    b, h, i, j = grid(queries, keys)
    gain, table = mx.array(0.5), normal((4, 7), dtype, 0.1)
    shown = np.array(coins((4, 3, 3), 0.6))
    return check(
        qkv(queries, keys, dtype=dtype, batch=1),
        dense={
            "mask": shown[h, i // 64, j // 64] & (j > 2) & ((i + j != 100) | (h != 1)),
            "curve": lambda z: (3 * np.tanh(z / 2), 1.5 / np.cosh(z / 2) ** 2),
            "to_scalar": lambda z: 3 * z / np.cosh(z / 2) ** 2,
            "biases": [Bias(1, (h, (i + j) % 7), np.sqrt(np.abs(j - 2))), Bias(1, (0, b - 1))],
        },
        score_mod=tempered,
        operands=(gain, table),
        mask=mlx_ops.block_mask(stripes, (1, 4, queries, keys), shown),
        softcap=4.0,
        sinks=normal((4,)),
        segments=documents(keys - 40, 35, 5, ids=[0, 1, -1]),
        return_logsumexp=True,
        **more,
    )


def test_both_functions_with_every_other_option(backend, monkeypatch):
    monkeypatch.setattr(reference, "TILE_ELEMENTS", 1 << 15)
    every_option(150, 150, window_size=99)


def test_indices_count_from_the_first_key_though_a_window_drops_some(backend, in_regions):
    every_option(60, 190, window_size=50)


@pytest.mark.kernels
def test_wide_heads(backend, sliced):
    every_option(70, 140, mx.bfloat16)


def later(b, h, i, j, offset):
    return j <= i + offset


@pytest.mark.kernels
def test_the_interior_loop_takes_the_full_blocks(backend, interior_loop):
    mask = mlx_ops.block_mask(later, (1, 1, 140, 300), 160)
    check(qkv(140, 300, 2, 1, dtype=mx.float16, batch=1), dense={"mask": "causal"}, mask=mask)


def sloped(score, b, h, i, j, slopes, offset):
    return score + slopes[h] * (j - i - offset)


@pytest.mark.kernels
def test_decoding_with_new_operands_and_lengths_compiles_nothing(programs):
    names = []
    for keys in (600, 601):
        _, h, _, j = grid(1, keys)
        check(
            qkv(1, keys, batch=1),
            dense={"mask": j <= keys - 50, "biases": [Bias(0, (h,), j - keys)]},
            backward=False,
            score_mod=sloped,
            operands=(normal((4,), std=0.001, seed=keys), keys),
            mask=mlx_ops.block_mask(later, (1, 1, 1, keys), keys - 50),
        )
        names.append({*programs})
        programs.clear()
    assert names[0] == names[1]


def test_a_score_mod_comes_before_a_mask_array(backend):
    _, h, i, j = grid(40, 40)
    mask, operands = normal((40, 40), std=1.0), (normal((4,), std=0.1), 0)
    dense = {"biases": [Bias(0, (h,), j - i)]}
    options = {"score_mod": sloped, "operands": operands, "backward": backend != "emulator"}
    check(qkv(40, 40, batch=1), dense=dense, mask=mask, **options)


def test_an_index_outside_an_operand_reads_its_last_element(backend):
    mask = mlx_ops.block_mask(
        lambda b, h, i, j, x: x[1000 * (j - 1), i - 3], (1, 1, 6, 3), mx.array([[0, 1], [1, 0]]) > 0
    )
    rows = [[0, 1, 0], [1, 0, 1], [0, 1, 0], [1, 0, 1], [0, 1, 0], [0, 1, 0]]
    assert mask.to_array()[0, 0].tolist() == (np.array(rows) > 0).tolist()
    assert mask.arrays["seeing_queries"].all()


def test_a_mask_of_one_head_is_the_same_for_all(backend):
    mask = mlx_ops.block_mask(lambda b, h, i, j: j <= i + 9 * (h + b), (1, 1, 20, 20))
    check(qkv(20, 20), dense={"mask": "causal"}, backward=False, mask=mask)


@pytest.mark.parametrize("most", [summaries.MAX_SCORES, 1])
def test_the_tables_of_a_block_mask(backend, monkeypatch, most):
    monkeypatch.setattr(summaries, "MAX_SCORES", most)
    shown = np.kron(np.array(coins((2, 1, 3, 36), 0.5)), np.ones((64, 64), bool))[..., :130, :2250]
    shown[0, 0, :64] = False
    shown[0, 0, 5, 2249] = shown[1, 0, 129, 70] = True
    shown[1, 0, 70, :] = False
    mask = mlx_ops.block_mask(lambda b, h, i, j, x: x[b, h, i, j], shown.shape, shown)
    cells = np.pad(shown, [(0, 0), (0, 0), (0, 62), (0, 54)], "edge").reshape(2, 1, 3, 64, 36, 64)
    flags = summaries.SHOWS * cells.any((3, 5)) + summaries.CHANGES * ~cells.all((3, 5))
    np.testing.assert_array_equal(mask.arrays["cells"], flags)
    np.testing.assert_array_equal(mask.arrays["seeing_queries"], shown.any(3))
    np.testing.assert_array_equal(mask.arrays["seen_keys"], shown.any(2))


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["bool", "added"])
def test_a_mask_array_is_not_read_where_its_table_says_so(own_kernels, backend, monkeypatch, kind):
    """The kernels get a true table, and a mask that is wrong in all of its empty and full cells."""
    shown = mx.tri(192, 192, 0, mx.bool_)
    on_the_diagonal = (mx.arange(192) // 64)[:, None] == mx.arange(192) // 64
    masks = [shown, mx.where(on_the_diagonal, shown, ~shown)]
    true, wrong = masks if kind == "bool" else [mx.where(x, 0, -math.inf) for x in masks]
    added = summaries.added

    def with_the_wrong_mask(*arguments):
        a = added(*arguments)
        return a | {"mask": wrong[None, None]}

    monkeypatch.setattr(summaries, "added", with_the_wrong_mask)
    arrays = qkv(192, 192, batch=1)
    got = mlx_ops.attention(*arrays, scale=0.25, mask=true)
    with mlx_ops.use_backend("reference"):
        assert_close(got, mlx_ops.attention(*arrays, scale=0.25, mask="causal"), atol=1e-6)


@pytest.mark.kernels
def test_segments_are_summarized_once_for_both_passes(programs):
    q, k, v = qkv(70, 70)
    mx.eval(pull(lambda q: mlx_ops.attention(q, k, v, scale=1, segments=documents(30, 40)), [q], q))
    assert [each.name for each in programs].count("summarize_segments") == 1


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [mx.int32, mx.int64, mx.uint32])
def test_the_summaries_in_plain_mlx_are_the_kernels(backend, dtype):
    ids = mx.array(np.random.default_rng(0).integers(-3, 70, (2, 50))).astype(dtype)[:, ::-1]
    units = units_for(mlx_ops.backend(), mx.float32)
    by_kernel = summaries._by_the_kernel(context_of(None), units, ids)
    np.testing.assert_array_equal(by_kernel, summaries.of_segments(ids))


@pytest.mark.parametrize(("queries", "keys"), [(150, 70), (70, 70), (9, 150)])
def test_queries_with_ids_of_their_own(backend, queries, keys):
    of_queries = documents(queries - 7, 3, 2, 2, ids=[1, 0, -1, 5]).astype(mx.int8)
    of_keys = mx.stack([documents(20, 30, keys - 50, ids=x) for x in ([0, 1, -1], [1, 4, 0])])
    check(qkv(queries, keys), segments=(of_queries, of_keys.astype(mx.int32)))


@pytest.mark.kernels
def test_an_operands_gradient_is_the_same_on_every_run(backend):
    q, k, v = qkv(*[2048 if backend == "gpu" else 40] * 2, batch=1)

    def loss(slopes):
        return mlx_ops.attention(q, k, v, scale=0.25, score_mod=sloped, operands=(slopes, 0)).sum()

    first, second = (np.array(mx.grad(loss)(normal((4,), std=0.01))) for _ in range(2))
    assert first.all()
    np.testing.assert_array_equal(first, second)


@pytest.mark.lazy
def test_memory_is_linear(backend):
    def peak(length):
        q, table = normal((1, 1, length, 16)), normal((32,))

        def loss(q, table):
            mask = mlx_ops.block_mask(later, (1, 1, length, length), 0)
            return mlx_ops.attention(
                q, q, q, scale=1, mask=mask, score_mod=bucketed, operands=[table]
            ).sum()

        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(mx.grad(loss, (0, 1))(q, table))
        return mx.get_peak_memory() - before

    def bucketed(score, b, h, i, j, table):
        return score + table[mx.minimum(abs(i - j), 31)]

    short, factor = (8192, 10) if backend == "gpu" else (768, 3)
    assert peak(short * factor) < 1.2 * factor * peak(short)


@pytest.mark.lazy
def test_a_block_mask_under_compile_vmap_and_checkpoint(backend):
    q, k, v = qkv(20, 20)

    def attend(q, mask):
        return mlx_ops.attention(q, k, v, scale=1, mask=mask)

    def shifted(offset, attend=attend):
        return attend(q, mlx_ops.block_mask(later, (1, 1, 20, 20), offset))

    wanted, offsets = mx.stack([attend(q, "causal"), attend(q, None)]), mx.array([0, 20])
    compiled = mx.compile(lambda offset: shifted(offset, mx.checkpoint(attend)))
    assert_close(mx.stack([*map(compiled, offsets)]), wanted, atol=1e-6)
    assert_close(mx.vmap(shifted)(offsets), wanted, atol=1e-6)


CAPTURED, ONES = mx.ones(1), (mx.ones((2, 2)),)
BAD_SCORE_MODS = [
    (3, (), TypeError, "score_mod must be a function"),
    (lambda score, b, h, i: score, (), TypeError, "score_mod must take score, b, h, i, j and 0"),
    (lambda score, b, h, i, j: score, ONES, TypeError, "score_mod must take .* 1 operand:"),
    (lambda s, b, h, i, j: i > j, (), TypeError, "score_mod must return a float, got .*bool"),
    (lambda s, b, h, i, j: (s, s), (), TypeError, "score_mod must return a float, got tuple"),
    (lambda s, b, h, i, j: s + CAPTURED, (), ValueError, "score_mod .* captures .* as an operand"),
    (lambda s, b, h, i, j: s if i > j else -s, (), ValueError, "score_mod .* reads the value"),
    (lambda s, b, h, i, j: s + mx.ones(2), (), ValueError, "score_mod .* no scalar"),
    (lambda s, b, h, i, j, x: s + x[i], ONES, ValueError, "score_mod .* indexing each"),
    (lambda s, b, h, i, j, x: mx.take(x, i), ONES, ValueError, "score_mod .* indexing each"),
    (lambda s, b, h, i, j, x: x[i, j, h], ONES, ValueError, "score_mod .* 3 indices"),
    (lambda s, b, h, i, j, x: x[i, s], ONES, ValueError, "score_mod .* not by integers"),
    (lambda s, b, h, i, j, x: x[i, :], ONES, ValueError, "score_mod .* slice"),
    (lambda s, *_: sum(s * n for n in range(2, 200)), (), ValueError, "score_mod .* limit is 200"),
    (lambda s, *_: s, ONES * 16, ValueError, "buffers for 15 operands"),
    (lambda s, *_: s, (mx.ones(0),), ValueError, "an operand must have 1 to"),
    (lambda s, *_: s, ONES[0], TypeError, "operands must be a tuple"),
    (None, ONES, ValueError, "operands are for score_mod"),
]


@pytest.mark.parametrize(("function", "operands", "kind", "message"), BAD_SCORE_MODS)
def test_a_bad_score_mod_is_named(backend, function, operands, kind, message):
    with pytest.raises(kind, match=rf"^\[attention\] .*{message}"):
        mlx_ops.attention(*qkv(4, 4), scale=1, score_mod=function, operands=operands)


@pytest.mark.parametrize(
    ("function", "shape", "kind", "message"),
    [
        (lambda i, j: i > j, (1, 1, 4, 4), TypeError, "mask_mod must take b, h, i, j and 0"),
        (lambda b, h, i, j: i - j, (1, 1, 4, 4), TypeError, "mask_mod must return a bool"),
        (lambda b, h, i, j: i > CAPTURED, (1, 1, 4, 4), ValueError, "mask_mod .* captures"),
        (lambda b, h, i, j: i > j, (4, 4), ValueError, r"shape must be \(B, H, L, S\)"),
        (lambda b, h, i, j: i > j, (1, 0, 4, 4), ValueError, "shape must have positive"),
    ],
)
def test_a_bad_block_mask_is_named(backend, function, shape, kind, message):
    with pytest.raises(kind, match=rf"^\[block_mask\] {message}"):
        mlx_ops.block_mask(function, shape)


@pytest.mark.parametrize("shape", [(1, 1, 4, 5), (1, 1, 1, 4), (3, 1, 4, 4), (1, 2, 4, 4)])
def test_a_block_mask_of_another_shape_is_refused(shape):
    with pytest.raises(ValueError, match=r"\[attention\] mask is a block mask of shape"):
        mlx_ops.attention(*qkv(4, 4), scale=1, mask=mlx_ops.block_mask(later, shape, 0))
