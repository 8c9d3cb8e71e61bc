"""Gives ops the choices that `python -m mlx_ops tune` has made for this device.

Shapes fall into buckets, and a kernel has at most one choice for each bucket and type. A bucket
without a choice runs with the default.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import mlx.core as mx

from mlx_ops.runtime import backends, cache, source, tuning_file
from mlx_ops.runtime.backends import Context
from mlx_ops.runtime.cache import cached
from mlx_ops.runtime.matrix import MatrixUnits
from mlx_ops.runtime.tuning_file import Entries, Entry

T = TypeVar("T")

BUILTIN, KERNEL = "mlx", "ours"
LARGE = 1 << 22  # the elements from which a call's time is no longer mostly the host's

# For each of the tuner's trials in progress, the choices that replace stored ones, by their key.
_overrides: list[Mapping[str, Mapping[str, Any]]] = []


@dataclass(frozen=True, eq=False)
class Tunable(Generic[T]):
    """A kernel's launch config, which the tuner may choose for each element size and bucket.

    Attributes:
        name: Its name in the tuning file and in the tuner's output.
        files: The kernel's files in `kernels/`. An edit to their code discards its choices.
        parse: Makes a config from the backend, the type, a bucket and a stored choice. It raises
            ValueError or TypeError for one that the kernel cannot run with.
        units: Gives its matrix units for a backend and a type. Their file counts among its own.
    """

    name: str
    files: tuple[str, ...]
    parse: Callable[[str, mx.Dtype, str, Any], T]
    units: Callable[[str, mx.Dtype], MatrixUnits | None] = lambda backend, dtype: None

    def key(self, dtype: mx.Dtype) -> str:
        return f"{self.name}, {8 * dtype.size}-bit"

    def choices(self, context: Context, dtype: mx.Dtype) -> Mapping[str, T]:
        """The config of each bucket that has one."""
        return cached(Tunable._load, self, context, dtype)

    def _digest(self, backend: str, dtype: mx.Dtype) -> str:
        units = self.units(backend, dtype)
        return source.digest((f"{backend}.h", *([units.header] if units else []), *self.files))

    def _applies(self, entry: Entry, backend: str, dtype: mx.Dtype) -> bool:
        digest = self._digest(backend, dtype)
        return entry.kernel in (None, digest, *tuning_file.earlier_digests().get(digest, ()))

    def entry(self, entries: Entries, backend: str, dtype: mx.Dtype) -> Entry | None:
        """The stored entry for the kernel as it is today, if there is one."""
        found = entries.get(self.key(dtype), [])
        return next((entry for entry in found if self._applies(entry, backend, dtype)), None)

    def _stored(self, context: Context, dtype: mx.Dtype) -> Mapping[str, Any]:
        key, entries = self.key(dtype), tuning_file.stored(context.stream.device.type)
        if (entry := self.entry(entries, context.backend, dtype)) is not None:
            return entry.choices
        if any(entry.choices for entry in entries.get(key, [])):
            _warn(key, "were made for another version of its kernel or of MLX")
        return {}

    def _load(self, context: Context, dtype: mx.Dtype) -> dict[str, T]:
        if not context.has_kernels():
            return {}
        key, configs = self.key(dtype), {}
        stored = _overrides[-1].get(key) if _overrides else None
        for bucket, choice in (self._stored(context, dtype) if stored is None else stored).items():
            try:
                configs[bucket] = self.parse(context.backend, dtype, bucket, choice)
            except (ValueError, TypeError) as error:
                if stored is not None:
                    raise
                _warn(key, f"hold one for {bucket!r} that does not fit the kernel ({error})")
        return configs

    def edit(self, context: Context, dtype: mx.Dtype, change: Callable[[Entry], None]) -> None:
        """Change the entry in the tuning file. Those of other kernels stay as they are."""

        def change_entry(entries: Entries) -> None:
            old = self.entry(entries, context.backend, dtype) or Entry(None, "", {}, [])
            new = old._replace(
                kernel=self._digest(context.backend, dtype), mlx=backends.MLX_VERSION
            )
            change(new)
            others = [entry for entry in entries.get(self.key(dtype), []) if entry is not old]
            entries[self.key(dtype)] = [new, *(entry for entry in others if entry.kernel)]

        tuning_file.update(context.stream.device.type, change_entry)
        cache.clear()

    def save(self, context: Context, dtype: mx.Dtype, bucket: str, choice: Any) -> None:
        """Store the choice for a bucket that has been timed. None stands for the default."""

        def change(entry: Entry) -> None:
            entry.choices.pop(bucket, None)
            entry.choices.update({} if choice is None else {bucket: choice})
            entry.timed[:] = sorted({*entry.timed, bucket})

        self.edit(context, dtype, change)


def _warn(key: str, problem: str) -> None:
    warnings.warn(
        f"[mlx_ops] the tuned choices for {key!r} {problem}, so the default is in use. "
        f"Run python -m mlx_ops tune -k {key!r}.",
        stacklevel=1,
    )


def _parse_route(backend: str, dtype: mx.Dtype, bucket: str, choice: Any) -> str:
    require(choice in (BUILTIN, KERNEL), f"it must be {BUILTIN!r} or {KERNEL!r}")
    return str(choice)


@dataclass(frozen=True, eq=False)
class Route(Tunable[str]):
    """The choice between our kernel and MLX's. It holds for one type and one version of MLX."""

    parse: Callable[[str, mx.Dtype, str, Any], str] = _parse_route

    def key(self, dtype: mx.Dtype) -> str:
        return f"{self.name}, {str(dtype).rpartition('.')[2]}"

    def _applies(self, entry: Entry, backend: str, dtype: mx.Dtype) -> bool:
        return entry.mlx == backends.MLX_VERSION and super()._applies(entry, backend, dtype)

    def prefers_builtin(self, context: Context, dtype: mx.Dtype, bucket: str) -> bool:
        """Whether tuning has found MLX's kernel faster in a bucket."""
        return self.choices(context, dtype).get(bucket) == BUILTIN


def require(condition: object, rule: str) -> None:
    """For a `parse` function: raise ValueError with the rule that a choice breaks."""
    if not condition:
        raise ValueError(rule)


def require_counts(*values: Any, least: int = 1) -> None:
    require(
        all(type(value) is int and value >= least for value in values),
        f"its sizes must be integers of at least {least}",
    )


def max_threads(backend: str) -> int:
    """The threads that a threadgroup may have. Not every Apple GPU allows more than 256."""
    return 1024 if backend == "cuda" else 256


def size_bucket(x: mx.array) -> str:
    return "small" if x.size < LARGE else "large"


@contextmanager
def trying(choices: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
    """Put these choices in place of any others that have the same keys."""
    _overrides.append({**_overrides[-1], **choices} if _overrides else choices)
    cache.clear()
    try:
        yield
    finally:
        _overrides.pop()
        cache.clear()
