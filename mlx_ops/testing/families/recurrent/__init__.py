"""Recurrent layers."""

from mlx_ops.ops.recurrent.launch_configs import ROUTE
from mlx_ops.testing.families.family import Family
from mlx_ops.testing.families.recurrent import benchmarks, checks, trials

FAMILY = Family(
    name="recurrent",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[ROUTE],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
