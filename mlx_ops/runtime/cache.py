"""The cache of plans. The cache of kernels is in `launch.py`.

A plan is an op with its options, types and context fixed: its arguments are checked, and its
derivative rules are attached. It serves arrays of any size.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

T = TypeVar("T")

# Tracing a call costs about as much as this many replays save.
CALLS_BEFORE_TRACING = 32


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


class Replay:
    """Runs the plan `build(rank, *key)` on arrays of one shape, from a trace once that pays.

    MLX replays a traced call, rules and all, in a third of the time that it takes to build one.
    A shape that is seen only a few times, as that of a growing KV cache is, is never traced.
    """

    def __init__(self, shape: tuple[int, ...], build: Callable[..., Plan], *key: Any) -> None:
        self._plan = cached(build, len(shape), *key)
        self._calls = 0
        if 0 in shape or not self._plan.only_kernels:
            self.__dict__["run"] = self._plan.run

    def run(self, *arrays: mx.array) -> Any:
        self._calls += 1
        if self._calls <= CALLS_BEFORE_TRACING:
            return self._plan.run(*arrays)
        # The trace takes this method's place. Shapes share a plan, and MLX searches one
        # function's traces one by one, so each shape gets a function of its own.
        run = self._plan.run
        traced = self.__dict__["run"] = mx.compile(lambda *arrays: run(*arrays))
        return traced(*arrays)
