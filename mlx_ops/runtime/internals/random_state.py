"""Takes a key from MLX's global random state, and puts that state back."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, cast

import mlx.core as mx

from mlx_ops.runtime.internals.assumptions import assumption


def _next_key() -> mx.array:
    return mx.random.split(cast(Any, mx.random).state[0])[1]


@assumption("dropout draws other masks than stock's from the same seed")
def _the_next_key_is_known() -> bool:
    """The test runs in a thread of its own, whose random state is not the user's."""

    def draws_with_it() -> bool:
        with mx.stream(mx.cpu):
            key = _next_key()
            return bool(mx.random.uniform() == mx.random.uniform(key=key))

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(draws_with_it).result()


def take_key() -> mx.array:
    """The key that the next random op would take. The global state moves on as for that op."""
    if not _the_next_key_is_known():
        return mx.random.randint(0, 2**31 - 1, (2,)).astype(mx.uint32)
    key = _next_key()
    mx.random.uniform()
    return key


def _current_seed() -> int:
    high, low = cast(Any, mx.random).state[0].tolist()
    return int(high << 32 | low)


@assumption("verifying a patch on example inputs seeds MLX's random numbers with 0")
def _the_state_is_a_seed() -> bool:
    def reads_it_back() -> bool:
        with mx.stream(mx.cpu):
            mx.random.seed(seed := 2**63 + 5)
            return _current_seed() == seed

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(reads_it_back).result()


@contextmanager
def restoring_the_state() -> Iterator[None]:
    """The random numbers that are drawn inside it will be drawn again after it."""
    mx.random.seed(seed := _current_seed() if _the_state_is_a_seed() else 0)
    try:
        yield
    finally:
        mx.random.seed(seed)
