"""How our gated delta rule is compared with MLX's fused one."""

from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx

import mlx_ops
from mlx_ops.families import trial
from mlx_ops.families.lora.checks import has_kernels
from mlx_ops.families.oracle import relative_error
from mlx_ops.families.recurrent import oracle
from mlx_ops.families.recurrent.layers import Sizes, with_gradients
from mlx_ops.families.trial import Run, Trial
from mlx_ops.measure.accuracy import exact
from mlx_ops.ops.recurrent import launch_configs as configs
from mlx_ops.runtime.launch import Arrays
from mlx_ops.runtime.tuned import BUILTIN, KERNEL

_JUDGED_TOKENS = 100


def _inference(*inputs: mx.array) -> Arrays:
    return mlx_ops.gated_delta_update(*inputs)  # type: ignore[arg-type]


def _training(*inputs: mx.array) -> Arrays:
    return with_gradients(_inference)(inputs[2], inputs[5], *inputs)


def _judge(inputs: Arrays) -> Callable[[Run], float]:
    """The first tokens' outputs depend on no later ones."""
    first = [exact(x[:, :_JUDGED_TOKENS]) for x in inputs[:5]]
    want = oracle.recurrence([*first, exact(inputs[5])])[0]
    return lambda run: relative_error(run(*inputs)[0][:, :_JUDGED_TOKENS], want)


def trials(backend: str) -> Iterator[Trial]:
    if not has_kernels(backend):
        return
    sizes = Sizes(1, min(trial.large_size() >> 14, 2048), (16, 32), (configs.FUSED_SIZE,) * 2)
    kinds = list(zip(configs.KINDS, (_inference, _training), strict=True))
    for kind, function in kinds if backend == "metal" else kinds[:1]:
        inputs = partial(sizes.inputs, mx.bfloat16)
        yield Trial(configs.ROUTE, mx.bfloat16, kind, [BUILTIN, KERNEL], inputs, function, _judge)
