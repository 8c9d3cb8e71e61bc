"""Recurrent layers."""

from mlx_ops.families.family import Family
from mlx_ops.families.recurrent import benchmarks, checks, trials
from mlx_ops.ops.recurrent.launch_configs import ROUTE

FAMILY = Family(
    name="recurrent",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[ROUTE],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
