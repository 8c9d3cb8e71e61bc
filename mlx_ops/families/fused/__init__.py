"""Kernels that `fuse` writes."""

from mlx_ops.families.family import Family
from mlx_ops.families.fused import benchmarks, checks, trials
from mlx_ops.ops.fused.launch_configs import TUNABLE

FAMILY = Family(
    name="fused",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[TUNABLE],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
