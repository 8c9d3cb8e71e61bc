"""The gradients of a map whose inputs broadcast, from the MSL of its derivatives."""

from collections.abc import Mapping, Sequence

import mlx.core as mx

from mlx_ops.ops.fused.kernel import Passes
from mlx_ops.runtime.backends import Context
from mlx_ops.tracing.expressions import Builder, Expression
from mlx_ops.tracing.graph import Spec
from mlx_ops.tracing.program import Program, Result, programs_of


def from_derivatives(
    context: Context,
    inputs: Mapping[str, Spec],
    parameters: Mapping[str, float],
    derivatives: Sequence[str],
) -> Passes:
    """A function of the inputs and the cotangent. The derivatives use the names given here."""
    specs, builder = [*inputs.values()], Builder()
    # A sum of the inputs broadcasts as the map does.
    wide = [Spec(each.shape, mx.float32) for each in specs]
    domain, shapes, (total,) = programs_of(lambda arrays: [sum(arrays[1:], arrays[0])], wide)[0]
    *elements, cotangent = (
        Expression("input", "float", number=k, per_element=domain.has_columns(shape))
        for k, shape in enumerate([*shapes, total.shape])
    )
    operands = elements + [Expression("number", "float", number=x) for x in parameters.values()]
    names = ", ".join(f"float {name}" for name in (*inputs, *parameters))
    given = ", ".join(f"{{{k + 1}}}" for k in range(len(operands)))
    definitions, results = f"enum {{ TO_HALF = {int(specs[0].dtype.size == 2)} }};\n", []
    for k, (text, shape) in enumerate(zip(derivatives, shapes, strict=True)):
        definitions += f"inline float derivative{k}({names}) {{\nreturn float(\n{text}\n);\n}}\n"
        value = builder.formula("float", f"{{0}} * derivative{k}({given})", cotangent, *operands)
        if not domain.has_columns(shape):
            value = builder.formula("float", "{0}.sum", builder.reduction("Sum", value))
        results.append(Result(value, shape))
    result = Spec(mx.broadcast_shapes(*(each.shape for each in specs)), specs[0].dtype)
    program = Program(domain, [*shapes, total.shape], results)
    return Passes(context, "map_backward", program, [*specs, result], specs, definitions)
