"""The losses that include their projection."""

from mlx_ops.ops.linear_losses.launch_configs import TUNABLE
from mlx_ops.testing.families.family import Family
from mlx_ops.testing.families.linear_losses import benchmarks, checks, trials

FAMILY = Family(
    name="linear_losses",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[TUNABLE],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
