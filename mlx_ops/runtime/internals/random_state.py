"""Takes a key from MLX's global random state."""

from concurrent.futures import ThreadPoolExecutor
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
