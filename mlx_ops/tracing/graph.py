"""The graph of a function, as `mx.export_function` reports it."""

import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_ops.runtime.backends import use_backend
from mlx_ops.runtime.internals.leaves import leaves_can_be_counted, share_a_leaf
from mlx_ops.runtime.launch import Arrays, Function, Shape

# What users call the primitives whose own names do not say it.
_FAMILIAR = {
    "AddMM": "addmm",
    "CustomTransforms": "mx.custom_function or mx.checkpoint",
    "DivMod": "divmod",
    "ErfInv": "erfinv",
    "Gather": "indexing by an array (gather)",
    "Scan": "cumsum or another scan",
}


class CannotTraceError(ValueError):
    """A function has no kernel. The message is a clause whose subject is that function."""

    @classmethod
    def uses(cls, primitive: str) -> "CannotTraceError":
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", primitive).lower()
        return cls(f"it uses {_FAMILIAR.get(primitive, name)}")


class Spec(NamedTuple):
    shape: Shape
    dtype: mx.Dtype


class Primitive(NamedTuple):
    """One node of a graph. Arrays are known by the names that the export gives them."""

    name: str
    arguments: list[Any]
    inputs: list[str]
    output: str


class Graph(NamedTuple):
    inputs: list[str]
    constants: dict[str, float]
    primitives: list[Primitive]  # each after those that it reads
    outputs: list[str]
    specs: dict[str, Spec]


class _State(threading.local):
    depth = 0


_state = _State()


def is_tracing() -> bool:
    """Whether the ops that this thread builds are to become the text of a kernel."""
    return _state.depth > 0


def _export(function: Callable[..., Arrays], specs: Sequence[Spec]) -> list[Any]:
    """On a CPU stream, MLX's fused ops and ours come apart into primitives. Nothing is run."""
    records: list[Any] = []
    _state.depth += 1
    try:
        with mx.stream(mx.cpu), use_backend("reference"):
            mx.export_function(records.append, function, *(mx.zeros(*each) for each in specs))
    except ValueError as error:
        if "Attempting to eval" in str(error):
            raise CannotTraceError("it reads the value of an array") from error
        if found := re.search(r"\[export_function\].* primitive (\w+)", str(error)):
            raise CannotTraceError.uses(found[1]) from error
        raise
    finally:
        _state.depth -= 1
    return records


def results_of(function: Function, specs: Sequence[Spec]) -> list[Spec]:
    """The shapes and types that a function gives. It is refused if it captures an array."""
    found, can_tell = list[Spec](), leaves_can_be_counted()

    def twice(*arrays: mx.array) -> Arrays:
        first, second = function([*arrays[: len(specs)]]), function([*arrays[len(specs) :]])
        if can_tell and share_a_leaf(first, second):
            raise CannotTraceError(
                "it captures an array or draws random numbers. Pass that array as an argument"
            )
        found.extend(Spec(y.shape, y.dtype) for y in first)
        return [arrays[0]]

    _export(twice, [*specs, *specs])
    return found


def graph_of(function: Function, specs: Sequence[Spec]) -> Graph:
    records = _export(lambda *arrays: function([*arrays]), specs)
    header = {each["type"]: each.get(each["type"]) for each in records[:4]}
    arrays, primitives = [*header["inputs"]], []
    for each in records[4:]:
        if len(each["outputs"]) > 1:
            raise CannotTraceError.uses(each["name"])
        arrays += each["outputs"]
        inputs = [name for name, *_ in each["inputs"]]
        primitives.append(Primitive(each["name"], each["arguments"], inputs, arrays[-1][0]))
    if any(array.size != 1 for _, array in header["constants"]):
        raise CannotTraceError("it makes an array from data. Pass that array as an argument")
    arrays += [(name, array.shape, array.dtype) for name, array in header["constants"]]
    return Graph(
        [name for name, *_ in header["inputs"]],
        {name: array.item() for name, array in header["constants"]},
        primitives,
        [name for name, *_ in header["outputs"]],
        {name: Spec(tuple(shape), dtype) for name, shape, dtype in arrays},
    )
