"""Softmax, its log forms and the online softmax."""

from mlx_ops.families.family import Family
from mlx_ops.families.softmax import benchmarks, checks, trials
from mlx_ops.ops.rows.launch_configs import TUNABLES
from mlx_ops.ops.softmax.softmax import ROUTES

FAMILY = Family(
    name="softmax",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[*(each for kind, each in TUNABLES.items() if "of two" not in kind), *ROUTES.values()],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
