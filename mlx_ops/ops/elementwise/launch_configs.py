"""The launch config of every map."""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.runtime.backends import Context, has_bulk_prefetch
from mlx_ops.runtime.launch import SIMD
from mlx_ops.runtime.tuned import Tunable, max_threads, require, require_counts

FILES = ("elementwise/activations.h", "elementwise/map.h")


class MapConfig(NamedTuple):
    """The threads in a threadgroup, and the 16-byte loads that each makes over all inputs."""

    threads: int = 256
    loads: int = 4


def _parse(backend: str, dtype: mx.Dtype, bucket: str, choice: Any) -> MapConfig:
    config = MapConfig(*choice)
    require_counts(*config)
    require(
        config.threads % SIMD == 0 and config.threads <= max_threads(backend),
        f"its threads must be a multiple of {SIMD}, up to {max_threads(backend)}",
    )
    require(config.loads <= 16, "a thread holds at most 16 loads")
    return config


TUNABLE = Tunable("maps", ("elementwise/map.h",), _parse)


def config_for(context: Context, dtype: mx.Dtype) -> MapConfig:
    return TUNABLE.choices(context, dtype).get("any", MapConfig())


def prefetch_bytes(backend: str) -> int:
    """How far a prefetch runs ahead of the reads, over all inputs. This is measured on an H100."""
    return 1 << 20 if has_bulk_prefetch(backend) else 0
