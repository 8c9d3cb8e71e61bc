"""The gradient of an operand of `score_mod`, as `kernels/attention/backward/operand.h` makes it."""

from collections.abc import Sequence
from typing import Final

import mlx.core as mx

from mlx_ops.ops.attention.kernels import Terms
from mlx_ops.ops.attention.launches import Launches
from mlx_ops.ops.attention.regions import Region
from mlx_ops.ops.attention.variants import functions
from mlx_ops.runtime.launch import SMALLEST_WORDS, Named
from mlx_ops.runtime.passes import apply

_KERNEL: Final = "sliced_operand"
_UNIT = 2.0**-61  # of the sums, as a share of the total of the terms' magnitudes


def _total(*magnitudes: mx.array) -> mx.array:
    return mx.full(SMALLEST_WORDS, mx.concatenate([*magnitudes]).sum())


def _in_floats(total: mx.array, first: mx.array, *others: mx.array) -> mx.array:
    return sum(others, first).astype(mx.float32) * _UNIT * total[0]


def gradient(launches: Launches, a: Named, regions: Sequence[Region], name: str) -> mx.array:
    """The gradient of the operand `name`. `a` has the inputs of the backward pass."""
    function, operand = launches.options.score_mod, a[name]
    assert function is not None
    text, lookups = functions.score_text(function, name), len(functions.terms_of(function, name))

    def run(region: Region, output: str, size: int, dtype: mx.Dtype, own: Named) -> mx.array:
        terms, outputs = Terms(text, lookups, measures=not own), {output: ((size,), dtype)}
        return launches.run(_KERNEL, a, region, outputs, own, terms=terms)[output]

    each = launches.config(_KERNEL).simdgroups
    magnitudes = [
        run(region, "magnitudes", each * launches.groups(_KERNEL, a, region), mx.float32, {})
        for region in regions
    ]
    total = apply(_total, *magnitudes)
    sums = [run(region, "sums", operand.size, mx.int64, {"total": total}) for region in regions]
    return apply(_in_floats, total, *sums).astype(operand.dtype)
