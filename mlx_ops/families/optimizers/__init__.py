"""Adam's update."""

from mlx_ops.families.family import Family
from mlx_ops.families.optimizers import benchmarks, checks

FAMILY = Family(
    name="optimizers",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[],
    trials=lambda backend: (),
    benchmarks=benchmarks.cases,
)
