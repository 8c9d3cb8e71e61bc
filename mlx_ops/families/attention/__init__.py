"""Attention, plain and over a quantized cache."""

from mlx_ops.families.attention import benchmarks, checks, trials
from mlx_ops.families.family import Family
from mlx_ops.ops.attention.launch_configs import ROUTES, TUNABLES

FAMILY = Family(
    name="attention",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[*TUNABLES.values(), *ROUTES.values()],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
