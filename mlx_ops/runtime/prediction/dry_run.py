"""Runs a function on a stream of its own, on which nothing is launched, to get its graph.

`mx.export_function` reports that graph. It refuses custom functions and a few of MLX's primitives,
so on this stream they have stand-ins, and each custom function is exported by itself.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from mlx_ops.runtime import backends
from mlx_ops.runtime.autodiff import pull_back
from mlx_ops.runtime.dtypes import float_positions
from mlx_ops.runtime.internals.transforms import may_be_transformed, without_compile
from mlx_ops.runtime.prediction import graph
from mlx_ops.runtime.prediction.graph import Arrays, DryRun, Function
from mlx_ops.runtime.prediction.stand_in_names import FUSED_ON_A_GPU, NOT_EXPORTED, PRODUCTS
from mlx_ops.runtime.trees import flattened


def _call_with_vjp(function: Callable[..., Any], backward: Any, args: Any, options: Any) -> Any:
    """`function(*args, **options)` as a custom function, with `backward(flat function, ...)`."""
    (arrays, with_arrays), result = flattened((args, options)), list[Any]()

    def flat(given: Arrays) -> Arrays:
        args, options = with_arrays(given)
        outputs, with_outputs = flattened(function(*args, **options))
        result[:] = [with_outputs]
        return outputs

    outputs = graph.custom_function(flat, partial(backward, flat), object(), arrays)
    return result[0](outputs)


def _checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """Stands for `mx.checkpoint`, which is a custom function inside MLX."""

    def again(flat: Function, inputs: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
        of = float_positions(inputs)
        found = pull_back(flat, mx.depends(inputs, outputs), cotangents, of)
        return [dict(zip(of, found, strict=True)).get(k, x) for k, x in enumerate(inputs)]

    return lambda *args, **options: _call_with_vjp(function, again, args, options)


def _contiguous(x: mx.array, *_: Any, **__: Any) -> mx.array:
    """Stands for `mx.contiguous`, which cannot be exported. This copies in the same cases."""
    return x.flatten().reshape(x.shape)


def _fused(
    function: Callable[..., Any], name: str, verdicts: dict[str, bool], *args: Any, **options: Any
) -> Any:
    """Stands for a fused op of MLX whose gradient cannot be exported, or that a CPU takes apart."""
    (arrays, with_arrays), result = flattened((args, options)), function(*args, **options)
    outputs, with_outputs = flattened(result)

    def flat(given: Arrays) -> Arrays:
        args, options = with_arrays(given)
        return flattened(function(*args, **options))[0]

    if (key := repr(with_arrays([(x.shape, x.dtype) for x in arrays]))) not in verdicts:
        verdicts[key] = name in FUSED_ON_A_GPU or not _can_be_exported(flat, arrays)
    if not verdicts[key]:
        return result

    def backward(inputs: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
        specs = [(x.shape, x.dtype) for x in inputs]
        if name in FUSED_ON_A_GPU or name in PRODUCTS:
            read = cotangents + inputs * (name != "rope")
            return [graph.kernel(read, [spec])[0] for spec in specs]
        scratch = [(y.shape, mx.float32) for y in outputs]  # This is an estimate.
        return graph.kernel(inputs + cotangents + outputs, specs + scratch)

    forward = partial(graph.kernel, outputs=[(y.shape, y.dtype) for y in outputs])
    return with_outputs(graph.custom_function(forward, backward, (name, key), arrays))


def _can_be_exported(function: Function, arrays: Arrays) -> bool:
    def gradients(*given: mx.array) -> Arrays:
        return pull_back(function, [*given], function([*given]), float_positions([*given])[:3])

    try:
        mx.export_function(lambda _: None, gradients, *(mx.zeros(x.shape, x.dtype) for x in arrays))
    except (ValueError, RuntimeError):
        return False
    return True


@contextmanager
def dry(run: DryRun, aliases: Iterable[tuple[Any, str]] = ()) -> Iterator[None]:
    """Inside it, `splice.peaks_of` works. `aliases` are other modules' names for fused ops."""
    device, streams = mx.default_device(), backends.state.dry_streams
    borrowed = run.device if device.type == mx.cpu and run.device != "cpu" else None
    if (device.type, borrowed) not in streams:
        streams[device.type, borrowed] = mx.new_stream(device)
    names = NOT_EXPORTED + FUSED_ON_A_GPU * bool(borrowed)
    stand_ins: dict[tuple[Any, str], Any] = {
        (mx, "checkpoint"): _checkpoint,
        (mx, "contiguous"): _contiguous,
        (mx, "vjp"): partial(graph.vjp, mx.vjp),
    } | {
        (module, name): partial(_fused, getattr(module, name), name, {})
        for module, name in (*product([mx.fast], names), *product([mx], PRODUCTS), *aliases)
    }
    may_be_transformed()  # Its first call tests MLX, which must then be as it is.
    with mx.stream(streams[device.type, borrowed]), without_compile(), ExitStack() as stack:
        stack.enter_context(patch.object(graph.current, "run", run, create=True))
        for (module, name), stand_in in stand_ins.items():
            chosen = _only_when_dry(stand_in, getattr(module, name))
            stack.enter_context(patch.object(module, name, chosen))
        if gc.isenabled():  # It would search the graph's many objects again and again.
            gc.disable()
            stack.callback(gc.enable)
        yield


def _only_when_dry(stand_in: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """Other threads see MLX's names too."""
    return lambda *args, **options: (stand_in if backends.context_of(None).is_dry else stock)(
        *args, **options
    )
