"""The losses that include their projection."""

from mlx_ops.families.family import Family
from mlx_ops.families.linear_losses import benchmarks, checks, trials
from mlx_ops.ops.linear_losses.launch_configs import TUNABLE

FAMILY = Family(
    name="linear_losses",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[TUNABLE],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
