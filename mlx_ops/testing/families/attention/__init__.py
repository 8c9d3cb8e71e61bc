"""Attention, plain and over a quantized cache."""

from mlx_ops.ops.attention.launch_configs import ROUTES, TUNABLES
from mlx_ops.testing.families.attention import benchmarks, checks, trials
from mlx_ops.testing.families.family import Family

FAMILY = Family(
    name="attention",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[*TUNABLES.values(), *ROUTES.values()],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
