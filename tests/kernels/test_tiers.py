"""Both sides of every limit in the tuning tables, and what gets compiled."""

import re

import mlx.core as mx
import numpy as np
import pytest

import mlx_ops
from mlx_ops._selfcheck import oracle
from mlx_ops._selfcheck.oracle import exact
from mlx_ops._selfcheck.tiers import split_shape, tier_shapes
from mlx_ops.kernels import launch, plans
from mlx_ops.kernels.tuning import ANY, HOPPER, HOPPER_HALF, METAL, Tier, tuning_for
from tests.helpers import assert_close, normal, pull
from tests.rows import OPS, check_row_op

pytestmark = pytest.mark.kernels
DTYPES = pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)


def shapes(dtype, *kinds):
    table = tuning_for(mlx_ops.backend(), dtype.size)
    return sorted({shape for kind in kinds for shape in tier_shapes(table, getattr(table, kind))})


def teams(programs):
    return {
        team for program in programs for team in re.findall(r"#define TEAM (\w+)", program.header)
    }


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
    for shape in shapes(dtype, "sloped"):
        check_row_op("softmax", normal(shape, dtype), softcap=5.0)


@DTYPES
def test_cross_entropy_at_each_limit(backend, dtype):
    for rows, columns in shapes(dtype, "reduce", "write"):
        x, targets = (
            normal((rows, columns), dtype),
            mx.array(np.linspace(0, columns - 1, rows).astype(np.int32)),
        )
        loss, gradient = pull(
            lambda x, t=targets: mlx_ops.cross_entropy(x, t), [x], mx.ones((rows,))
        )
        want = oracle.cross_entropy(exact(x), exact(targets))
        assert_close(loss, want[0])
        assert_close(gradient, want[1])


@pytest.mark.parametrize("op", OPS)
def test_few_long_rows_are_split(programs, op):
    check_row_op(op, normal(split_shape(tuning_for(mlx_ops.backend())), mx.bfloat16))
    assert teams(programs) == {"SPLIT"}


def test_both_sides_of_the_split(programs):
    table = tuning_for(mlx_ops.backend())
    rows, columns = table.few_rows, table.long_row
    for shape, split in [
        ((rows - 1, columns + 1), True),
        ((rows, columns + 1), False),
        ((2, columns), False),
    ]:
        programs.clear()
        x = normal(shape)
        assert_close(mlx_ops.logsumexp(x, -1), oracle.logsumexp(exact(x)))
        assert (teams(programs) == {"SPLIT"}) == split


def test_peers_are_split_only_when_rows_are_very_few():
    for rows, team in [(15, "SPLIT"), (16, "PEERS")]:
        assert plans.choose_tier(HOPPER, HOPPER.forward, rows, 262144).team == team


@pytest.mark.parametrize(("major", "table"), [(8, METAL), (9, HOPPER), (10, HOPPER), (12, METAL)])
def test_a_card_gets_a_table_that_fits_its_threadgroup_memory(monkeypatch, major, table):
    monkeypatch.setattr(mx, "device_info", lambda _: {"compute_capability_major": major})
    assert tuning_for.__wrapped__("cuda") is table


def test_a_leading_axis_is_walked_in_place(programs):
    check_row_op("softmax", normal((600, 64)), axis=0)
    assert teams(programs) == {"COLUMNS"}


def test_threadgroups_wrap_into_a_second_grid_axis(programs, monkeypatch):
    monkeypatch.setattr(launch, "_GRID_WIDTH", 8)
    for shape in [(2500, 9), (21, 1500), (5, 40000)]:
        check_row_op("softmax", normal(shape))
    check_row_op("softmax", normal((21, 40, 32)), axis=1)
    x = normal((70001,))
    assert_close(mlx_ops.tanh(x), np.tanh(exact(x)))


def test_64_bit_columns(programs, monkeypatch):
    monkeypatch.setattr("mlx_ops.kernels.rows._LONG_INDEX", 0)
    check_row_op("softmax", normal((700, 401)), axis=None)
    assert "typedef int64_t Index" in programs[-1].header


@DTYPES
def test_growing_rows_compile_few_kernels(backend, programs, monkeypatch, dtype):
    monkeypatch.setattr(
        launch,
        "_build",
        lambda _, program: programs.append(program) or (lambda **_: [mx.array(0.0)]),
    )
    for length in range(1, 8193):
        mlx_ops.softmax(mx.zeros((1, length), dtype), -1, scale=1 / length)
    assert len(programs) == 8192
    assert len(set(programs)) + 1 <= 12  # Metal has another signature for under 8 elements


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
def test_plans_cover_their_rows(table, width):
    for tiers in (table.forward, table.backward, table.sloped, table.reduce, table.write):
        for rows, columns in [*tier_shapes(table, tiers), (3, 1), (1 << 33, 2)]:
            plan = plans.plan_rows(
                plans.choose_tier(table, tiers, rows, columns), rows, columns, width
            )
            lanes, height = plan.threads
            assert lanes * height % 32 == 0
            assert lanes * height <= plan.tier.threads <= (256 if table is METAL else 1024)
            assert plan.groups * height >= rows * plan.parts
            assert plan.looped or plan.parts * lanes * plan.chunks >= columns // width


@pytest.mark.parametrize("table", [HOPPER, HOPPER_HALF], ids=["hopper", "half"])
def test_checked_shapes_reach_every_tier(table):
    for tiers in (table.forward, table.backward, table.sloped, table.reduce, table.write):
        reached = {plans.choose_tier(table, tiers, *shape) for shape in tier_shapes(table, tiers)}
        assert reached >= set(tiers)


@pytest.mark.parametrize(
    "tier",
    [
        Tier(ANY, "PEERS", 16, 64, 32, 1, ahead=4096),
        Tier(ANY, "PEERS", 16, 64, 32, 3, ahead=4096),
        Tier(ANY, "PEERS", 16, 64, 32, 2, held=True),
        Tier(ANY, "GROUP", 8, 64, stashed=7, held=True, ahead=4096),
    ],
    ids=lambda tier: f"{tier.team}-{tier.stashed}",
)
def test_tiers_that_only_cuda_takes(backend, programs, monkeypatch, tier):
    """The emulator runs threadgroups one by one, so there the first peer stands in for the rest."""
    if backend == "gpu" and mlx_ops.backend() == "metal" and tier.team == "PEERS":
        pytest.skip("peers rely on what only CUDA promises")
    table = METAL._replace(forward=(tier,), backward=(tier,), sloped=(tier,), few_rows=0)
    monkeypatch.setattr("mlx_ops.kernels.rows.tuning_for", lambda *_: table)
    for shape in [(3, 9001), (1100, 1100)] if tier.team == "GROUP" else [(3, 9001)]:
        check_row_op("softmax", normal(shape, mx.bfloat16), mask="causal")
    for columns in (3001, 70001):
        check_row_op("softmax", normal((2 * columns + 1,))[1:].reshape(2, -1))
    assert teams(programs) == {tier.team}


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize("shape", [(3, 70001), (20, 30001), (20, 60001), (20, 100001)], ids=str)
def test_long_rows_with_every_option(backend, dtype, shape):
    mask, sinks = normal(shape[1:], dtype, seed=1), normal(shape[:1], seed=2)
    check_row_op("softmax", normal(shape, dtype), softcap=5.0, mask=mask, sinks=sinks)
    check_row_op("log_softmax", normal(shape, dtype), dtype=mx.float32, mask="causal")


@pytest.mark.gpu
def test_long_rows_in_turn_and_side_by_side(backend):
    """Launches that share an input or a compiled graph must not share a board."""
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
