"""The maps and the gated activations."""

from mlx_ops.ops.elementwise.launch_configs import TUNABLE
from mlx_ops.ops.elementwise.map import route
from mlx_ops.testing.families.elementwise import benchmarks, checks, trials
from mlx_ops.testing.families.family import Family

FAMILY = Family(
    name="elementwise",
    checks=checks.checks,
    examples=checks.EXAMPLES,
    awkward_calls=checks.awkward_calls,
    tunables=[TUNABLE, *map(route, trials.WITH_BUILTINS)],
    trials=trials.trials,
    benchmarks=benchmarks.cases,
)
