"""The maps and the gated activations."""

from mlx_ops.families.elementwise import benchmarks, checks, trials
from mlx_ops.families.family import Family
from mlx_ops.ops.elementwise.launch_configs import TUNABLE
from mlx_ops.ops.elementwise.map import route

FAMILY = Family(
    name="elementwise",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[TUNABLE, *map(route, trials.WITH_BUILTINS)],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
