"""How the kernels of fused functions are tuned."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from mlx_ops.families import trial
from mlx_ops.families.fused.functions import Function, add_norm
from mlx_ops.families.trial import TUNED_FLOATS, Trial, judge_of, some_rows
from mlx_ops.ops.fused.launch_configs import TUNABLE

_COLUMNS = 1024
_FUNCTION = Function(add_norm, "xxw")


def trials(backend: str) -> Iterator[Trial]:
    configs = [[threads, words] for threads in (64, 128, 256) for words in (16, 32, 64)]
    judge = partial(judge_of, partial(add_norm, np), lambda x: some_rows(x) if x.ndim > 1 else x)
    for dtype in TUNED_FLOATS:
        shape = max(trial.large_size() // 2 // _COLUMNS, 4), _COLUMNS
        inputs = partial(_FUNCTION.arrays, shape, dtype)
        yield Trial(TUNABLE, dtype, "any", configs, inputs, _FUNCTION.fused, judge)
