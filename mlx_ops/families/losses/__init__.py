"""Cross entropy, entropy and the divergences."""

from mlx_ops.families.family import Family
from mlx_ops.families.losses import benchmarks, checks, trials
from mlx_ops.ops.losses.cross_entropy import ROUTE
from mlx_ops.ops.rows.launch_configs import TUNABLES

FAMILY = Family(
    name="losses",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[TUNABLES["reduce of two"], TUNABLES["map of two"], ROUTE],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
