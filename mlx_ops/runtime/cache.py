"""The cache of plans. Kernels are cached in `launch.py`, and on disk in `kernel_cache.py`.

A plan is an op with its options, types and context fixed: its arguments are checked, and its
derivative rules are attached. It serves arrays of any size.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from mlx_ops.runtime import backends
from mlx_ops.runtime.backends import StreamOrDevice
from mlx_ops.runtime.internals import Trace, may_be_transformed

T = TypeVar("T")

# A trace costs about as much time as a few replays save, so a shape must recur before it gets one.
CALLS_BEFORE_TRACING = 4


def _build(build: Callable[..., T], *key: Any) -> T:
    return build(*key)


# `cached(build, *key)` is `build(*key)`, made once.
cached = lru_cache(4096)(_build)


class Plan(NamedTuple):
    """An op as a function of its arrays.

    Attributes:
        run: The function.
        only_kernels: Whether it holds nothing that `mx.compile` would fuse.
    """

    run: Callable[..., Any]
    only_kernels: bool


Build = Callable[..., Plan]


# For each op and shape, the number of calls so far, and then its trace. MLX replays a traced call
# in a quarter of the time that it takes to build one. A shape that is seen only a few times, as
# that of a growing KV cache is, is never traced.
_seen: dict[Any, int | Trace] = {}
_MAX_SHAPES = 4096


def clear() -> None:
    """Forget all plans, which hold on to the tuned choices that they were made with."""
    cached.cache_clear()
    _seen.clear()


def _plan_for(build: Build, options: tuple[Any, ...], arrays: tuple[mx.array, ...]) -> Plan:
    x = arrays[0]
    dtypes = (x.dtype,) if len(arrays) == 1 else tuple([array.dtype for array in arrays])
    return cached(build, backends.context_of(None), x.ndim, dtypes, *options)


def _traced(build: Build, options: tuple[Any, ...]) -> Trace:
    """The op, traced. MLX keeps a trace for each stream and type, so a replay checks neither.

    The trace gives None where the plan holds more than kernels, which `mx.compile` might fuse.
    """

    def trace(*arrays: mx.array) -> Any:
        plan = _plan_for(build, options, arrays)
        return plan.run(*arrays) if plan.only_kernels and arrays[0].size else None

    return Trace(trace)


def run(build: Build, options: tuple[Any, ...], stream: StreamOrDevice, *arrays: mx.array) -> Any:
    """Run the plan `build(context, rank, dtypes, *options)` on `arrays`.

    The rank is that of the first array. The plan may count on its stream being the default one.
    """
    if stream is not None:
        with mx.stream(stream):
            return run(build, options, None, *arrays)
    key = arrays[0].shape, backends.state.choice, build, options
    seen = _seen.get(key, 0)
    if type(seen) is Trace and (result := seen.replay(*arrays)) is not None:
        return result
    plan = _plan_for(build, options, arrays)
    if plan.only_kernels and type(seen) is int:
        if len(_seen) > _MAX_SHAPES:
            _seen.clear()
        traces = seen + 1 >= CALLS_BEFORE_TRACING and not may_be_transformed()
        _seen[key] = _traced(build, options) if traces else seen + 1
    return plan.run(*arrays)
