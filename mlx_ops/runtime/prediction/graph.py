"""Exports the graph of a function that has custom functions in it.

`mx.export_function` reports a graph with its shapes, but refuses custom functions. So in a dry run
each custom function is exported by itself, and a stand-in takes its place in the graph around it.
The stand-in multiplies each input and output by a tag of its own. MLX's gradient then multiplies
by the same tags, which shows where the function's backward pass belongs.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import mlx.core as mx

from mlx_ops.runtime.dtypes import is_float
from mlx_ops.runtime.prediction.nodes import Node, Spec

Arrays = list[mx.array]
Function = Callable[[Arrays], Arrays]
Backward = Callable[[Arrays, Arrays, Arrays], Arrays]  # of inputs, cotangents and outputs

_MARK = [0x6D6C78, 0x6F7073]  # tells the array of a tag from any other constant


class _Call(NamedTuple):
    """A stand-in's call. Without a `forward`, it is one launch of a kernel."""

    inputs: Arrays
    outputs: Arrays
    tagged: Arrays
    forward: "Graph | None"
    backward: Backward | None
    key: Hashable


class _Step(NamedTuple):
    """A primitive or a call, between arrays that are known by their names in an export.

    For a backward pass, the inputs are followed by the cotangents and the outputs, and `wanted`
    has the numbers of the inputs whose gradients it gives.
    """

    what: Node | _Call
    inputs: list[str]
    outputs: list[str]
    wanted: tuple[int, ...] | None = None


class Graph(NamedTuple):
    inputs: list[str | None]  # None stands for a constant.
    steps: list[_Step]
    outputs: list[str]
    specs: dict[str, Spec]


@dataclass
class DryRun:
    """The state of some dry runs, which share the graphs of their custom functions.

    Attributes:
        constants: The arrays that get no gradient and take no memory in a step, by their `id`.
        device: Whose command buffers count: `"metal"`, `"cuda"` or `"cpu"`.
    """

    constants: dict[int, mx.array]
    device: str
    summaries: dict[int, Any] = field(default_factory=dict)  # by the `id` of a graph
    graphs: dict[Hashable, Graph] = field(default_factory=dict)
    calls: list[list[_Call]] = field(default_factory=list)  # of each export in progress
    differentiating: list[bool] = field(default_factory=list)


class _Current(threading.local):
    run: DryRun


current = _Current()


def _tag(dtype: mx.Dtype, slot: int) -> mx.array:
    """A scalar that depends on an array with its call's number and its slot.

    Output k has slot k, and input k has slot -1 - k.
    """
    numbers = mx.array([len(current.run.calls[-1]), slot, *_MARK])
    return cast(mx.array, mx.depends(mx.array(1, dtype), [numbers]))


def _without_gradient(outputs: Iterable[Spec]) -> Arrays:
    return [mx.broadcast_to(_tag(dtype, k), shape) for k, (shape, dtype) in enumerate(outputs)]


def kernel(inputs: Sequence[mx.array], outputs: Iterable[Spec]) -> Arrays:
    """Stands for a launch."""
    made = _without_gradient(outputs)
    current.run.calls[-1].append(_Call([*map(_kept, inputs)], made, [], None, None, None))
    return [*map(_kept, made)]


def custom_function(forward: Function, backward: Backward, key: Hashable, inputs: Arrays) -> Arrays:
    """Stands for a call of a custom function. Those of one key and equal shapes share a graph."""
    run, graph = current.run, _graph_of(forward, inputs, key)
    specs, tagged = [graph.specs[name] for name in graph.outputs], Arrays()
    outputs = _without_gradient(specs)
    if run.differentiating[-1]:
        varying = (
            k for k, x in enumerate(inputs) if is_float(x.dtype) and id(x) not in run.constants
        )
        tagged = [inputs[k] * _tag(inputs[k].dtype, -1 - k) for k in varying]
        total = sum((x.sum().astype(mx.float32) for x in tagged), mx.array(0.0))
        outputs = [y * total.astype(y.dtype) if is_float(y.dtype) else y for y in outputs]
    run.calls[-1].append(_Call([*map(_kept, inputs)], outputs, tagged, graph, backward, key))
    return [*map(_kept, outputs)]


def vjp(stock: Callable[..., Any], *args: Any) -> Any:
    """Stands for `mx.vjp`. Only inside that do the stand-ins need their tags, which take time."""
    current.run.differentiating.append(True)
    try:
        return stock(*args)
    finally:
        current.run.differentiating.pop()


def _kept(x: mx.array) -> mx.array:
    """Another handle, since a model may change its own in place."""
    return x if id(x) in current.run.constants else copy(x)


def _graph_of(function: Function, inputs: Arrays, key: Hashable) -> Graph:
    run = current.run
    whole = key, *((x.shape, x.dtype, id(x) in run.constants) for x in inputs)
    if whole not in run.graphs:
        run.graphs[whole] = exported(function, inputs)
    return run.graphs[whole]


def exported(function: Function, inputs: Arrays) -> Graph:
    run, calls, records = current.run, list[_Call](), list[Any]()

    def traced(*given: mx.array) -> Arrays:
        rest = iter(given)
        run.calls.append(calls)
        run.differentiating.append(False)
        try:
            results = function([x if id(x) in run.constants else next(rest) for x in inputs])
        finally:
            run.calls.pop()
            run.differentiating.pop()
        # As outputs, the arrays of the calls get names that can be told from their places.
        return [
            *(x for call in calls for x in (*call.inputs, *call.outputs, *call.tagged)),
            *results,
        ]

    blanks = [mx.zeros(x.shape, x.dtype) for x in inputs if id(x) not in run.constants]
    mx.export_function(records.append, traced, *blanks, mx.zeros(1))
    by_type = {record["type"]: record.get(record["type"]) for record in records[:4]}
    own = iter(name for name, *_ in by_type["inputs"])
    names = [None if id(x) in run.constants else next(own) for x in inputs]
    return _parsed(names, by_type, records[4:], calls)


def _parsed(
    inputs: list[str | None], header: dict[str, Any], primitives: list[Any], calls: list[_Call]
) -> Graph:
    """The graph in which each call's passes have taken the place of its stand-in."""
    specs = {name: (shape, dtype) for name, shape, dtype in (*header["inputs"], *header["outputs"])}
    specs |= {name: (x.shape, x.dtype) for name, x in header["constants"]}
    tags = {name: x.tolist()[:2] for name, x in header["constants"] if _is_tag(x)}
    rest = iter(name for name, *_ in header["outputs"])
    named = [[[next(rest) for _ in arrays] for arrays in call[:3]] for call in calls]
    forwards = [_Step(call, names[0], names[1]) for call, names in zip(calls, named, strict=True)]
    in_forward = {name for *_, tagged in named for name in tagged}
    steps = {name: step for step in forwards for name in step.outputs}  # by what they make
    passed: list[dict[int, tuple[str, str]]] = [{} for _ in calls]  # by each tag in a gradient
    for record in primitives:
        reads, makes = ([name for name, *_ in record[side]] for side in ("inputs", "outputs"))
        specs |= {name: (shape, dtype) for name, shape, dtype in record["outputs"]}
        tag = next((tags[name] for name in reads[:2] if name in tags), None)
        if makes[0] in steps:
            continue
        if tag and record["name"] in ("Depends", "Broadcast"):
            tags[makes[0]] = tag
        elif tag and record["name"] == "Multiply" and makes[0] not in in_forward:
            passed[tag[0]][tag[1]] = next(n for n in reads if n not in tags), makes[0]
        else:
            node = Node(record["name"], [], [specs[n] for n in makes], record["arguments"])
            steps |= dict.fromkeys(makes, _Step(node, reads, makes))
    for call, (reads, made, _), own in zip(calls, named, passed, strict=True):
        if wanted := tuple(sorted(-1 - slot for slot in own if slot < 0)):
            # An output without a cotangent stands for its own, which nothing may then read.
            cotangents = [own.get(k, [name])[0] for k, name in enumerate(made)]
            step = _Step(call, reads + cotangents + made, [own[-1 - k][1] for k in wanted], wanted)
            steps |= dict.fromkeys(step.outputs, step)
    outputs = [*rest]
    return Graph(inputs, _in_order(steps, outputs), outputs, specs)


def _is_tag(constant: mx.array) -> bool:
    is_alike = (constant.shape, constant.dtype) == ((4,), mx.int32)
    return is_alike and cast(Any, constant.tolist())[2:] == _MARK


def _in_order(steps: dict[str, _Step], outputs: list[str]) -> list[_Step]:
    """The steps on which the outputs depend, each after those that it reads."""
    found: dict[int, _Step] = {}
    stack = [(name, False) for name in outputs]
    while stack:
        name, is_ready = stack.pop()
        if (step := steps.get(name)) is None or id(step) in found:
            continue
        if is_ready:
            found[id(step)] = step
        else:
            stack += [(name, True), *((each, False) for each in step.inputs)]
    return [*found.values()]


def backward_of(call: _Call, wanted: tuple[int, ...]) -> Graph:
    inputs, outputs = len(call.inputs), len(call.outputs)

    def gradients(arrays: Arrays) -> Arrays:
        assert call.backward is not None
        found = call.backward(arrays[:inputs], arrays[inputs:-outputs], arrays[-outputs:])
        return [found[k] for k in wanted]

    return _graph_of(gradients, call.inputs + 2 * call.outputs, (call.key, wanted))
