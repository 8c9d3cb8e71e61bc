"""The tiers and shapes with which the families that use the row engine are tuned."""

import itertools
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_ops.families import trial
from mlx_ops.ops.rows import launch_configs as configs
from mlx_ops.ops.rows.launch_configs import ANY, NEAR, Tier
from mlx_ops.runtime.backends import has_bulk_prefetch, has_large_threadgroup_memory
from mlx_ops.runtime.launch import Shape

_LONGEST_FOR_LANES = 2048
_SHORTEST_FOR_THREADGROUPS = 512
_SHORTEST_FOR_CACHES = 16384
_LONGEST_STRIDED = 8192


def _plain_tiers(backend: str, kind: str) -> Iterator[Tier]:
    """The tiers that any GPU can run. Metal promises only 256 threads in a threadgroup."""
    if kind.startswith("strided"):
        for values, lanes in itertools.product((16, 32), (4, 8, 16)):
            yield Tier(ANY, "strided", values, 256, resident=512, lanes=lanes)
        return
    for values in (8, 16, 32):
        yield Tier(ANY, "lanes", values, 128 if backend == "cuda" else 256, resident=768)
    for values, threads in itertools.product((8, 16, 32), (128, 256)):
        yield Tier(ANY, "threadgroup", values, threads, resident=768)
    if backend == "cuda":
        yield from (Tier(ANY, "threadgroup", 16, threads) for threads in (512, 1024))
    if kind.startswith("map"):
        yield Tier(ANY, "split", 16, 256, splits=16)


def _hopper_tiers(kind: str, itemsize: int) -> Iterator[Tier]:
    """The tiers that use its prefetches and its large threadgroup memory."""
    for tier in configs.default_tiers(configs.table_for("cuda", itemsize), kind):
        yield tier._replace(limit=ANY)
    if kind in ("forward", "backward"):
        for values, threads in ((16, 256), (32, 512)):
            yield Tier(ANY, "threadgroup", values, threads, resident=512, prefetch=NEAR)


def _suits(tier: Tier, length: int) -> bool:
    if tier.schedule == "strided":
        return True
    if tier.schedule == "lanes":
        return length <= _LONGEST_FOR_LANES
    whole = tier.schedule == "threadgroup" and not tier.cached_tiles
    return length >= (_SHORTEST_FOR_THREADGROUPS if whole else _SHORTEST_FOR_CACHES)


def buckets(backend: str, kind: str, dtype: mx.Dtype) -> Iterator[tuple[str, Shape, list[Any]]]:
    """For each bucket of a kind of row op: its name, its rows and columns, and the tiers to try."""
    if kind == "split":
        sizes = itertools.product((8, 16, 32), (32, 64, 256))
        tiers = [Tier(ANY, "split", values, 256, splits) for values, splits in sizes]
        yield (
            "any",
            (4, 4 * configs.table_for(backend).long_row),
            [tier._asdict() for tier in tiers],
        )
        return
    if kind == "narrow":
        prefetch, stagings = (
            NEAR * has_bulk_prefetch(backend),
            ((16, 128), (16, 256), (32, 64), (64, 64)),
        )
        tiers = [Tier(ANY, "staged", *size, prefetch=prefetch) for size in stagings]
        tiers = [tier for tier in tiers if tier.values * tier.threads * dtype.size < 1 << 14]
        rows = max(trial.large_size() // 33, configs.table_for(backend).many_rows)
        yield "any", (rows, 33), [tier._asdict() for tier in tiers]
        return
    tiers = list(_plain_tiers(backend, kind))
    if has_large_threadgroup_memory(backend):  # There, few plain tiers can compete with its own.
        tiers = list(dict.fromkeys([*_hopper_tiers(kind, dtype.size), *tiers[1::4]]))
    for length in configs.LENGTHS:
        if length <= _LONGEST_STRIDED or not kind.startswith("strided"):
            candidates = [tier._asdict() for tier in tiers if _suits(tier, length)]
            yield str(length), (trial.large_size() // length, length), candidates


def compared_shapes() -> dict[str, Shape]:
    """The rows and columns at which each bucket of `row_bucket` is compared with MLX."""
    return {
        f"{length} {name}": (max(size // length, 4), length)
        for length in configs.LENGTHS
        for name, size in trial.compared_sizes().items()
    }
