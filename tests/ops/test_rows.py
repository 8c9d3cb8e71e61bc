"""Both sides of every limit in the tuning tables, and what gets compiled."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops.families import oracle
from mlx_ops.families.tiers import split_shape, strided_shapes, tier_shapes
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.rows import grid
from mlx_ops.ops.rows.launch_configs import ANY, HOPPER, HOPPER_HALF, METAL, Tier, table_for
from mlx_ops.runtime import backends, cache, launch
from tests.helpers import assert_close, normal, slow
from tests.ops.losses.test_cross_entropy import check as check_loss
from tests.rows import OPS, check_row_op

pytestmark = pytest.mark.kernels
DTYPES = pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)


def shapes(dtype, *kinds):
    table = table_for(mlx_ops.backend(), dtype.size)
    return sorted({shape for kind in kinds for shape in tier_shapes(table, getattr(table, kind))})


def schedules(programs):
    """The files of `kernels/rows/` that were launched."""
    return {Path(program.includes[-1]).stem for program in programs}


@DTYPES
@pytest.mark.parametrize("half", [0, 1])
def test_softmax_at_each_limit(backend, dtype, half):
    found = shapes(dtype, "forward", "backward")
    for shape in sorted(found, key=lambda shape: shape[1])[
        half * len(found) // 2 : (half + 1) * len(found) // 2
    ]:
        check_row_op("softmax", normal(shape, dtype))


@DTYPES
def test_capped_softmax_at_each_limit(backend, dtype):
    for shape in shapes(dtype, "masked_backward"):
        check_row_op("softmax", normal(shape, dtype), softcap=5.0)


@DTYPES
def test_cross_entropy_at_each_limit(backend, dtype):
    for rows, columns in shapes(dtype, "reduce", "map"):
        targets = mx.array(np.linspace(0, columns - 1, rows).astype(np.int32))
        check_loss(normal((rows, columns), dtype), targets)


@pytest.mark.parametrize("op", ["softmax", slow("log_softmax"), "logsumexp"])
def test_few_long_rows_are_split(programs, op):
    check_row_op(op, normal(split_shape(table_for(mlx_ops.backend())), mx.bfloat16))
    assert schedules(programs) == {"split"}


def test_both_sides_of_the_split(programs):
    table = table_for(mlx_ops.backend())
    rows, columns = table.few_rows, table.long_row
    for shape, split in [
        ((rows - 1, columns + 1), True),
        ((rows, columns + 1), False),
        ((2, columns), False),
    ]:
        programs.clear()
        x = normal(shape)
        assert_close(mlx_ops.logsumexp(x, -1), oracle.logsumexp(exact(x)))
        assert (schedules(programs) == {"split"}) == split


def test_two_launches_replace_cooperation_only_when_rows_are_very_few():
    for rows, schedule in [(15, "split"), (16, "cooperative")]:
        assert grid.choose_tier(HOPPER, HOPPER.forward, rows, 262144).schedule == schedule


@pytest.mark.parametrize(("major", "table"), [(8, METAL), (9, HOPPER), (10, HOPPER), (12, METAL)])
def test_a_card_gets_a_table_that_fits_its_threadgroup_memory(monkeypatch, major, table):
    monkeypatch.setattr(backends, "compute_capability", lambda: (major, 0))
    assert table_for("cuda").forward is table.forward


def test_a_leading_axis_is_read_in_place(programs):
    check_row_op("softmax", normal((600, 64)), axis=0)
    assert schedules(programs) == {"strided"}


@DTYPES
@pytest.mark.parametrize("half", [0, 1])
def test_strided_rows_at_each_limit(backend, dtype, half):
    shapes = strided_shapes(table_for(mlx_ops.backend(), dtype.size))
    for shape in shapes[half * len(shapes) // 2 : (half + 1) * len(shapes) // 2]:
        check_row_op("softmax", normal(shape, dtype), axis=0)


def test_strided_rows_partly_in_threadgroup_memory(programs, monkeypatch):
    table = METAL._replace(strided=(Tier(ANY, "strided", 16, 128, 1, 4, 2, lanes=2),))
    monkeypatch.setattr("mlx_ops.ops.rows.kernel.table_for", lambda *_: table)
    for op, length in zip(OPS, (1301, 300, 70), strict=True):
        check_row_op(op, normal((2, length, 40), mx.bfloat16), axis=1)
    assert schedules(programs) == {"strided"}


@pytest.fixture
def few_are_many(monkeypatch):
    tables = {size: table_for(mlx_ops.backend(), size)._replace(many_rows=2) for size in (2, 4)}
    monkeypatch.setattr("mlx_ops.ops.rows.kernel.table_for", lambda _, size: tables[size])


@pytest.mark.parametrize(
    ("columns", "dtype"),
    [
        (1, mx.bfloat16),
        (3, mx.float32),
        (12, mx.float16),
        (16, mx.float32),
        (65, mx.bfloat16),
        (127, mx.float32),
    ],
    ids=str,
)
def test_many_narrow_rows_are_staged(programs, few_are_many, columns, dtype):
    rows = 9000 // columns + 3  # Several threadgroups are full, and the last ends inside a pack.
    check_row_op("softmax", normal((1 + rows * columns,), dtype)[1:].reshape(rows, columns))
    assert schedules(programs) == {"staged"}


def test_staged_rows_under_other_ops(programs, few_are_many):
    x = normal((301, 37), mx.bfloat16)
    check_row_op("softmax", x, softcap=5.0, sinks=normal((301,)))
    check_row_op("logsumexp", x)
    check_loss(x, mx.arange(301) % 37, ignore_index=3, label_smoothing=0.1)
    assert schedules(programs) == {"staged"}


def test_both_sides_of_staging(programs):
    rows = table_for(mlx_ops.backend()).many_rows
    for shape, options, staged in [
        ((rows, 3), {}, True),
        ((rows - 1, 3), {}, False),
        ((rows, 3), {"mask": "causal"}, False),
        ((rows, 3), {"dtype": mx.float16}, False),
    ]:
        programs.clear()
        check_row_op("softmax", normal(shape), **options)
        assert (schedules(programs) == {"staged"}) == staged


def test_threadgroups_wrap_into_a_second_grid_axis(programs, monkeypatch):
    monkeypatch.setattr(launch, "GRID_WIDTH", 8)
    monkeypatch.setattr(launch, "GRID_HEIGHT", 2)
    for shape in [(2500, 9), (21, 1500), (5, 40000)]:
        check_row_op("softmax", normal(shape))
    check_row_op("softmax", normal((21, 40, 32)), axis=1)
    x = normal((70001,))
    assert_close(mlx_ops.tanh(x), np.tanh(exact(x)))


def test_indices_are_32_bit_until_an_array_needs_more(programs, monkeypatch):
    def run_each_engine():
        programs.clear()
        check_row_op("softmax", normal((70, 401)), axis=None)
        check_row_op("softmax", normal((2, 3, 5, 21)), mask="causal")
        check_row_op("softmax", normal((600, 64)), axis=0)
        x = normal((9, 5, 16)).swapaxes(0, 1)
        assert_close(mlx_ops.tanh(x), np.tanh(exact(x)))
        return {"typedef int64_t Offset" in program.definitions for program in programs}

    assert run_each_engine() == {False}
    monkeypatch.setattr(launch, "LARGE_ARRAY", 0)
    cache.clear()
    assert run_each_engine() == {True}


@DTYPES
def test_growing_rows_compile_few_kernels(backend, monkeypatch, dtype):
    keys = []
    monkeypatch.setattr(
        launch.Launcher, "bound", lambda self, *_: keys.append(self) or (lambda x: [x])
    )
    for length in range(1, 8193):
        mlx_ops.softmax(mx.zeros((1, length), dtype), -1, scale=1 / length)
    assert len(keys) == 8192
    assert len(set(keys)) + 1 <= 12  # Metal has another signature for under 8 elements


def test_new_scales_and_caps_compile_nothing(programs):
    x = normal((4, 50))
    for scale, cap in [(1.0, 30.0), (0.5, 50.0)]:
        mlx_ops.softmax(x, -1, scale=scale, softcap=cap)
        mlx_ops.softcap(x, cap)
    assert len(set(programs)) == 2


def test_nothing_is_launched_on_empty_arrays(programs):
    for shape in [(0, 3), (3, 0)]:
        x = mx.zeros(shape)
        mx.eval(
            mlx_ops.softmax(x, -1), mlx_ops.exp(x), mlx_ops.swiglu(x, x), mlx_ops.softmax_step(x)
        )
    assert not programs


@pytest.mark.parametrize("table", [METAL, HOPPER, HOPPER_HALF], ids=["metal", "hopper", "half"])
@pytest.mark.parametrize("width", [4, 8])
def test_launch_configs_cover_their_rows(table, width):
    for tiers in (table.forward, table.backward, table.masked_backward, table.reduce, table.map):
        for rows, columns in [*tier_shapes(table, tiers), (3, 1), (1 << 33, 2)]:
            config = grid.for_rows(
                grid.choose_tier(table, tiers, rows, columns), rows, columns, width
            )
            lanes, height = config.width, config.height
            assert lanes * height % 32 == 0
            assert lanes * height <= config.tier.threads <= (256 if table is METAL else 1024)
            assert config.groups * height >= rows
            assert (
                config.looped
                or config.splits * lanes * config.tier.values >= columns // width * width
            )


@pytest.mark.parametrize("table", [HOPPER, HOPPER_HALF], ids=["hopper", "half"])
def test_checked_shapes_reach_every_tier(table):
    for tiers in (table.forward, table.backward, table.masked_backward, table.reduce, table.map):
        reached = {grid.choose_tier(table, tiers, *shape) for shape in tier_shapes(table, tiers)}
        assert reached >= set(tiers)


@pytest.mark.parametrize(
    "tier",
    [
        Tier(ANY, "cooperative", 16, 64, 32, 1, prefetch=4096),
        Tier(ANY, "cooperative", 16, 64, 32, 3, prefetch=4096),
        Tier(ANY, "cooperative", 16, 64, 32, 2, register_tiles=1),
        Tier(ANY, "threadgroup", 8, 64, cached_tiles=7, register_tiles=1, prefetch=4096),
    ],
    ids=lambda tier: f"{tier.schedule}-{tier.cached_tiles}",
)
def test_tiers_that_only_cuda_takes(backend, programs, monkeypatch, tier):
    """The emulator runs threadgroups one by one, so there one split does the work of all."""
    if backend == "gpu" and mlx_ops.backend() == "metal" and tier.schedule == "cooperative":
        pytest.skip("cooperation relies on what only CUDA promises")
    table = METAL._replace(forward=(tier,), backward=(tier,), masked_backward=(tier,), few_rows=0)
    monkeypatch.setattr("mlx_ops.ops.rows.kernel.table_for", lambda *_: table)
    for shape in [(3, 9001), (1100, 1100)] if tier.schedule == "threadgroup" else [(3, 9001)]:
        check_row_op("softmax", normal(shape, mx.bfloat16), mask="causal")
    for columns in (3001, 70001):
        check_row_op("softmax", normal((2 * columns + 1,))[1:].reshape(2, -1))
    assert schedules(programs) == {tier.schedule.replace("threadgroup", "whole")}


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize("shape", [(3, 70001), (20, 30001), (20, 60001), (20, 100001)], ids=str)
def test_long_rows_with_every_option(backend, dtype, shape):
    mask, sinks = normal(shape[1:], dtype, seed=1), normal(shape[:1], seed=2)
    check_row_op("softmax", normal(shape, dtype), softcap=5.0, mask=mask, sinks=sinks)
    check_row_op("log_softmax", normal(shape, dtype), dtype=mx.float32, mask="causal")


@pytest.mark.gpu
def test_long_rows_in_turn_and_side_by_side(backend):
    """Launches that share an input or a compiled graph must not share a tag."""
    x = normal((33, 70001))
    step = mx.compile(
        lambda x: (
            [mlx_ops.softmax(x, -1, scale=s) for s in (1.0, 0.5) * 20] + [mlx_ops.log_softmax(x)]
        )
    )
    for scores in (x, -x):
        *results, last = step(scores)
        mx.eval(results, last)
        assert_close(last, oracle.log_softmax(exact(scores)))
        assert_close(results[1], oracle.softmax(exact(scores) / 2))
        assert all(mx.array_equal(result, results[i % 2]) for i, result in enumerate(results))
