"""Time softmax under many tiers, to fill a table in `mlx_ops/runtime/tuning.py`."""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import mlx.core as mx

import mlx_ops
from bench import harness, tables
from bench.case import Case, fit, normals
from mlx_ops.runtime import cache, rows
from mlx_ops.runtime.tuning import ANY, Tier, tuning_for
from mlx_ops.testing import parallel, stock

_MIB = 1 << 20
_CACHE_BYTES = 224 << 10  # for all the threadgroups on a Hopper multiprocessor
_LENGTHS = {
    "lanes": (64, 256, 1024),
    "threadgroup": (1024, 4099, 8192, 16384, 32768, 50257),
    "cooperative": (50257, 131072, 262144),
}


class Trial(NamedTuple):
    tier: Tier
    backward: bool
    dtype: mx.Dtype


def _tiers(cuda: bool, bytes_a_value: int) -> Iterator[Tier]:
    near = 3 * _MIB // 2 if cuda else 0
    for values in (8, 16, 32):
        yield Tier(ANY, "lanes", values, 128, prefetch=near)
        for threads in (256, 512, 1024) if cuda else (256,):
            yield Tier(
                ANY, "threadgroup", values, threads, resident=max(threads, 512), prefetch=near
            )
    if not cuda:
        return
    for threads, resident, kept in ((256, 768, 0), (256, 1024, 0), (512, 512, 1)):
        values = 32 if bytes_a_value == 2 else 16
        cached = _CACHE_BYTES // (resident * values * bytes_a_value)
        tier = Tier(ANY, "threadgroup", values, threads, 1, cached, kept, resident)
        yield from (tier._replace(prefetch=distance) for distance in (0, near))
        yield from (
            tier._replace(schedule="cooperative", splits=32, prefetch=n * _MIB)
            for n in (11, 14, 18)
        )


def _trials() -> list[Trial]:
    return [
        Trial(tier, backward, dtype)
        for backward, dtype in itertools.product((False, True), (mx.float32, mx.bfloat16))
        for tier in _tiers(mlx_ops.backend() == "cuda", dtype.size * (1 + backward))
    ]


def under(tier: Tier, function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """`function`, with every row op that it runs on one tier."""
    tiers = (tier,)
    table = tuning_for(mlx_ops.backend())._replace(
        forward=tiers, backward=tiers, masked_backward=tiers, reduce=tiers, map=tiers, few_rows=0
    )

    def call(*inputs: mx.array) -> mx.array:
        cache.cached.cache_clear()  # It holds plans from other tables.
        with patch.object(rows, "tuning_for", lambda *_: table):
            return function(*inputs)

    return mx.compile(call)


def _case(trial: Trial, shape: tuple[int, ...]) -> Case:
    def task(softmax: Callable[..., mx.array]) -> Callable[..., mx.array]:
        return lambda g, x: stock.with_backward(softmax)(g, x)[trial.backward]

    return Case(
        "backward" if trial.backward else "forward",
        str(trial.tier[1:-1]),
        shape,
        trial.dtype,
        partial(normals, trial.dtype, shape, shape),
        under(trial.tier, task(lambda x: mlx_ops.softmax(x, -1))),
        task(stock.softmax),
        batch=10,
    )


def _prepare(rank: int, jobs: int) -> Iterator[harness.Timer]:
    for trial in _trials()[rank::jobs]:
        for length in _LENGTHS[trial.tier.schedule]:
            harness.check(_case(trial, (9, length)))
            timed = _case(trial, fit((1 << 27) // length, length))._replace(stock=None)
            yield partial(harness.measured, timed, 2)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.tune", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile")
    parser.add_argument("--json", type=Path, help="write every result here")
    options = parser.parse_args()
    if mlx_ops.backend() == "reference":
        parser.error("there are no kernels to tune on the reference backend")
    results = parallel.run(
        _prepare, sum(len(_LENGTHS[t.tier.schedule]) for t in _trials()), options.jobs
    )
    if options.json:
        options.json.write_text(json.dumps(results))
    results.sort(key=lambda r: (r["group"], r["dtype"], r["shape"][1], r["ours_us"]))
    print(f"The best ({', '.join(Tier._fields[1:-1])}) for each shape:")
    for group, same in itertools.groupby(results, lambda r: r["group"]):
        best = [
            next(each) for _, each in itertools.groupby(same, lambda r: (r["dtype"], r["shape"]))
        ]
        print(f"\n{group}\n{tables.table(best)}")


if __name__ == "__main__":
    main()
