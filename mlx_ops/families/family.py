"""What a family of ops says of itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mlx_ops.families.benchmark import Case
from mlx_ops.families.check import Call, Check, Example
from mlx_ops.families.trial import Trial
from mlx_ops.runtime.tuned import Tunable


class Family(NamedTuple):
    """A family of ops. The functions that take an argument are given the backend's name.

    Attributes:
        name: Its folder in `ops/`.
        checks: Its ops beside their oracle and stock MLX, on shapes that reach every kernel. The
            self-check, the tests and the sanitizer run them.
        examples: Tiny calls that the tests put through every transform.
        awkward_calls: Odd offsets, strides and ragged ends, for the sanitizer.
        tunables: Its launch configs, and its choices between our kernel and MLX's.
        trials: How the tuner times each of those.
        benchmarks: What `python -m bench` times against stock MLX.
    """

    name: str
    checks: Callable[[str], Iterable[Check]]
    examples: Mapping[str, Example]
    awkward_calls: Callable[[], Iterable[Call]]
    tunables: Sequence[Tunable[Any]]
    trials: Callable[[str], Iterable[Trial]]
    benchmarks: Callable[[], Iterable[Case]]
