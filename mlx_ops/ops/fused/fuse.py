"""`fuse`, which makes an op from a function in plain MLX."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

import mlx.core as mx
import numpy as np

from mlx_ops.ops import checks as check
from mlx_ops.ops.fused.traced import Traced
from mlx_ops.runtime.backends import Context, context_of
from mlx_ops.runtime.dtypes import is_float
from mlx_ops.runtime.internals.leaves import leaves_can_be_counted
from mlx_ops.runtime.launch import Arrays, Function
from mlx_ops.runtime.plan import run
from mlx_ops.tracing.graph import Spec

P = ParamSpec("P")
R = TypeVar("R")
Options = tuple[tuple[str, type, Hashable], ...]  # The type tells 1 from 1.0 and from True.

_ONLY_ARRAYS = {mx.array}
_PLAIN = frozenset([bool, int, float, str, type(None)])


def _plan(context: Context, arrays: Arrays, op: "Fused[Any, Any]", options: Options) -> Function:
    if any(x.dtype == mx.complex64 or not x.size for x in arrays):
        return op._flat(options)
    found = op._traced(arrays, options)  # A function is refused alike on every backend.
    dtypes = [dtype for _, dtype in found.inputs + found.results if is_float(dtype)]
    has_kernels = context.has_kernels(*dtypes) and leaves_can_be_counted()
    return found.plan(context) if has_kernels else found.reference


class Fused(Generic[P, R]):
    """A fused function. It is called as the function is, and also takes `stream=`."""

    def __init__(self, function: Callable[P, R]) -> None:
        self._function, self.__name__ = function, type(function).__name__
        self._tuples_of_one: set[Options] = set()
        update_wrapper(self, function, updated=())

    def _flat(self, options: Options) -> Function:
        """The function with these options, from a list of arrays to a list of arrays."""
        function: Any = self._function
        keywords = {name: value for name, _, value in options}

        def flat(arrays: Arrays) -> Arrays:
            found = function(*arrays, **keywords)
            results = [*found] if isinstance(found, tuple | list) else [found]
            if not results or not all(isinstance(each, mx.array) for each in results):
                raise TypeError(f"[{self.__name__}] must return an array or a tuple of arrays.")
            if len(results) == 1 and results[0] is not found:
                self._tuples_of_one.add(options)
            return results

        return flat

    def _traced(self, arrays: Arrays, options: Options) -> Traced:
        return Traced.of(
            self.__name__, self._flat(options), [Spec(x.shape, x.dtype) for x in arrays]
        )

    def _checked(self, given: Sequence[Any], keywords: dict[str, Any]) -> tuple[Arrays, Options]:
        name, kinds = self.__name__, (mx.array, np.ndarray)
        named = {key: x for key, x in keywords.items() if isinstance(x, kinds)}
        try:
            arrays = inspect.signature(self._function).bind_partial(*given, **named).args
        except TypeError as error:
            raise TypeError(f"[{name}] {error}.") from None
        if not 0 < len(arrays) == len(given) + len(named) or not all(
            isinstance(x, kinds) for x in arrays
        ):
            raise TypeError(
                f"[{name}] takes one or more arrays by position, and other values by keyword."
            )
        options = tuple((key, type(x), x) for key, x in keywords.items() if key not in named)
        for key, kind, value in options:
            if not isinstance(value, Hashable):
                raise TypeError(f"[{name}] {key} must be hashable, got a {kind.__name__}.")
        return [check.array(name, "an input", x) for x in arrays], options

    def __call__(self, *given: P.args, **keywords: P.kwargs) -> R:
        stream: Any = keywords.pop("stream", None)
        arrays: Any = [*given]
        options: Any = tuple([(key, type(x), x) for key, x in keywords.items()]) if keywords else ()
        # The usual call has nothing to check or convert, and Python is much of its time.
        if {*map(type, given)} != _ONLY_ARRAYS or not _PLAIN.issuperset(
            map(type, keywords.values())
        ):
            arrays, options = self._checked(given, keywords)
        results: Any = run(_plan, stream, arrays, self, options)
        is_tuple = len(results) > 1 or options in self._tuples_of_one
        return tuple(results) if is_tuple else results[0]  # type: ignore[return-value]

    def source(self, *given: P.args, **keywords: P.kwargs) -> str:
        """The MSL of both passes for such a call, without the headers that it includes."""
        found = self._traced(*self._checked(given, keywords))
        context = Context("metal", context_of(None).stream, chosen=True)
        return "\n".join(
            f"// The {name} pass\n{each.source()}"
            for name, passes in zip(("forward", "backward"), found.passes(context), strict=True)
            for each in passes.launches
        )


def fuse(function: Callable[P, R]) -> Fused[P, R]:
    """Make one kernel from a function in plain MLX, and one from its gradient.

    Unlike `mx.compile`, this fuses across reductions over the last axes. Half types are computed in
    float32 and rounded once. The backward pass keeps only the inputs.

    Args:
        function: Takes arrays by position and Python values by keyword, and gives an array or a
            tuple of them. It may use elementwise ops, broadcasting, reshapes, and `sum`, `mean`,
            `var`, `max`, `min`, `logsumexp` and `softmax` over the last axes. Anything else is a
            ValueError at the first call.

    Returns:
        An op with the same arguments, and `stream=`. Its method `source` gives the kernels' text.

    Example:
        >>> unit = mlx_ops.fuse(lambda x: x * mx.rsqrt((x * x).sum(-1, keepdims=True)))
        >>> unit(mx.array([3.0, 4.0]))
        array([0.6, 0.8], dtype=float32)
    """
    if not callable(function):
        raise TypeError(f"[fuse] function must be callable, got {type(function).__name__}.")
    return Fused(function)
