"""Products with a quantized weight."""

from mlx_ops.families.family import Family
from mlx_ops.families.quantized import benchmarks, checks, trials
from mlx_ops.ops.quantized.launch_configs import ROUTE

FAMILY = Family(
    name="quantized",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[ROUTE],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
