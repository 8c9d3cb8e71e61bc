"""Joins the exported graphs of a function and of its custom functions into one."""

from collections.abc import Sequence

from mlx_ops.runtime.prediction.graph import Arrays, Function, Graph, backward_of, current, exported
from mlx_ops.runtime.prediction.nodes import CONSTANT, INPUT, KERNEL, SUMMARY, Node, Value
from mlx_ops.runtime.prediction.peaks import Peaks, peaks

# A custom function with more steps is summarized once, and not copied for each of its calls.
_MAX_COPIED_STEPS = 150


def _nodes(graph: Graph, given: Sequence[Value]) -> list[Value]:
    """The outputs of a new copy of the graph, on these inputs."""
    values = {name: value for name, value in zip(graph.inputs, given, strict=True) if name}

    def value_of(name: str) -> Value:
        return values.get(name) or (Node(CONSTANT, [], [graph.specs[name]]), 0)

    for what, reads, makes, wanted in graph.steps:
        inputs, specs = [*map(value_of, reads)], [graph.specs[name] for name in makes]
        if isinstance(what, Node):
            node = Node(what.name, inputs, specs, what.arguments)
        elif what.forward is None:
            node = Node(KERNEL, inputs, specs)
        elif wanted is None:  # MLX evaluates all of a custom function's inputs and outputs.
            node = Node("Depends", _call(what.forward, inputs) + inputs, specs)
        else:
            values.update(zip(makes, _call(backward_of(what, wanted), inputs), strict=True))
            continue
        values.update((name, (node, k)) for k, name in enumerate(makes))
    return [*map(value_of, graph.outputs)]


def _call(graph: Graph, given: Sequence[Value]) -> list[Value]:
    if len(graph.steps) <= _MAX_COPIED_STEPS:
        return _nodes(graph, given)
    run, read = current.run, {name for step in graph.steps for name in step.inputs}
    if id(graph) not in run.summaries:
        constants = [(Node(CONSTANT, [], [node.outputs[k]]), 0) for node, k in given]
        run.summaries[id(graph)] = peaks(_nodes(graph, constants), run.device)
    inputs = [value for name, value in zip(graph.inputs, given, strict=True) if name in read]
    specs = [graph.specs[name] for name in graph.outputs]
    node = Node(SUMMARY, inputs, specs, run.summaries[id(graph)])
    return [(node, k) for k in range(len(specs))]


def peaks_of(function: Function, inputs: Arrays) -> Peaks:
    """The memory of a function in a dry run, with its inputs. Only their shapes and types count."""
    given = [(Node(INPUT, [], [(x.shape, x.dtype)]), 0) for x in inputs]
    return peaks(_nodes(exported(function, inputs), given), current.run.device)
