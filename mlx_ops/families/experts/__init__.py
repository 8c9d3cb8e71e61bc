"""The expert layers of a mixture of experts."""

from mlx_ops.families.experts import benchmarks, checks, trials
from mlx_ops.families.family import Family
from mlx_ops.ops.experts.launch_configs import ROUTE, TILINGS

FAMILY = Family(
    name="experts",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[TILINGS, ROUTE],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
